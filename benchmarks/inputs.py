"""Times each kind of input against `keras.Model.fit`, and a resume against one at a tenth of the position.

A kind whose library is not installed is left out. Names on the command line choose some of the rows.
"""

import contextlib
import importlib
import sys
import tempfile
import time

import keras
import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
from timing import header, row, seconds

from callbacks import Lambda
from trainer import Module, Trainer

BATCH, STEPS, WIDTH, EPOCHS = 32, 256, 64, 4
FIT_SETTINGS = [{"steps_per_execution": 64, "jit_compile": jit} for jit in (False, True)]
X = np.random.default_rng(0).normal(size=(BATCH * STEPS, WIDTH)).astype("float32")
Y = X[:, :1].copy()
FEW = X * (X > 1.5)


def installed(name):
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)


datasets, grain, torch = map(installed, ("datasets", "grain", "torch"))


class Slices(keras.utils.PyDataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return X[index * BATCH :][:BATCH], Y[index * BATCH :][:BATCH]


def generator():
    slices = Slices()
    while True:
        yield from (slices[index] for index in range(STEPS))


def data_loader():
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    return torch.utils.data.DataLoader(pairs, BATCH, shuffle=True)


def grain_batches():
    return grain.MapDataset.range(len(X)).shuffle(seed=0).map(lambda index: (X[index], Y[index])).batch(BATCH)


KINDS = {
    "arrays": lambda: (X, Y),
    "pandas": lambda: (pd.DataFrame(X), Y),
    "SciPy": lambda: (scipy.sparse.csr_matrix(FEW), Y),
    "sparse": lambda: (tf.sparse.from_dense(FEW), Y),
    "ragged": lambda: (tf.RaggedTensor.from_tensor(X), Y),
    "tf.data": lambda: tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(1024).batch(BATCH).prefetch(-1),
    "PyDataset": Slices,
    "generator": generator,
    "DataLoader": torch and data_loader,
    "Grain": grain and grain_batches,
}


class Mlp(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(128, "relu"), keras.layers.Dense(1)]

    def call(self, x):
        if isinstance(x, tf.RaggedTensor):
            x = x.to_tensor(shape=[None, WIDTH])
        return self.parts[1](self.parts[0](x))


class Regression(Module):
    def __init__(self, make):
        self.make = make

    def build(self):
        model = Mlp()
        model(X[:1])
        return model

    def loss(self, batch, training):
        x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
        return (self.model(x) - y) ** 2

    def data(self, split):
        return self.make() if split == "train" else None


def train(make, folder, **options):
    Trainer(run_dir=folder, progress=False, seed=0, log_every=None, **options).fit(Regression(make))


def quickest_epoch(run):
    """`run` gets a function to call at the end of each epoch. The first, which compiles, is left out."""
    ends = []
    run(lambda *_: ends.append(time.perf_counter()))
    return min(np.diff(ends))


def ours(make):
    options = {"batch_size": BATCH if isinstance(make(), tuple) else None, "max_epochs": EPOCHS}
    options |= {"steps_per_epoch": STEPS if make is generator else None, "checkpoint_every": None}
    with tempfile.TemporaryDirectory() as folder:
        return quickest_epoch(lambda note: train(make, folder, callbacks=[Lambda(on_epoch_end=note)], **options))


def of_fit(make, settings):
    model, data = Mlp(), make()
    model(X[:1])
    model.compile("adam", "mse", **settings)
    options = {"x": data[0], "y": data[1], "batch_size": BATCH} if isinstance(data, tuple) else {"x": data}
    options |= {"steps_per_epoch": STEPS if make is generator else None, "epochs": EPOCHS, "verbose": 0}
    try:
        return quickest_epoch(
            lambda note: model.fit(callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)], **options)
        )
    except tf.errors.InvalidArgumentError:  # XLA takes no sparse or ragged batch.
        return np.inf


def table():
    return datasets.Dataset.from_dict({"x": np.tile(X, (8, 1)), "y": np.tile(Y, (8, 1))})


RESUMED = {
    "Grain, resumed": grain and (lambda: grain_batches().repeat()),
    "Dataset, resumed": datasets and table,
    "IterableDataset, resumed": datasets and (lambda: table().to_iterable_dataset(4)),
}


def resume_seconds(make, step):
    """Of a run that takes one more step. Its data is made beforehand."""
    data = make()
    options = {"batch_size": None if hasattr(data, "random_map") else BATCH, "compile": "graph"}
    with tempfile.TemporaryDirectory() as folder:
        train(lambda: data, folder, max_steps=step, **options)
        return min(seconds(lambda n=n: train(lambda: data, folder, max_steps=step + n, **options)) for n in (1, 2))


def chosen(kinds):
    return {name: make for name, make in kinds.items() if make and (name in sys.argv[1:] or not sys.argv[1:])}


if __name__ == "__main__":
    header("Input", "throughput, over that of fit at its best")
    for name, make in chosen(KINDS).items():
        row(name, f"{min(of_fit(make, settings) for settings in FIT_SETTINGS) / ours(make):.2f}")
    header("Input", "time of a resume at step 1,500, over that at step 150")
    for name, make in chosen(RESUMED).items():
        row(name, f"{resume_seconds(make, 1500) / resume_seconds(make, 150):.2f}")
