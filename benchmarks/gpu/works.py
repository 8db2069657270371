"""Works of the size that people bring to a GPU, and the same in miniature, to try the benchmark on a CPU."""

from functools import partial

import attrs
import keras
from works import Work, numbers, tokens

from gpu import models

OPTIMIZERS = {
    "adam": keras.optimizers.Adam,
    "adagrad": keras.optimizers.Adagrad,
    "momentum": partial(keras.optimizers.SGD, 1e-3, momentum=0.9),
    "clipped-adamw": partial(keras.optimizers.AdamW, 1e-4, global_clipnorm=1.0),
}


@attrs.frozen(kw_only=True)
class GpuWork(Work):
    precision: str = "float32"
    is_heavy: bool = False  # A step takes milliseconds on the device, so the cost of a call hardly shows.
    over_fit: float = 1.0  # The target for our throughput over that of `fit` at its best.


def images(side):
    def draw(random, rows):
        return random.integers(0, 256, (rows, side, side, 3), "uint8"), random.integers(0, 10, rows, "int32")

    return draw


def texts(vocabulary, length):
    def draw(random, rows):
        text = random.integers(0, vocabulary, (rows, length + 1), "int32")
        return text[:, :-1].copy(), text[:, 1:].copy()

    return draw


def _works(tiny):
    def size(full, small):
        return small if tiny else full

    def work(title, model, draw, batch, steps, **others):
        return GpuWork(title, model, draw, size(batch, 8), size(steps, 32), **others)

    def resnet(side, depths, bottleneck):
        shape = {"side": size(side, 8), "width": size(64, 4), "depths": size(depths, (1, 1))}
        return partial(models.resnet, **shape, bottleneck=bottleneck), images(shape["side"])

    heavy = {"precision": "mixed_bfloat16", "is_heavy": True}
    text = {"vocabulary": size(32_768, 64), "length": size(512, 8)}
    sentences = {"vocabulary": size(10_000, 64), "length": size(128, 4)}
    rows = size(4_000_000, 1000)
    return {
        "mlp": work("MLP", partial(models.mlp, width=size(256, 8)), numbers(784), batch=64, steps=2048, over_fit=1.5),
        "resnet-18": work(
            "ResNet-18, arrays", *resnet(32, (2, 2, 2, 2), False), batch=256, steps=192, optimizer="momentum", **heavy
        ),
        "resnet-50": work(
            "ResNet-50, `tf.data`",
            *resnet(224, (3, 4, 6, 3), True),
            batch=128,
            steps=32,
            form="cached",
            optimizer="momentum",
            **heavy,
        ),
        "gpt": work(
            "GPT",
            partial(models.gpt, **text, width=size(768, 64), depth=size(12, 1)),
            texts(**text),
            batch=8,
            steps=64,
            optimizer="clipped-adamw",
            **heavy,
        ),
        "lstm": work(
            "LSTM", partial(models.lstm, **sentences, width=size(512, 4)), tokens(**sentences), batch=64, steps=96
        ),
        "tables": work(
            "Embedding tables",
            partial(models.tables, rows=rows, width=size(64, 4)),
            tokens(rows, 2),
            batch=4096,
            steps=256,
            optimizer="adagrad",
            over_fit=1.5,
        ),
    }


WORKS, TINY = _works(tiny=False), _works(tiny=True)
