"""The rate asked for is the rate applied and the rate logged."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, Rate, curves, falling, fit, sgd
from pytest import approx

from callbacks import Lambda, ReduceOnPlateau
from trainer import Trainer, TrainerWarning, schedules


def applied(steps, rows=1, **options):
    """The rate of each step, read from the weight. Checks that the history and TensorBoard say the same."""
    module, seen = Rate(rows), [0.0]
    watcher = Lambda(on_step=lambda run: seen.append(module.w))
    options = {"optimizer": "sgd", **options, "callbacks": [watcher, *options.get("callbacks", ())]}
    history = fit(module, max_steps=steps, batch_size=1, log_every=1, validate_every=1, **options)
    rates = np.diff(seen).tolist()
    assert history.history["learning_rate"] == approx(rates, abs=1e-6)
    assert curves(f"{history.run_dir}/train")["learning_rate"] == [
        (step + 1, approx(rate, abs=1e-6)) for step, rate in enumerate(rates)
    ]
    return approx(rates, abs=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_function_of_the_step(mode):
    assert applied(3, schedule=falling, compile=mode) == [1.0, 0.9, 0.8]


@pytest.mark.parametrize("mode", MODES)
def test_each_step_inside_a_block_gets_its_own_rate(mode):
    fit(module := Rate(60), optimizer="sgd", schedule=lambda step: step**2, batch_size=1, compile=mode)
    assert module.w == 59 * 60 * 119 / 6


def test_accumulation_moves_the_schedule_once_a_step():
    history = fit(module := Rate(6), optimizer="sgd", schedule=falling, batch_size=1, accumulate=2)
    assert (history.steps, module.w) == ([3], approx(2.7))


def test_a_plateau_scales_any_schedule():
    plateau = ReduceOnPlateau("loss", 1, 0.5, mode="max", cooldown=9)
    assert applied(4, schedule=falling, callbacks=[plateau]) == [1.0, 0.9, 0.4, 0.35]


def test_constant_rates_need_no_schedule():
    assert applied(2, optimizer=sgd(0.25)) == [0.25, 0.25]
    assert applied(2, schedule=np.float32(0.5)) == [0.5, 0.5]


def test_per_epoch_with_an_optimizer_given_by_name():
    schedule = schedules.PerEpoch(lambda epoch: 0.0001 + 0.02 * 0.5 ** (1 + epoch))
    history = fit(module := Rate(), optimizer="Adam", schedule=schedule, max_epochs=2)
    assert history.history["learning_rate"] == approx([0.0101, 0.0051])
    assert module.w == approx(0.0152, rel=1e-4)  # Under a constant gradient, Adam moves by the rate.


def test_step_decay_by_epoch_with_momentum():
    schedule = schedules.StepDecay(0.1, 0.2, at=["2 epochs", "4 epochs", "6 epochs"])
    history = fit(
        module := Rate(2), optimizer=keras.optimizers.SGD(0.1, 0.9), schedule=schedule, max_epochs=7, batch_size=1
    )
    rates = [0.1, 0.1, 0.02, 0.02, 0.004, 0.004, 0.0008]
    velocity = w = 0
    for rate in np.repeat(rates, 2):
        velocity = 0.9 * velocity + rate
        w += velocity
    assert (history.history["learning_rate"], module.w) == (approx(rates), approx(w))


def test_per_epoch_on_data_of_unknown_length():
    module = Rate(tf.data.Dataset.range(3).filter(lambda _: True).batch(1))
    fit(module, optimizer="sgd", schedule=schedules.PerEpoch(lambda epoch: 10**epoch), max_epochs=3)
    assert module.w == 333


class InverseRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.minimum(tf.math.rsqrt(step), 1.0)


class PlainPython(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return [1.0, 0.5, 0.25][int(step.numpy())]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (InverseRoot(), [1, 1, 2**-0.5]),
        (PlainPython(), [1, 0.5, 0.25]),
        (keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 0.5, 0.125]), [1, 0.5, 0.125]),
        (keras.optimizers.schedules.CosineDecay(0.0, 2, warmup_target=1.0, warmup_steps=2), [0, 0.5, 1]),
    ],
)
def test_keras_schedules(schedule, rates, inside):
    assert applied(3, **({"optimizer": sgd(schedule)} if inside else {"schedule": schedule})) == rates


def test_a_schedule_without_a_cast_inside_adam():
    history = fit(Rate(), optimizer=keras.optimizers.Adam(InverseRoot()), max_steps=5)
    assert history.history["learning_rate"][-1] == approx(0.5)


def test_a_keras_schedule_over_several_pages():
    schedule = keras.optimizers.schedules.PolynomialDecay(1.0, 10_000, 0.0)
    history = fit(Rate(9000), schedule=schedule, batch_size=1, validate_every=3000)
    assert history.history["learning_rate"] == approx([0.7001, 0.4001, 0.1001], abs=1e-6)


def test_a_function_may_read_what_a_callback_changes():
    box = {"rate": 1.0}
    halve = Lambda(on_step=lambda run: box.update(rate=box["rate"] / 2))
    assert applied(3, schedule=lambda step: box["rate"], callbacks=[halve]) == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (schedules.PerEpoch(lambda epoch: 0.1 if epoch >= 5 else None), "None for epoch 0"),
        (schedules.PerEpoch(lambda epoch: math.nan if epoch == 6 else 0.1), "nan for epoch 6"),
        (lambda step: 1.25 - step / 8, "-0.125 for step 11"),
        (keras.optimizers.schedules.ExponentialDecay(-1.0, 1, 1.0), "for step 0"),
    ],
)
def test_a_bad_rate_is_refused_before_any_step(schedule, message):
    with pytest.raises(ValueError, match=message):
        fit(module := Rate(2), schedule=schedule, max_epochs=7, batch_size=1)
    assert module.w == 0


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="PerEpoch"):
        Trainer(schedule=lambda epoch: 0.1)
    with pytest.raises(TypeError, match=r"keras\.optimizers\.SGD"):
        Trainer(optimizer=tf.compat.v1.train.GradientDescentOptimizer(0.1))
    with pytest.raises(ValueError, match="Keep one"):
        fit(Rate(), optimizer=sgd(InverseRoot()), schedule=0.1)
    with pytest.raises(ValueError, match="steps="):
        fit(Rate(), schedule=schedules.Cosine(1.0), max_time="1 s")
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit(Rate(tf.data.Dataset.range(1).repeat().batch(1)), schedule=schedules.PerEpoch(float), max_steps=2)
    with pytest.raises(ValueError, match="rate_scale"):
        fit(Rate(), callbacks=[Lambda(on_step=lambda run: run.optimizer.learning_rate.assign(0.5))])
    with pytest.warns(TrainerWarning, match="never peaks"):
        fit(Rate(), schedule=schedules.Cosine(1.0, warmup=100))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.Constant(1.0, warmup=4), [0.25, 0.5, 0.75, 1, 1]),
        (schedules.StepDecay(1.0, 0.5, every=2), [1, 1, 0.5, 0.5, 0.25]),
        (schedules.StepDecay(1.0, 0.5, at=2e0), [1, 1, 0.5]),
        (schedules.StepDecay(1.0, 0.5, at=[1, 3]), [1, 0.5, 0.5, 0.25]),
        (schedules.Exponential(1.0, 0.25, steps=2), [1, 0.5, 0.25, 0.125]),
        (schedules.InverseTime(1.0, 1.0), [1, 1 / 2, 1 / 3]),
        (schedules.Linear(1.0, warmup=2, steps=6), [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        (schedules.Cosine(1.0, warmup=2, steps=5), [0.5, 1, 1, 0.75, 0.25, 0, 0]),
        (schedules.Cosine(1.0, restarts=1, steps=6), [1, 0.75, 0.25, 1, 0.75, 0.25, 0]),
        (schedules.OneCycle(25.0, rise=0.5, steps=4), [1, 13, 25, 12.50005, 0.0001]),
        (schedules.WarmupStableDecay(1.0, 2, decay=0.5, steps=8), [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (schedules.Noam(4, warmup=4), [1 / 16, 2 / 16, 3 / 16, 4 / 16, 0.5 / 5**0.5]),
    ],
    ids=repr,
)
def test_built_in_curves(schedule, rates):
    assert [schedule(step) for step in range(len(rates))] == approx(rates)


def test_built_ins_take_their_length_from_the_run():
    assert applied(3, rows=9, schedule=schedules.Cosine(1.0)) == [1, 0.75, 0.25]
    assert applied(9, rows=2, max_epochs=2, schedule=schedules.Linear(1.0)) == [1, 0.75, 0.5, 0.25]
    assert applied(4, schedule=schedules.Exponential(1.0, 0.25, warmup=2)) == [0.5, 1, 1, 0.5]


@pytest.mark.parametrize("how", ["variable", "attribute", "nested"])
def test_a_callback_can_change_a_keras_schedule(how):
    class Level(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, level):
            self.level = level

        def __call__(self, step):
            return self.level(step) if callable(self.level) else self.level + 0.0 * tf.cast(step, tf.float32)

    inner = Level(tf.Variable(1.0) if how == "variable" else 1.0)
    halve = Lambda(
        on_step=lambda run: inner.level.assign(0.5) if how == "variable" else setattr(inner, "level", 0.5), every=2
    )
    assert applied(4, schedule=Level(inner) if how == "nested" else inner, callbacks=[halve]) == [1, 1, 0.5, 0.5]


def test_a_keras_schedule_goes_on_where_the_run_outgrows_its_first_length():
    class Growing(keras.utils.PyDataset):
        batches = 1

        def __len__(self):
            return self.batches

        def __getitem__(self, index):
            return np.zeros(1, "float32")

        def on_epoch_end(self):
            self.batches = 3

    halving = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    fit(module := Rate(Growing), optimizer="sgd", schedule=halving, max_epochs=2)
    assert module.w == approx(1 + 1 / 2 + 1 / 4 + 1 / 8)
