"""Writes text a letter at a time, after Python's own manual. It is judged by how many of its words are real."""

import argparse
import re
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from callbacks import BestCheckpoint, EarlyStopping
from trainer import Callback, Module, Run, Trainer

LETTERS = " abcdefghijklmnopqrstuvwxyz"
CONTEXT, LENGTH = 8, 80

PARAGRAPHS = dict.fromkeys("\n\n".join(topics.values()).lower().split("\n\n"))  # The manual repeats whole sections.
WORDS = re.findall("[a-z]+", " ".join(PARAGRAPHS))


class Writer(Module):
    def build(self) -> keras.Model:
        return keras.Sequential(
            [
                keras.Input((CONTEXT,), dtype="int32"),
                layers.Embedding(len(LETTERS), 16),
                layers.Flatten(),
                layers.Dense(256, "relu"),
                layers.Dense(len(LETTERS)),
            ]
        )

    def loss(self, batch: Any, training: bool) -> Any:
        logits = self.model(batch[:, :-1], training=training)
        return keras.losses.sparse_categorical_crossentropy(batch[:, -1], logits, from_logits=True)

    def data(self, split: str) -> Any:
        codes = np.array([LETTERS.index(letter) for letter in " ".join(WORDS)], np.int32)
        part = {"train": codes[10_000:], "val": codes[:10_000]}[split]
        return np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1).copy()

    def write(self, batch: Any) -> tf.Tensor:
        """Goes on from each prompt. The dice are an input, so the text depends on the weights alone."""

        def add_letter(context: tf.Tensor, dice: tf.Tensor) -> tf.Tensor:
            chances = tf.nn.softmax(self.model(context, training=False) / 0.7)
            letter = tf.reduce_sum(tf.cast(tf.cumsum(chances, axis=1)[:, :-1] < dice[:, None], tf.int32), axis=1)
            return tf.concat([context[:, 1:], letter[:, None]], axis=1)

        contexts = tf.scan(add_letter, tf.transpose(batch["dice"]), initializer=batch["prompt"])
        return tf.transpose(contexts[:, :, -1])


def prompts(count: int) -> dict[str, np.ndarray]:
    prompt = [LETTERS.index(letter) for letter in "and the "]
    dice = np.random.default_rng(0).random((count, LENGTH), np.float32)
    return {"prompt": np.array([prompt] * count, np.int32), "dice": dice}


def as_text(codes: np.ndarray) -> list[str]:
    return ["".join(LETTERS[code] for code in row) for row in codes]


def share_of_real_words(lines: list[str]) -> float:
    """Short words are real by chance, and a line's last one is cut off."""
    real = set(WORDS)
    words = [word for line in lines for word in line.split()[:-1] if len(word) > 3]
    return sum(word in real for word in words) / max(len(words), 1)


class RealWords(Callback):
    def on_start(self, run: Run) -> None:
        assert isinstance(run.module, Writer)
        self._write = tf.function(run.module.write)

    def on_validation(self, run: Run) -> None:
        lines = as_text(self._write(prompts(64)).numpy())
        run.log("val_real_words", share_of_real_words(lines))


def main(arguments: list[str] | None = None) -> tuple[float, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--run-dir")
    parser.add_argument("--max-steps", type=int, default=10_000)
    parser.add_argument("--validate-every", type=int, default=500)
    options = parser.parse_args(arguments)

    watchers = [BestCheckpoint("val_real_words", mode="max"), EarlyStopping("val_real_words", 4, mode="max")]
    trainer = Trainer(**vars(options), batch_size=128, schedule=3e-3, callbacks=[RealWords(), *watchers], seed=0)
    history = trainer.fit(Writer())

    best = Writer()
    trainer.restore(best, "best")
    lines = as_text(trainer.predict(best, prompts(64), call=best.write))
    score = share_of_real_words(lines)
    print(*lines[:3], f"At the best checkpoint, {score:.0%} of the longer words are real.", sep="\n")
    return score, history.history["val_real_words"]


if __name__ == "__main__":
    main()
