"""Times two local workers: against one on an input that waits, and a small run's share of control messages."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from ours import Classifier
from tensorflow.python.data.experimental.ops.testing import sleep
from timing import header, row
from works import WORKS

from callbacks import Lambda
from trainer import Sharded, Trainer
from trainer.backend import patching, workers

BATCH, STEPS, WAIT = 32, 80, 0.002  # The last is seconds for each example.


def from_storage(shard):
    """It waits inside an op, as a TFRecordDataset does for a bucket."""
    size = BATCH // shard.count
    batch = np.ones((size, 784), "float32"), np.ones(size, "int32")
    return tf.data.Dataset.from_tensors(batch).repeat(STEPS).apply(sleep(int(1e6 * WAIT * size)))


def from_python(shard):
    size = BATCH // shard.count

    def read():
        for _ in range(STEPS):
            time.sleep(WAIT * size)
            yield np.ones((size, 784), "float32"), np.ones(size, "int32")

    signature = tf.TensorSpec((size, 784)), tf.TensorSpec((size,), tf.int32)
    return tf.data.Dataset.from_generator(read, output_signature=signature)


def epochs(data):
    """The seconds that each epoch but the first took, and those of them that went on `Team.gather`."""
    marks, agreeing = [], [0.0]

    def timed(gather, *arguments):
        began = time.perf_counter()
        answers = gather(*arguments)
        agreeing[0] += time.perf_counter() - began
        return answers

    mark = Lambda(on_epoch_end=lambda run: marks.append((time.perf_counter(), agreeing[0])))
    with patching.wrapped(workers.Team, "gather", timed):
        Trainer(max_epochs=6, progress=False, callbacks=[mark]).fit(Classifier(WORKS["mlp"], data))
    return np.diff(marks, axis=0)


def job():
    found = {read.__name__: statistics.median(epochs(Sharded(read))[:, 0]) for read in (from_storage, from_python)}
    small = epochs(WORKS["mlp"].arrays())
    found["agreeing"] = small[:, 1].sum() / small[:, 0].sum()
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=".", delete=False) as file:
        json.dump(found, file)


def measured(*launcher):
    """By each worker."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *launcher, Path(__file__).resolve(), "job"], cwd=folder, check=True)
        return [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]


if __name__ == "__main__":
    if sys.argv[1:] == ["job"]:
        job()
    else:
        (one,), two = measured(), measured("-m", "trainer", "--workers", "2")
        header("Two workers", "")
        for name, where in (("from_storage", "an op"), ("from_python", "a Python generator")):
            row(f"Throughput over one's, on an input that waits in {where}", f"{one[name] / two[0][name]:.2f}")
        row("Share of the MLP's run that goes on control messages", f"{max(each['agreeing'] for each in two):.1%}")
