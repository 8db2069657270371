"""Peak memory and time of a deep Transformer's step with `recomputed` over those without: `recomputed.py [MODE ...]`.

Memory is the allocator's peak in a few steps, less what the weights, slots and data hold between steps.
"""

import os
import sys
import tempfile
import types

# The one CPU allocator that keeps a peak, which oneDNN would replace.
os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_ENABLE_ONEDNN_OPTS="0")

import keras
import numpy as np
import tensorflow as tf
from ours import Training
from timing import header, ratio, row

from trainer import Module, recomputed

BLOCKS, WIDTH, TOKENS, BATCH, VOCABULARY = 12, 64, 128, 8, 100
STEPS, ROUNDS = 2, 7


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.attention = keras.layers.MultiHeadAttention(4, WIDTH // 4)
        self.widen, self.narrow = keras.layers.Dense(4 * WIDTH, "gelu"), keras.layers.Dense(WIDTH)
        self.dropout = keras.layers.Dropout(0.1)

    def call(self, x):
        normalized = self.norms[0](x)
        x += self.attention(normalized, normalized, use_causal_mask=True)
        return x + self.dropout(self.narrow(self.widen(self.norms[1](x))))


class Decoder(Module):
    work = types.SimpleNamespace(optimizer="adam", form="arrays", batch=BATCH, lazy=False)

    def __init__(self, recomputes):
        self.recomputes = recomputes

    def build(self):
        blocks = [recomputed(Block()) if self.recomputes else Block() for _ in range(BLOCKS)]
        ends = keras.layers.Embedding(VOCABULARY, WIDTH), keras.layers.Dense(VOCABULARY)
        return keras.Sequential([keras.Input((TOKENS,), dtype="int32"), ends[0], *blocks, ends[1]])

    def loss(self, batch, training):
        logits = self.model(batch[:, :-1], training=training)
        return keras.losses.sparse_categorical_crossentropy(batch[:, 1:], logits, from_logits=True)

    def data(self, split):
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS * BATCH, TOKENS + 1), dtype="int32")
        return tokens if split == "train" else None


def measure(mode, folder):
    runs, peaks = [], []
    for recomputes in (True, False):
        runs.append(run := Training(Decoder(recomputes), f"{folder}/{recomputes}", compile=mode))
        tf.config.experimental.reset_memory_stats("CPU:0")
        resting = tf.config.experimental.get_memory_info("CPU:0")["current"]
        run()
        peaks.append((tf.config.experimental.get_memory_info("CPU:0")["peak"] - resting) / 1e6)
    row(f"`{mode}`", f"{peaks[0] / peaks[1]:.2f} ({peaks[0]:.0f} MB of {peaks[1]:.0f})", ratio(*runs, ROUNDS))


if __name__ == "__main__":
    header("`compile`", "peak memory", "time")
    for chosen in sys.argv[1:] or ["graph", "xla"]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(chosen, scratch)
    os._exit(0)  # The paused runs never end.
