"""However a run ends, and however often, it reaches the bits, history, curves and files of one that never stopped.

The long form is `PYTHONPATH=.:tests python tests/processes/test_endings.py ENDINGS [SEED]`.

The script imports TensorFlow once, never starts its runtime, and forks a child for each life of a process. A child
that survives an ending, as after an exception, fits again.
"""

import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from forks import Process
from helpers import OneWeight, curves, trainer, weights

import callbacks
from trainer import Callback, Module, TrainerWarning
from trainer.backend import files
from trainer.checkpoints import shared
from trainer.checkpoints.store import Checkpoints

SIGNALS = {"SIGKILL": 9, "SIGKILL in a write": 9, "SIGTERM": 15, "SIGHUP": 1}
EXCEPTIONS = ["input", "schedule", "validation", "on_step", "on_validation", "on_epoch_end", "on_log"]
KINDS = [*SIGNALS, *EXCEPTIONS, "full disk"]
VARIANTS = {
    "generator": {"accumulate": 2},
    "PyDataset": {"validate_every": 4, "compile": "eager"},
    "arrays": {"batch_size": 2},
    "repeated dataset": {"steps_per_epoch": 5, "compile": "eager"},
}
STEPS = 90
FORK = multiprocessing.get_context("fork")


@pytest.mark.slow
def test_each_kind_of_ending_at_a_random_moment():
    process = Process(__file__, len(KINDS) * 2)
    assert process.wait(900) == 0, process.output
    assert min(json.loads(process.output.splitlines()[-1]).values()) > 0


class Planned(Exception):
    pass


class Ending:
    """The one that is planned for the present `fit`. It comes at a random call, or a random time after one."""

    def __init__(self, kind=None, chance=None):
        self.kind, self.chance, self.timer = kind, chance, None
        self.place = {"SIGKILL in a write": "write"}.get(kind, kind)
        if kind in ("SIGKILL", "SIGTERM", "SIGHUP", "full disk"):
            self.place = "on_log"
        most = {"write": 50, "input": 8, "on_log": 4}.get(self.place, 3)
        self.calls = itertools.count(-chance.randrange(most) if kind else 1)
        self.has_started = self.place == "write"  # Those of the set-up count too.

    def passes(self, place):
        if place != self.place or not self.has_started or next(self.calls) != 0:
            return
        if self.kind in EXCEPTIONS:
            raise Planned("planned ending")
        if self.kind == "SIGKILL in a write":
            self.strike()
        self.timer = threading.Timer(self.chance.uniform(0, 0.03), self.strike)
        self.timer.start()

    def strike(self):
        if self.kind == "full disk":
            limit_files(self.chance.randrange(3000))  # Less than a checkpoint's manifest.
        else:
            os.kill(os.getpid(), SIGNALS[self.kind])

    def call_off(self):
        if self.timer:
            self.timer.cancel()
            self.timer.join()
        self.place = None
        limit_files(resource.RLIM_INFINITY)

    def explains(self, error):
        causes = f"{error!r} {error} {error.__cause__} {error.__context__}"
        return ("File too large" if self.kind == "full disk" else "planned ending") in causes


ending = Ending()


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def numbers(count):
    return np.arange(count, dtype="float32")


class Rows(keras.utils.PyDataset):
    def __init__(self, place, rows):
        super().__init__()
        self.place, self.rows = place, numbers(rows)

    def __len__(self):
        return len(self.rows) // 2

    def __getitem__(self, index):
        ending.passes(self.place)
        return self.rows[2 * index : 2 * index + 2]

    def shuffled(self):
        for index in np.random.permutation(len(self)):
            yield self[index]


class Tiny(Module):
    """Each ending costs a set-up, so this is no more than a weight, a frozen one large enough to share, and a seed."""

    def __init__(self, variant):
        self.variant = variant

    def build(self):
        self.seeds = keras.random.SeedGenerator()
        model = OneWeight()
        model.frozen = model.add_weight(shape=(1024,), trainable=False)
        return model

    def loss(self, batch, training):
        noise = tf.random.stateless_uniform([], self.seeds.next())
        return (self.model.w * noise + self.model.frozen[0] - batch) ** 2

    def data(self, split):
        if split == "val":
            return Rows("validation", 4)
        if self.variant == "generator":
            return tf.data.Dataset.from_generator(Rows("input", 10).shuffled, output_signature=tf.TensorSpec([2]))
        if self.variant == "PyDataset":
            return Rows("input", 10)
        if self.variant == "arrays":
            return numbers(10)
        return tf.data.Dataset.from_tensor_slices(numbers(9)).shuffle(5).repeat().batch(2, drop_remainder=True)


def schedule(step):
    ending.passes("schedule")
    return 0.05 / (1 + step / 50)


