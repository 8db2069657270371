"""One of two workers, which runs every case that needs no kill. It writes their outcomes to outcomes.<worker>.json."""

import json
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from helpers import Mean, Net, Rate, fit, regression, trainer
from stand_ins import cases

from callbacks import Lambda
from trainer.backend import devices, workers

hardware = devices.find("auto", "auto", None)
team, worker = hardware.team, hardware.team.rank


def batches(count, known=True):
    dataset = tf.data.Dataset.from_tensor_slices(np.ones(2 * count, "float32")).batch(2)
    return dataset if known else dataset.filter(lambda batch: True)


def values_of_any_length():
    return [team.gather("é" * length * worker, "a test") for length in (0, 80, 1000)]


def one_seed_and_directory():
    history = fit(module := Net(regression(8)), seed=None, batch_size=4)
    return [history.run_dir, cases.outcome(module, history)]


def one_is_slow():
    real, hours = time.monotonic, []
    with mock.patch.object(time, "monotonic", lambda: real() + 3600 * sum(hours)):
        fit(Rate(2), max_steps=1, progress=True, callbacks=[Lambda(on_step=lambda run: hours.append(worker))])


def the_chief_decides():
    def decide(run):
        if run.is_chief:
            run.rate_scale = 0.5
        if run.is_chief and run.step == 3:
            run.stop()

    options = {"optimizer": "sgd", "schedule": 1.0, "max_steps": 9, "checkpoint_every": "0.01 s"}
    fit(module := Rate(2), callbacks=[Lambda(on_step=decide)], **options)
    return module.w


def more_batches():
    fit(Mean(batches(8 + 2 * worker)))


def more_batches_unforeseen():
    fit(Mean(batches(8 + 2 * worker, known=False)))


def more_validation_batches():
    fit(Mean(batches(2), batches(8 + 2 * worker, known=False)))


def validation_on_one():
    fit(Mean(batches(2), batches(2) if worker else None))


def other_rows():
    fit(Mean([1.0 + worker] * 2))


def sharded_by_hand():
    rows = tf.data.Dataset.range(320, output_type=tf.float32).shard(2, worker)
    fit(Mean(rows.map(lambda row: row + tf.random.uniform([])).batch(8)))


def other_settings():
    fit(Mean(batches(4)), accumulate=1 + worker)


def other_model():
    fit(Net(regression(8), middle=lambda: [tf.keras.layers.Dense(2 + worker)]))


def more_layers():
    fit(Net(regression(8), middle=lambda: [tf.keras.layers.Dense(1)] * worker + [tf.keras.layers.Dense(1)]))


def other_callbacks():
    fit(Mean(batches(4)), callbacks=[Lambda(on_step=lambda run: None)] * worker)


def the_chief_evaluates_alone():
    def evaluate(run):
        if run.is_chief:
            trainer().evaluate(run.module)

    fit(Mean(batches(4), batches(2)), callbacks=[Lambda(on_step=evaluate)])


def a_hook_fails_on_one():
    fit(Mean(batches(4)), callbacks=[Lambda(on_step=lambda run: 1 / (1 - worker))])


def one_fails_while_the_other_is_in_a_step():
    """It leaves the cluster unfit for more."""
    workers._REPORT_SECONDS = 0.5
    with team.propagating_errors():
        if worker:
            raise MemoryError("No room.")
        hardware.strategy.reduce("sum", hardware.strategy.run(lambda: tf.constant(1.0)), axis=None)


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


outcomes = {case.__name__: attempt(case, {"run_dir": case.__name__}) for case in cases.FOR_WORKERS}
for function in (
    values_of_any_length,
    one_seed_and_directory,
    one_is_slow,
    more_batches,
    more_batches_unforeseen,
    more_validation_batches,
    validation_on_one,
    other_rows,
    sharded_by_hand,
    other_settings,
    other_model,
    more_layers,
    other_callbacks,
    the_chief_evaluates_alone,
    a_hook_fails_on_one,
    the_chief_decides,
    one_fails_while_the_other_is_in_a_step,
):
    print("Case", function.__name__, flush=True)
    outcomes[function.__name__] = attempt(function)
Path(f"partial.{worker}").write_text(json.dumps(outcomes))
Path(f"partial.{worker}").rename(f"outcomes.{worker}.json")
time.sleep(600)  # A worker that failed and lives on must not keep the other waiting.
