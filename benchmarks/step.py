"""What parts of the compiled step cost, as ratios in one run: `step.py [memory] [layer-stats] [terms] [clocks]`."""

import cProfile
import gc
import os
import pstats
import sys
import tempfile

import attrs
import tensorflow as tf
from ours import Classifier, Training, settings
from timing import header, ratio, row
from works import WORKS

from callbacks import Lambda, LayerStats
from trainer import Trainer, Weighted

ROUNDS = 11


def variables_on_the_last_replica():
    """By id, all that this process has there."""
    found = (each for each in gc.get_objects() if type(each).__name__ == "ResourceVariable")
    return {id(each): each for each in found if each.device.endswith("CPU:3")}


def megabytes_on_a_replica(work, folder, **options):
    """Of the variables that a run on four replicas holds at its end."""
    earlier, sizes = variables_on_the_last_replica(), []

    def on_end(run):
        own = [each for key, each in variables_on_the_last_replica().items() if key not in earlier]
        sizes.extend(each.shape.num_elements() * each.dtype.size for each in own)

    options |= settings(work) | {"max_steps": 2, "checkpoint_every": None, "callbacks": [Lambda(on_end=on_end)]}
    Trainer(accelerator="cpu", devices=4, run_dir=folder, progress=False, **options).fit(Classifier(work))
    return sum(sizes) / 1e6


def memory(folder):
    work = WORKS["transformer"]
    whole = megabytes_on_a_replica(work, f"{folder}/whole")
    sharded = megabytes_on_a_replica(work, f"{folder}/sharded", shard_optimizer=True)
    header("Work", "MB of variables on each of 4 replicas, with Adam", "with `shard_optimizer`", "ratio")
    row(work.title, f"{whole:.2f}", f"{sharded:.2f}", f"{sharded / whole:.2f}")


def layer_stats(folder):
    header("Work", "time with `LayerStats()` over that without")
    for key, steps, rounds in (("mlp", 1000, 61), ("tabular", 200, ROUNDS), ("transformer", 100, ROUNDS)):
        work = attrs.evolve(WORKS[key], steps=steps)
        measured = Training(Classifier(work), f"{folder}/{key}-on", [LayerStats()])
        row(work.title, ratio(measured, Training(Classifier(work), f"{folder}/{key}-off"), rounds))


class ThreeTerms(Classifier):
    def loss(self, batch, training):
        errors = super().loss(batch, training)
        return sum(Weighted(errors, tf.cast(batch[1] % 3 == rest, tf.float32)) for rest in range(3))


def terms(folder):
    work = attrs.evolve(WORKS["transformer"], steps=16)
    header(work.title, "time with three `Weighted` terms over that with one")
    for name, options in (("`accumulate=4`", {"accumulate": 4}), ("2 replicas", {"devices": 2})):
        three = Training(ThreeTerms(work), f"{folder}/{len(name)}-three", accelerator="cpu", **options)
        one = Training(Classifier(work), f"{folder}/{len(name)}-one", accelerator="cpu", **options)
        row(name, ratio(three, one, ROUNDS))


def clocks(folder):
    """They cannot be turned off, so this takes their share of a profile. That overstates all Python code."""
    profile, work = cProfile.Profile(), attrs.evolve(WORKS["mlp"], steps=1000)
    switch = Lambda(on_epoch_end=lambda run: profile.enable(), on_end=lambda run: profile.disable())
    Trainer(run_dir=folder, progress=False, callbacks=[switch], **settings(work)).fit(Classifier(work))
    stats = pstats.Stats(profile)
    names = {"measuring", "_note_time", "_usage"}
    spent = sum(times[3] for (file, _, name), times in stats.stats.items() if "trainer" in file and name in names)
    header("Work", "share of the time that goes on measuring time and memory")
    row(work.title, f"{spent / stats.total_tt:.2%}")


PARTS = {"memory": memory, "layer-stats": layer_stats, "terms": terms, "clocks": clocks}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[chosen](scratch)
    os._exit(0)  # The paused runs never end.