class Meddler(Callback):
    """Each hook changes the run and its own state, so one that is lost or runs twice shows in the bits."""

    every = 4

    def __init__(self):
        self.calls = collections.Counter()
        for hook in ("on_step", "on_validation", "on_epoch_end"):
            setattr(self, hook, lambda run, hook=hook: self.meddle(run, hook))

    def meddle(self, run, hook):
        ending.passes(hook)
        self.calls[hook] += 1
        run.rate_scale *= 1 - 0.001 * self.calls[hook]
        if hook != "on_validation":  # There the model holds the averages.
            run.module.model.w.assign_add(0.01)
        ending.passes(hook)

    def on_start(self, run):
        ending.has_started = True

    def on_log(self, run, step, values):
        self.calls["on_log"] += 1
        ending.passes("on_log")

    def on_close(self, run, error):
        if run.step and ending.kind != "full disk":
            saved = Checkpoints(run.dir).load(tensors=False)
            if saved is None or saved["loop"]["step"] != run.step:
                os.write(2, f"{ending.kind}: step {run.step} was not saved, after {error!r}\n".encode())
                os._exit(1)

    def get_state(self):
        return dict(self.calls)

    def set_state(self, state):
        self.calls = collections.Counter(state)


def fit(variant, directory):
    """Returns all that must not depend on the endings."""
    stock = [callbacks.BestCheckpoint(keep=2), callbacks.CSVLog(), callbacks.ReduceOnPlateau(patience=2, factor=0.9)]
    module, meddler = Tiny(variant), Meddler()
    history = trainer(
        run_dir=directory,
        optimizer=keras.optimizers.SGD(momentum=0.5, use_ema=variant == "PyDataset"),
        schedule=schedule,
        max_steps=STEPS,
        log_every=2,
        checkpoint_every=3,
        keep_checkpoints=1,
        callbacks=[*stock, meddler, callbacks.EarlyStopping(patience=99)],
        **VARIANTS[variant],
    ).fit(module)
    ending.call_off()

    store = Checkpoints(directory)
    best = store.load(tensors=False)["loop"]["kept_checkpoints"]["best"]
    return {
        "weights": weights(module).tolist(),
        "history": [history.steps, history.history],
        "hooks": meddler.calls,
        "csv": Path(directory, "history.csv").read_text(),
        "curves": [curves(f"{directory}/{split}")["loss"] for split in ("train", "val")],
        "best": {step: store.load(step)["variables"]["weights/0"].numpy().tolist() for step in best},
        "set aside": [path.name for path in Path(directory).glob("earlier-*")],
    }


def live(variant, directory, seed, counts, wanted, planned):
    """One process: it fits until the run is finished or an ending is fatal."""
    global ending
    signal.alarm(600)  # A hang is a failure.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    chance = random.Random(seed)
    kinds = [kind for kind in KINDS if kind != "input" or variant in ("generator", "PyDataset")]
    while True:
        ending = Ending()
        if sum(counts) < wanted or (wanted and not all(counts[KINDS.index(kind)] for kind in kinds)):
            rarest = min(chance.sample(kinds, len(kinds)), key=lambda kind: counts[KINDS.index(kind)])
            planned.value = KINDS.index(rarest)
            ending = Ending(rarest, chance)
        try:
            end = fit(variant, directory)
        except Exception as error:
            ending.call_off()
            if not ending.explains(error):
                raise
            counts[planned.value] += 1
        else:
            Path(f"{directory}.json").write_text(json.dumps(end))
            return


def reach_the_end(variant, directory, chance, counts, wanted):
    planned = FORK.RawValue("i")
    while True:
        child = FORK.Process(target=live, args=(variant, directory, chance.random(), counts, wanted, planned))
        child.start()
        child.join()
        if child.exitcode == 0:
            return json.loads(Path(f"{directory}.json").read_text())
        kind = KINDS[planned.value]
        assert -child.exitcode == SIGNALS.get(kind), f"{variant}: exit code {child.exitcode} after {kind}"
        counts[planned.value] += 1


def watch_writes():
    def watched(function):
        def call(path):
            ending.passes("write")
            function(path)

        return call

    files.sync, files.remove = watched(files.sync), watched(files.remove)


def main(wanted, seed=0):
    warnings.simplefilter("error", TrainerWarning)
    warnings.filterwarnings("ignore", ".*already finished")  # A kill may come after the last save.
    warnings.filterwarnings("ignore", "TensorBoard's events cannot be written.*File too large")
    shared._SHORTEST_PIECE = 2  # So that even this short history is shared.
    watch_writes()
    chance, counts, unbroken = random.Random(seed), FORK.RawArray("i", len(KINDS)), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, variant in enumerate(itertools.cycle(VARIANTS)):
            if sum(counts) >= wanted and all(counts):
                break
            if variant not in unbroken:
                unbroken[variant] = reach_the_end(variant, f"unbroken-{number}", chance, counts, 0)
            end = reach_the_end(variant, f"run-{number}", chance, counts, wanted)
            for name, expected in unbroken[variant].items():
                assert end[name] == expected, f"{variant}: the {name} differ:\n{end[name]}\n{expected}"
            print(f"Run {number} ({variant}) is the unbroken one. {sum(counts)} endings so far.", flush=True)
    print(json.dumps(dict(zip(KINDS, counts, strict=True))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
