"""Workers that each hold a part of the run: `host_parts_job.py RUN [RUN ...]`.

A RUN is "directory:form of the data[:ending]". What each ends with goes to directory.json.
"""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import Net, regression, trainer, weights

from callbacks import Lambda
from trainer import Sharded
from trainer.backend import devices
from trainer.checkpoints import manifest

ROWS, BATCH = 36, 6


def shard_of(shard):
    """On any number of workers, a global batch is six rows in a row."""
    rows = tuple(array[shard.index :: shard.count] for array in regression(ROWS))
    return tf.data.Dataset.from_tensor_slices(rows).batch(BATCH // shard.count)


def train(directory, form, **options):
    module = Net(regression(ROWS) if form == "arrays" else Sharded(shard_of), regression(7, seed=1))
    usual = {"optimizer": keras.optimizers.Adam(0.05), "accumulate": 2, "max_epochs": 3, "checkpoint_every": 2}
    usual |= {"batch_size": BATCH, "shard_optimizer": True}
    history = trainer(run_dir=directory, **usual | options).fit(module)
    return np.concatenate([weights(module), history.history["loss"], history.history["val_loss"]]).tolist()


def die_in_the_third_save():
    saves, write_part = [], manifest.write_part

    def write_and_die(folder, *arguments):
        saves.append(folder)
        part = write_part(folder, *arguments)
        if len(saves) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return part

    manifest.write_part = write_and_die


if __name__ == "__main__":
    team = devices.find("cpu", "auto", None).team
    for directory, form, *ending in (run.split(":") for run in sys.argv[1:]):
        if ending == ["dies"] and team.rank == 1:
            die_in_the_third_save()
        term = Lambda(on_step=lambda run: run.is_chief or os.kill(os.getpid(), signal.SIGTERM), every=5)
        end = train(directory, form, callbacks=[term] if ending == ["SIGTERM"] else [])
        if team.is_chief:
            Path(f"{directory}.json").write_text(json.dumps(end))
