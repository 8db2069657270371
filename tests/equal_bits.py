"""Checks, on the accelerator that is here, that a run resumed in a new process ends with the unbroken run's bits.

Each option narrows the cases; the default is all of them. It fails on an error, and on bits that differ on a CPU or
under op determinism. It needs no package beyond the project's own.
"""

import argparse
import collections
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from callbacks import Lambda
from trainer import Module, Trainer

SCRIPT = Path(__file__).resolve()
BATCH, EPOCH = 128, 5  # The fifth batch is short.
STOP, END = EPOCH + 2, 3 * EPOCH
RUNS = {"unbroken": ("unbroken", END), "stopped": ("broken", STOP), "resumed": ("broken", END)}  # Folder, last step.
TIME_LIMIT = 120  # Seconds for each case of a process.


def dense(images, compile):
    return layers.Dropout(0.1)(layers.Dense(256, "relu")(layers.Flatten()(images)))


def convolutional(images, compile):
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(32, 3)(images)))
    x = layers.Conv2D(32, 3, activation="relu")(layers.MaxPooling2D(3, 2)(x))
    return layers.GlobalAveragePooling2D()(x)


def attention(ids, compile):
    x = layers.Embedding(500, 64)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x, use_causal_mask=True))
    return layers.GlobalAveragePooling1D()(x)


def recurrent(ids, compile):
    use_cudnn = False if compile == "xla" else "auto"  # XLA cannot compile cuDNN's op.
    x = layers.LSTM(64, return_sequences=True, use_cudnn=use_cudnn)(layers.Embedding(500, 32)(ids))
    return layers.GRU(64, use_cudnn=use_cudnn)(x)


def embedding(ids, compile):
    return layers.GlobalAveragePooling1D()(layers.Embedding(50_000, 32)(ids))


MODELS = {body.__name__: body for body in (dense, convolutional, attention, recurrent, embedding)}
CHOICES = {
    "models": list(MODELS),
    "compile": ["auto", "xla", "graph", "eager"],
    "precision": ["float32", "mixed_bfloat16", "mixed_float16"],
    "devices": ["1", "2"],
    "determinism": ["off", "on"],
}


class Classifier(Module):
    def __init__(self, kind, compile):
        self.kind, self.mode = kind, compile

    def build(self):
        x, _ = self.data("train")
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Model(inputs, layers.Dense(10, dtype="float32")(MODELS[self.kind](inputs, self.mode)))

    def loss(self, batch, training):
        logits = self.model(batch[0], training=training)
        return keras.losses.sparse_categorical_crossentropy(batch[1], logits, from_logits=True)

    def data(self, split):
        """Ids repeat within a batch, so that the order in which their gradients are added matters."""
        random, rows = np.random.default_rng(split == "train"), BATCH * EPOCH - 40 if split == "train" else BATCH
        if self.kind in ("dense", "convolutional"):
            x = random.standard_normal((rows, 16, 16, 3), "float32")
        else:
            x = random.integers(0, 500, (rows, 16), "int32")
        return x, random.integers(0, 10, rows, "int32")


def train(kind, compile, **settings):
    module, began = Classifier(kind, compile), []
    history = Trainer(
        compile=compile,
        optimizer="adagrad" if kind == "embedding" else "adam",
        batch_size=BATCH,
        seed=0,
        progress=False,
        callbacks=[Lambda(on_start=lambda run: began.append(run.step))],
        **settings,
    ).fit(module)
    weights = np.concatenate([each.numpy().ravel() for each in module.model.weights], dtype="float32")
    if not np.isfinite(weights).all():
        raise FloatingPointError("The weights are not finite.")
    return {"began": began[0], "weights": hashlib.sha256(weights).hexdigest(), "history": history.history}


