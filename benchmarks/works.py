"""What the benchmarks time: a model, its data and its optimizer. Labels follow a rule that can be learned."""

import functools
from collections.abc import Callable

import attrs
import keras
import models
import numpy as np

EPOCHS = 50  # The length of a contender's run. It is ended once its rounds are done.
LENGTHS = range(8, 40, 4)
WAIT = 0.02  # Seconds for each batch of the input that waits.


def cross_entropy(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def numbers(*shape):
    def draw(random, rows):
        x = random.standard_normal((rows, *shape), "float32")
        return x, x.reshape(rows, -1)[:, -10:].argmax(1)

    return draw


def tokens(vocabulary, length):
    def draw(random, rows):
        x = random.integers(0, vocabulary, (rows, length), "int32")
        return x, x.max(1) % 10

    return draw


def pairs(random, rows):
    x = random.integers(0, [models.USERS, models.ITEMS], (rows, 2), "int32")
    return x, x[:, 1] % 10


def texts(random, rows):
    counted = (random.integers(0, 4000, (rows, 1)) + 7 * np.arange(33)).astype("int32") % 4000
    return counted[:, :-1], counted[:, 1:]


def pixels(random, rows):
    x = random.standard_normal((rows, 48, 48, 3), "float32")
    return x, x.argmax(-1)


@attrs.frozen
class Work:
    title: str
    model: Callable
    draw: Callable
    batch: int
    steps: int  # In an epoch. A multiple of 32, the largest steps_per_execution tried.
    form: str = "arrays"  # Or a dataset: "cached", "shuffled", "lengths" or "waiting".
    optimizer: str = "adam"
    lazy: bool = False

    def arrays(self, times=1):
        return self.draw(np.random.default_rng(0), self.batch * self.steps * times)

    def batches(self):
        batches = zip(*(np.split(array, self.steps) for array in self.arrays()), strict=True)
        if self.form == "lengths":
            return [(x[:, -LENGTHS[3 * index % 8] :], y) for index, (x, y) in enumerate(batches)]
        return list(batches)


_mlp = Work("MLP 784-64-10, batch 32", models.mlp, numbers(784), 32, 1024)
_transformer = Work("2-layer Transformer, width 128, batch 32", models.transformer, tokens(1000, 32), 32, 32)
_tables = Work("Two tables, 800,000 x 32 in all, batch 256, SGD", models.tables, pairs, 256, 32, optimizer="sgd")

WORKS = {
    "mlp": _mlp,
    "mlp-1024": attrs.evolve(_mlp, title="The same, batch 1024", batch=1024, steps=128),
    "mlp-dataset": attrs.evolve(_mlp, title="The same, batch 32, cached dataset", form="cached"),
    "mlp-shuffled": attrs.evolve(_mlp, title="The same, batch 32, shuffled dataset", form="shuffled"),
    "gru": Work("2 x GRU(32), 16 steps, batch 32", models.gru, numbers(16, 1), 32, 192),
    "transformer": _transformer,
    "waiting": attrs.evolve(_transformer, title="The same, on an input that waits 20 ms a batch", form="waiting"),
    "conv": Work("2 x (Conv, BatchNorm, pool), batch 128", models.convolutions, numbers(28, 28, 1), 128, 32),
    "tables": _tables,
    "tables-adagrad": attrs.evolve(_tables, title="The same, Adagrad", optimizer="adagrad"),
    "tables-lazy": attrs.evolve(_tables, title="The same, Adam; ours `lazy_embeddings`", optimizer="adam", lazy=True),
    "lstm": Work("LSTM(64) on batches of eight lengths, batch 32", models.lstm, numbers(36, 8), 32, 160, "lengths"),
    "decoder": Work("Decoder with dropout, vocabulary 4,000, AdamW", models.decoder, texts, 16, 32, optimizer="adamw"),
    "resnet": Work("ResNet-8 on 32 x 32, batch 16", models.resnet, numbers(32, 32, 3), 16, 32),
    "tabular": Work("4 x (Dense, BatchNorm, dropout), batch 256", models.tabular, numbers(40), 256, 128),
    "text-cnn": Work("Text CNN, vocabulary 20,000, batch 32", models.text_cnn, tokens(20_000, 100), 32, 32),
    "u-net": Work("U-Net on 48 x 48, batch 8, RMSprop", models.u_net, pixels, 8, 32, optimizer="rmsprop"),
}
DEEP = {
    f"deep-{count}": Work(f"{count} dense layers", functools.partial(models.deep, count), numbers(16), 32, 32)
    for count in (100, 500)
}
