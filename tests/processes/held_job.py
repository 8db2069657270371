"""A script as a user would write it, for tests that stop it from outside: `held_job.py RUN_DIR [STEP]`.

From STEP on it makes the file RUN_DIR.held and goes slowly, for as long as that file is there, and only once.
The chief writes what the run ended with to RUN_DIR.json.
"""

import json
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf
from helpers import Everything, regression, trainer, weights

from callbacks import Lambda

directory, held_from = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None
marker, chief = Path(f"{directory}.held"), []


def hold(run):
    if run.step == held_from and run.is_chief:
        marker.touch()
    if marker.exists():
        time.sleep(1.5)


def start(run):
    chief.append(run.is_chief)
    if run.is_chief:
        marker.unlink(missing_ok=True)
        print(f"Starts at step {run.step}.", flush=True)


dataset = tf.data.Dataset.from_tensor_slices(regression(60)).shuffle(60).batch(6)
history = trainer(
    run_dir=directory,
    optimizer=keras.optimizers.Adam(0.01),
    max_steps=100,
    checkpoint_every=20,
    validate_every=50,
    callbacks=[Lambda(on_start=start, on_step=hold)],
).fit(module := Everything(dataset))
if chief[0]:
    result = {"weights": weights(module).tolist(), "steps": history.steps, "history": history.history}
    Path(f"{directory}.json").write_text(json.dumps(result))