def two_logical_gpus():
    """Both on the first card, and small, so that one card is enough and other processes have room."""
    first = tf.config.list_physical_devices("GPU")[0]
    tf.config.set_visible_devices(first, "GPU")
    tf.config.set_logical_device_configuration(first, [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 2)
    return tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"])


def serve(run, cases, precision, devices, determinism):
    """One of the three processes of a group. It appends a line of JSON for each case to a file named for the run."""
    if determinism == "on":
        keras.utils.set_random_seed(0)
        tf.config.experimental.enable_op_determinism()
    hardware = {"devices": int(devices)}
    if devices == "2" and tf.config.list_physical_devices("GPU"):
        hardware = {"strategy": two_logical_gpus()}
    folder, steps = RUNS[run]
    for kind, compile in cases:
        settings = {"run_dir": f"{folder}/{kind}-{compile}", "max_steps": steps, "precision": precision}
        try:
            result = train(kind, compile, **hardware, **settings)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {_shortened(str(error))}"}
        with open(f"{run}.jsonl", "a") as results:
            print(json.dumps(result), file=results)


def _shortened(text):
    text = " ".join(text.split())
    return text if len(text) < 600 else f"{text[:200]} ... {text[-400:]}"


def in_new_process(folder, run, cases, *group):
    """A result for each case. It is no fork, which would share its parent's addresses and hash seed."""
    command = [sys.executable, SCRIPT, "--serve", json.dumps([run, cases, *group])]
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parent.parent), "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    results = Path(folder, f"{run}.jsonl")
    results.touch()
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=TIME_LIMIT * len(cases)
        )
        ending = f"The process ended with code {done.returncode}: {_shortened(done.stderr.decode(errors='replace'))}"
    except subprocess.TimeoutExpired:
        ending = "The process ran out of time, at this case or an earlier one."
    found = [json.loads(line) for line in results.read_text().splitlines()]
    return found + [{"error": ending}] * (len(cases) - len(found))


def verdict(unbroken, stopped, resumed):
    """One of "same", "differs" and "FAILED", and what is known of the cause."""
    for run, result in zip(RUNS, (unbroken, stopped, resumed), strict=True):
        if "error" in result:
            return "FAILED", f"in the {run} run. {result['error']}"
    if resumed["began"] != STOP or resumed["weights"] == stopped["weights"]:
        return "FAILED", f"to train on from step {STOP}: it began at {resumed['began']}"
    if unbroken["history"]["loss"][0] != stopped["history"]["loss"][0]:
        return "differs", "before the stop, so two unbroken runs would differ too"
    if unbroken["weights"] != resumed["weights"]:
        return "differs", "in the weights"
    if unbroken["history"]["val_loss"][-1] != resumed["history"]["val_loss"][-1]:
        return "differs", "in the validation loss alone"
    return "same", ""


def check_group(cases, group):
    """The cases of a group share their processes, as op determinism and logical devices hold for a whole one."""
    with tempfile.TemporaryDirectory() as folder:
        return list(map(verdict, *(in_new_process(folder, run, cases, *group) for run in RUNS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--jobs", type=int, default=4, help="processes at a time")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more.")
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        print(tf.config.experimental.get_device_details(gpus[0]).get("device_name", gpus[0].name))
    else:
        print("TensorFlow sees no GPU, so this says nothing of one.")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}", flush=True)

    cases = list(dict.fromkeys(itertools.product(arguments.models, arguments.compile)))
    groups = list(itertools.product(arguments.precision, arguments.devices, arguments.determinism))
    counts = {determinism: collections.Counter() for determinism in arguments.determinism}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for group, verdicts in zip(groups, pool.map(lambda group: check_group(cases, group), groups), strict=True):
            print("\n{}, devices={}, op determinism {}".format(*group))
            for (kind, compile), (word, cause) in zip(cases, verdicts, strict=True):
                print(f"  {kind:<14}{compile:<6} {word} {cause}".rstrip(), flush=True)
                counts[group[-1]][word] += 1
    print()
    for determinism, count in counts.items():
        print(f"Op determinism {determinism}: {count['same']} of {count.total()} cases end with the same bits.")
    must_agree = [count for determinism, count in counts.items() if determinism == "on" or not gpus]
    return int(any(count["FAILED"] for count in counts.values()) or any(count["differs"] for count in must_agree))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*json.loads(sys.argv[2]))
    else:
        sys.exit(main())
