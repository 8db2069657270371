"""Pretrains a small language model on two folders of text files, mixed and packed, and cools it down in a branch.

    python examples/pretraining.py --run-dir runs/lm

Kill it at any moment, and run it again. It may go on with half the batch, as after running out of memory, and with
another mix. Each source then goes on from its own place:

    python examples/pretraining.py --run-dir runs/lm --batch-size 16 --accumulate 2 --code-share 0.7

The rate stays high, so the run can be made longer. For a finished model, branch from a milestone and let the rate fall.
Give the branch the batch and the mix that its parent had by then, as it keeps no flag:

    python examples/pretraining.py --run-dir runs/lm-1000 --cool-down runs/lm 1000 --max-steps 1200

With no --prose and --code, it reads Python's own manual and the source of its `email` package.
"""

import argparse
import email
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from callbacks import Milestones
from trainer import Callback, History, Module, Run, Trainer, schedules

CONTEXT, WIDTH, BYTES = 64, 64, 256
HELD_OUT_FILES = 2


def packed(files: list[str], training: bool) -> tf.data.Dataset:
    """Sequences of CONTEXT + 1 bytes. One file follows another, so none is padded."""

    def tokens(path: tf.Tensor) -> tf.Tensor:
        text = tf.io.read_file(path) + "\0"  # A zero byte ends each file.
        return tf.cast(tf.io.decode_raw(text, tf.uint8), tf.int32)

    def pack(left_over: tf.Tensor, more: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        stream = tf.concat([left_over, more], 0)
        end = tf.size(stream) // (CONTEXT + 1) * (CONTEXT + 1)
        return stream[end:], tf.reshape(stream[:end], [-1, CONTEXT + 1])

    paths = tf.data.Dataset.from_tensor_slices(files)
    if training:
        paths = paths.shuffle(len(files)).repeat()
    sequences = paths.map(tokens).scan(tf.zeros([0], tf.int32), pack).unbatch()
    return sequences.shuffle(1000) if training else sequences


class Decoder(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = layers.Embedding(BYTES, WIDTH), layers.Embedding(CONTEXT, WIDTH)
        self.attention = layers.MultiHeadAttention(4, WIDTH // 4)
        self.mixer = keras.Sequential([layers.Dense(4 * WIDTH, "relu"), layers.Dense(WIDTH)])
        self.norms = [layers.LayerNormalization() for _ in range(3)]
        self.logits = layers.Dense(BYTES)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        x = self.tokens(tokens) + self.places(tf.range(CONTEXT))
        normed = self.norms[0](x)
        x += self.attention(normed, normed, use_causal_mask=True)
        x += self.mixer(self.norms[1](x))
        return self.logits(self.norms[2](x))


class LanguageModel(Module):
    def __init__(self, prose: list[str], code: list[str], code_share: float, batch_size: int) -> None:
        self._sources = prose, code
        self.code_share, self._batch_size = code_share, batch_size

    def build(self) -> keras.Model:
        return Decoder()

    def loss(self, batch: Any, training: bool) -> Any:
        logits = self.model(batch[:, :-1], training=training)
        return keras.losses.sparse_categorical_crossentropy(batch[:, 1:], logits, from_logits=True)

    def data(self, split: str) -> Any:
        if split == "train":
            sources = [packed(files[HELD_OUT_FILES:], training=True) for files in self._sources]
            sequences = tf.data.Dataset.sample_from_datasets(sources, [1 - self.code_share, self.code_share])
        else:
            prose, code = (packed(files[:HELD_OUT_FILES], training=False).take(64) for files in self._sources)
            sequences = prose.concatenate(code)
        return sequences.batch(self._batch_size)


class Progress(Callback):
    """Writes the perplexity and a sample of text to TensorBoard after each validation."""

    def on_start(self, run: Run) -> None:
        self._model = tf.function(run.module.model, autograph=False)

    def on_validation(self, run: Run) -> None:
        run.log("val_perplexity", math.exp(run.metrics["val_loss"]))
        text = list(b"The value of ".rjust(CONTEXT))
        for _ in range(100):  # A hook's random numbers follow from the seed and the step.
            logits = self._model(np.array([text[-CONTEXT:]], np.int32), training=False).numpy()[0, -1]
            text.append(int(np.argmax(logits / 0.7 + np.random.gumbel(size=BYTES))))
        sample = bytes(text).decode(errors="replace").strip()
        with run.writer.as_default():
            tf.summary.text("sample", "".join(f"    {line}\n" for line in sample.splitlines()), step=run.step)


def files_in(folder: Path, pattern: str) -> list[str]:
    files = sorted(map(str, folder.glob(pattern)))
    if len(files) <= HELD_OUT_FILES:
        raise SystemExit(f"{folder} needs more than {HELD_OUT_FILES} files that match {pattern}.")
    return files


def manual() -> Path:
    folder = Path("runs", "python-manual")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in topics.items():
        (folder / f"{name}.txt").write_text(text, "utf-8")
    return folder


def main(arguments: list[str] | None = None) -> History:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--run-dir")
    parser.add_argument("--max-steps", type=int, default=2000)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--every", type=int, default=500, help="the steps between validations and milestones")
    parser.add_argument("--prose", type=Path, help="a folder of .txt files")
    parser.add_argument("--code", type=Path, default=Path(email.__file__).parent, help="a folder of .py files")
    parser.add_argument("--code-share", type=float, default=0.3)
    parser.add_argument("--cool-down", nargs=2, metavar=("RUN_DIR", "STEP"))
    options = parser.parse_args(arguments)

    start_from, decay = None, 0.0
    if options.cool_down:
        start_from = options.cool_down[0], int(options.cool_down[1])
        decay = 1 - start_from[1] / options.max_steps  # From the milestone to the end.
    trainer = Trainer(
        accelerator=options.accelerator,
        run_dir=options.run_dir,
        start_from=start_from,
        max_steps=options.max_steps,
        accumulate=options.accumulate,
        validate_every=options.every,
        schedule=schedules.WarmupStableDecay(3e-3, 5, decay) if decay else schedules.Constant(3e-3, warmup=5),
        callbacks=[Progress(), Milestones(options.every)],
        seed=0,
    )
    prose, code = files_in(options.prose or manual(), "*.txt"), files_in(options.code, "*.py")
    history = trainer.fit(LanguageModel(prose, code, options.code_share, options.batch_size))
    print(f"The perplexity is {history.history['val_perplexity'][-1]:.1f} a byte.")
    return history


if __name__ == "__main__":
    main()
