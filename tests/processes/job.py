"""A training script for the tests that stop workers: `job.py RUN_DIR[,RUN_DIR ...] [option=value ...]`.

It writes what each run ended with to RUN_DIR.<worker>.json.
"""

import ast
import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf
from helpers import Everything, regression, trainer, weights

from callbacks import BestModel, CSVLog, EarlyStopping, Lambda, ReduceOnPlateau
from trainer import schedules
from trainer.backend import cluster

options = {key: ast.literal_eval(value) for key, value in (word.split("=") for word in sys.argv[2:])}
worker = list(cluster.find().addresses).index(cluster.find().name)
signal_at = options.pop("signal_at", None)  # (step, number), for worker 1.
kill_launcher_at = options.pop("kill_launcher_at", None)
stuck_in_build = options.pop("stuck_in_build", False)
early_dataset = options.pop("early_dataset", False)


class Job(Everything):
    def build(self):
        if stuck_in_build:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return super().build()


def interfere(run):
    if worker == 1 and signal_at and run.step == signal_at[0]:
        os.kill(os.getpid(), signal_at[1])
    if worker == 1 and run.step == kill_launcher_at:
        os.kill(os.getppid(), signal.SIGKILL)


def shuffled():
    return tf.data.Dataset.from_tensor_slices(regression(24)).shuffle(24).batch(4)


if early_dataset:
    shuffled = shuffled()
    options["optimizer"] = keras.optimizers.Adam()

for directory in sys.argv[1].split(","):
    callbacks = [EarlyStopping(patience=10**9, restore_best_weights=True), ReduceOnPlateau(patience=1, factor=0.9)]
    callbacks += [BestModel(), CSVLog(), Lambda(on_step=interfere)]
    defaults = {"max_epochs": 3, "checkpoint_every": 5, "schedule": schedules.Cosine(0.05), "progress": True}
    module = Job(shuffled, regression(8, seed=1))
    history = trainer(run_dir=directory, callbacks=callbacks, **defaults | options).fit(module)
    result = {"weights": weights(module).tolist(), "steps": history.steps, "history": history.history}
    Path(f"{directory}.{worker}.json").write_text(json.dumps(result))
