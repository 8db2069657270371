"""Draws a way to train, and holds the result against a plain eager loop that shares no code with the Trainer.

Where rounding or the Trainer's own random numbers keep that from being exact, a resumed run must also equal an unbroken
one bit for bit.

For a long hunt: DRAWS=2000 FIRST_DRAW=60 pytest tests/checks/test_hunt.py
"""

import contextlib
import functools
import itertools
import os
import random
import warnings
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, CrashAfter, crash, fit, seeds_up_to, trainer, weights
from keras import layers, optimizers

from callbacks import EarlyStopping, ExportSavedModel, Lambda, ReduceOnPlateau
from trainer import Module, TrainerWarning, Weighted

FIRST, DRAWS = int(os.environ.get("FIRST_DRAW", 0)), int(os.environ.get("DRAWS", 0))
EPOCHS, EMA_MOMENTUM, BIAS_FACTOR, MIN_RATE = 2, 0.6, 0.2, 0.006


def twice(layer):
    return lambda x: layer(layer(x))


# Each maps [rows, 2, 2] to the same shape. "embedding" takes ids instead.
MODELS = {
    "dense": lambda: layers.Dense(2, "tanh"),
    "shared": lambda: twice(layers.Dense(2, "tanh")),
    "frozen": lambda: layers.Dense(2, trainable=False),
    "penalized": lambda: layers.Dense(2, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(0.1)),
    "constrained": lambda: layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.5)),
    "convolution": lambda: layers.Conv1D(2, 2, padding="same"),
    "normalized": lambda: layers.BatchNormalization(momentum=0.5, epsilon=0.1, synchronized=True),
    "embedding": lambda: layers.Embedding(5, 2),
}
# Each gives terms of (factor, values, weights), from errors of shape [rows, 2].
TERMS = {
    "elements": lambda errors, row_weights, mask: [(1, errors, None)],
    "rows": lambda errors, row_weights, mask: [(1, tf.reduce_sum(errors, 1), None)],
    "scalar": lambda errors, row_weights, mask: [(1, tf.reduce_mean(errors), None)],
    "weighted": lambda errors, row_weights, mask: [(1, errors, row_weights[:, None])],
    "masked": lambda errors, row_weights, mask: [(1, errors, mask)],
    "sum": lambda errors, row_weights, mask: [(1, errors, mask), (0.3, errors[:, 0], row_weights), (2, errors, None)],
}
# A large epsilon keeps rounding from turning into whole steps.
OPTIMIZERS = {
    "sgd": optimizers.SGD,
    "nesterov": functools.partial(optimizers.SGD, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adam": functools.partial(optimizers.Adam, epsilon=1e-2, amsgrad=True),
    "adamw": functools.partial(optimizers.AdamW, epsilon=1e-2, weight_decay=0.2, clipvalue=0.3),
    "nadam": functools.partial(optimizers.Nadam, epsilon=1e-2),
    "adagrad": optimizers.Adagrad,
    "rmsprop": functools.partial(optimizers.RMSprop, epsilon=1e-2, momentum=0.5, clipnorm=0.5),
}


class Draw(NamedTuple):
    model: str
    terms: str
    input: str
    optimizer: str
    clip_norm: float | None
    rows: int
    batch_size: int
    steps_per_epoch: int | None
    devices: int
    accumulate: int
    compile: str
    validate_every: int | None
    stop: str | None
    stop_after: float
    """As a share of the run."""
    change: str | None
    """What differs between the run before the stop and the run after it."""
    flip: str | None
    """What a hook does to the first layer after step `flip_after`."""
    flip_after: int
    use_ema: bool
    groups: bool
    """Whether the biases have an optimizer of their own, at a lower rate."""
    float16: bool
    shard_optimizer: bool
    plateau: bool
    early_stopping: bool
    scores: tuple[float, ...]
    """What those two monitor, by step."""
    noise: bool
    """Whether a hook adds global random numbers to a weight."""
    final: str | None
    """How the final model is read back."""


def drawn(seed):
    source = random.Random(seed)
    pick = source.choice
    draw = Draw(
        model=pick(list(MODELS)),
        terms=pick(list(TERMS)),
        input=pick(["arrays", "dataset", "generator", "PyDataset"]),
        optimizer=pick(list(OPTIMIZERS)),
        clip_norm=pick([None, 0.5]),
        rows=source.randint(3, 11),
        batch_size=source.randint(2, 5),
        steps_per_epoch=pick([None, None, 2]),
        devices=pick([1, 1, 1, 2, 3]),
        accumulate=pick([1, 1, 2, 3]),
        compile=pick(["eager", "eager", "graph", "graph", "xla", "auto"]),
        validate_every=pick([None, None, 1, 3]),
        stop=pick([None, "error", "kill"]),
        stop_after=source.random(),
        change=pick([None, None, "batch_size", "devices", "shard_optimizer"]),
        flip=pick([None, "thaw", "thaw", "freeze"]),
        flip_after=source.randint(1, 3),
        use_ema=source.random() < 0.4,
        groups=source.random() < 0.4,
        float16=source.random() < 0.2,
        shard_optimizer=source.random() < 0.4,
        plateau=source.random() < 0.4,
        early_stopping=source.random() < 0.3,
        scores=tuple(round(source.random(), 3) for _ in range(13)),
        noise=source.random() < 0.3,
        final=pick([None, None, None, "restore", "export"]),
    )
    if draw.stop is None or (draw.model, draw.change) == ("normalized", "batch_size"):
        draw = draw._replace(change=None)
    if draw.change == "batch_size":
        draw = draw._replace(input="arrays", steps_per_epoch=None, accumulate=max(draw.accumulate, 2))
    if draw.change == "shard_optimizer":
        draw = draw._replace(devices=max(draw.devices, 2))
    if draw.model == "constrained":  # Keras's optimizers average a weight before they constrain it.
        draw = draw._replace(use_ema=False)
    if draw.model == "frozen" and draw.flip == "freeze":
        draw = draw._replace(flip=None)
    if draw.model == "normalized":  # Its statistics are those of one batch, and XLA cannot synchronize them.
        draw = draw._replace(accumulate=1, compile="graph" if draw.devices > 1 or draw.change else draw.compile)
    return draw


def examples(draw, rows, seed):
    source = np.random.default_rng(seed)
    x = source.integers(5, size=(rows, 2)) if draw.model == "embedding" else source.normal(size=(rows, 2, 2))
    mask = source.random((rows, 2)) < 0.6
    row_weights = source.choice([0, 0.5, 3], rows)
    return {"x": x, "y": source.normal(size=(rows, 2)), "row_weights": row_weights, "mask": mask}


def batches(arrays, size):
    starts = range(0, len(arrays["x"]), size)
    return [{name: array[start : start + size] for name, array in arrays.items()} for start in starts]


class Listed(keras.utils.PyDataset):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Drawn(Module):
    def __init__(self, draw, seed):
        self._draw = draw
        self.splits = {"train": examples(draw, draw.rows, seed)}
        if draw.validate_every:
            self.splits["val"] = examples(draw, 5, seed + 1)
            self.splits["val"]["mask"][0], self.splits["val"]["row_weights"][0] = True, 1

    def build(self):
        x = keras.Input((2,), dtype="int64") if self._draw.model == "embedding" else keras.Input((2, 2))
        model = keras.Model(x, layers.Dense(1, dtype="float32")(MODELS[self._draw.model]()(x)))
        if self._draw.flip == "thaw":
            model.layers[1].trainable = False
        source = np.random.default_rng(0)
        for weight in model.weights:
            weight.assign(source.uniform(0.1, 0.9, weight.shape))
        return model

    def terms(self, batch, training):
        errors = (self.model(batch["x"], training=training)[..., 0] - batch["y"]) ** 2
        return TERMS[self._draw.terms](errors, batch["row_weights"], batch["mask"])

    def loss(self, batch, training):
        terms = self.terms(batch, training)
        means = [factor * (values if by is None else Weighted(values, by)) for factor, values, by in terms]
        return sum(means[1:], means[0])

    def data(self, split):
        arrays, size = self.splits.get(split), self._draw.batch_size
        if arrays is None or self._draw.input == "arrays":
            return arrays
        if self._draw.input == "PyDataset":
            return Listed(batches(arrays, size))
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
        if self._draw.input == "dataset":
            return dataset
        return tf.data.Dataset.from_generator(lambda: batches(arrays, size), output_signature=dataset.element_spec)


def rate(step):
    return 0.05 / (1 + step % 3)


def batches_of_each_step(draw, arrays):
    one_pass = batches(arrays, draw.batch_size)
    if draw.steps_per_epoch:
        endless = itertools.cycle(one_pass)
        return [list(itertools.islice(endless, draw.accumulate)) for _ in range(EPOCHS * draw.steps_per_epoch)]
    return EPOCHS * [one_pass[start : start + draw.accumulate] for start in range(0, len(one_pass), draw.accumulate)]


def plain_loss(module, parts, training):
    """Of the parts joined into one batch."""
    batch = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    batch = {name: tf.constant(each, tf.float32 if each.dtype == float else None) for name, each in batch.items()}
    loss = 0.0
    for factor, values, by in module.terms(batch, training):
        by = tf.ones_like(values) * (1.0 if by is None else tf.cast(by, tf.float32))
        loss += factor * tf.math.divide_no_nan(tf.reduce_sum(values * by), tf.reduce_sum(by))
    return loss + sum(module.model.losses)


class Plan(NamedTuple):
    steps: list[list[dict]]
    """The batches of each step, up to where the run ends."""
    rates: list[tuple[float, float]]
    """Of the biases and of the other weights, at each step."""
    rows: list[int]
    best: int
    """The step with the best score."""


def planned(draw, arrays):
    """What the monitors make of the scores."""
    steps = batches_of_each_step(draw, arrays)
    period = draw.validate_every or len(steps) // EPOCHS
    rates, rows, scale, best, waited = [], [], 1.0, None, 0
    for step in range(1, len(steps) + 1):
        uncut = rate(step - 1) * (BIAS_FACTOR if draw.groups else 1), rate(step - 1)
        bias, main = (max(each * scale, min(each, MIN_RATE * draw.plateau)) for each in uncut)
        rates.append((bias, main))
        if step % period and step < len(steps):
            continue
        rows.append(step)
        best, waited = (step, 0) if best is None or draw.scores[step] < draw.scores[best] else (best, waited + 1)
        if waited and draw.plateau:
            scale *= min(max(0.3, MIN_RATE / main), 1)
        if waited == 3 and draw.early_stopping:
            break
    return Plan(steps[: len(rates)], rates, rows, best)


def plain_loop(draw, seed, plan, noises):
    """The final module, each step's loss and each row's validation loss. Each weight has an optimizer of its own."""
    module = Drawn(draw, seed)
    model = module.model = module.build()
    own_optimizers = {id(weight): OPTIMIZERS[draw.optimizer]() for weight in model.weights}
    losses, val_losses, averages, scored = [], [], None, {}
    for step, (parts, (bias_rate, main_rate)) in enumerate(zip(plan.steps, plan.rates, strict=True), start=1):
        with tf.GradientTape() as tape:
            loss = plain_loss(module, parts, training=True)
        gradients = [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, model.trainable_weights)]
        if draw.clip_norm:
            gradients, _ = tf.clip_by_global_norm(gradients, draw.clip_norm)
        for gradient, weight in zip(gradients, model.trainable_weights, strict=True):
            own_optimizers[id(weight)].learning_rate = bias_rate if weight.name == "bias" else main_rate
            own_optimizers[id(weight)].apply([gradient], [weight])
        losses.append(float(loss))
        now = model.get_weights()
        averages = [new + EMA_MOMENTUM * (old - new) for old, new in zip(averages or now, now, strict=True)]

        if draw.flip and step == draw.flip_after:
            model.layers[1].trainable = draw.flip == "thaw"
        if step in noises:
            model.layers[-1].kernel.assign_add(noises[step])
        if step in plan.rows:
            trained = model.get_weights()
            scored[step] = averages if draw.use_ema else trained
            model.set_weights(scored[step])
            if draw.validate_every:
                val_losses.append(float(plain_loss(module, [module.splits["val"]], training=False)))
            model.set_weights(trained)
    model.set_weights(scored[plan.best if draw.early_stopping else plan.rows[-1]])
    return module, np.array(losses), np.array(val_losses)


def optimizer_of(draw):
    make = functools.partial(OPTIMIZERS[draw.optimizer], use_ema=draw.use_ema, ema_momentum=EMA_MOMENTUM)
    if not draw.groups:
        return make()
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(make(1.0), {".*bias": make(BIAS_FACTOR)}))


def callbacks_of(draw, noises):
    """`noises` gets what the hook draws, by step."""

    def flip(run):
        run.module.model.layers[1].trainable = draw.flip == "thaw"

    def add_noise(run):
        noises[run.step] = np.float32(np.random.normal(size=(2, 1)) + random.random() + tf.random.normal([2, 1])) / 20
        run.module.model.layers[-1].kernel.assign_add(noises[run.step])

    def score(run):
        run.log("error", draw.scores[run.step])

    wanted = [
        (draw.flip, Lambda(on_step=flip, every=draw.flip_after)),
        (draw.noise, Lambda(on_step=add_noise, every=2)),
        (draw.plateau or draw.early_stopping, Lambda(on_validation=score)),
        (draw.final == "export", ExportSavedModel()),
        (draw.plateau, ReduceOnPlateau("error", 1, 0.3, min_rate=MIN_RATE)),
        (draw.early_stopping, EarlyStopping("error", 3, restore_best_weights=True)),
    ]
    return [callback for is_wanted, callback in wanted if is_wanted]


def options_of(draw):
    names = ("clip_norm", "steps_per_epoch", "devices", "accumulate", "compile", "shard_optimizer")
    return {
        **{name: getattr(draw, name) for name in names},
        "optimizer": functools.partial(optimizer_of, draw),
        "precision": "mixed_float16" if draw.float16 else None,
        "batch_size": draw.batch_size if draw.input == "arrays" else None,
        "validate_every": draw.validate_every or "1 epoch",
        "schedule": rate,
        "max_epochs": EPOCHS,
        "shuffle": False,
        "log_every": None,
        "run_dir": "run",
    }


def run_until_stopped(draw, seed, steps, noises):
    before = {
        "batch_size": {"batch_size": draw.batch_size * draw.accumulate, "accumulate": 1},
        "devices": {"devices": draw.devices % 3 + 1},
        "shard_optimizer": {"shard_optimizer": not draw.shard_optimizer},
    }
    options = options_of(draw) | before.get(draw.change, {})
    after = 1 + int(draw.stop_after * steps)
    if draw.stop == "kill":
        crash(Drawn(draw, seed), after, callbacks_of(draw, noises), checkpoint_every=2, **options)
    elif draw.stop == "error":
        with contextlib.suppress(Crash):
            fit(Drawn(draw, seed), callbacks=[*callbacks_of(draw, noises), CrashAfter(after)], **options)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + DRAWS) or seeds_up_to(10, 60))
def test_a_drawn_run_is_that_of_a_plain_loop(seed):
    draw, noises = drawn(seed), {}
    print(draw)
    module = Drawn(draw, seed)
    plan = planned(draw, module.splits["train"])
    run_until_stopped(draw, seed, len(plan.steps), noises)
    with warnings.catch_warnings():
        if draw.change:
            warnings.filterwarnings("ignore", "(?s).*(devices|compile mode) was", TrainerWarning)
        history = fit(module, callbacks=callbacks_of(draw, noises), **options_of(draw))

    assert history.steps == plan.rows
    rows = np.array(plan.rows) - 1
    np.testing.assert_allclose(history.history["learning_rate"], np.array(plan.rates)[rows, 1], rtol=1e-5)
    expected, losses, val_losses = plain_loop(draw, seed, plan, noises)
    close = {"rtol": 2e-2, "atol": 5e-3} if draw.float16 else {"rtol": 2e-4, "atol": 2e-5}
    has_averaged_statistics = draw.use_ema and draw.model == "normalized"  # The plain loop has no rule for those.
    for ours, theirs in zip(module.model.weights, expected.model.weights, strict=True):
        if not (has_averaged_statistics and ours.name.startswith("moving_")):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), err_msg=ours.path, **close)
    if draw.validate_every and not has_averaged_statistics:
        np.testing.assert_allclose(history.history["val_loss"], val_losses, **close)
    if draw.validate_every == 1:  # A step in which nothing has any weight has no mean.
        np.testing.assert_allclose(np.nan_to_num(history.history["loss"]), losses, **close)

    if draw.stop and not draw.change and (draw.float16 or draw.noise or has_averaged_statistics):
        options = options_of(draw) | {"run_dir": "unbroken", "checkpoint_every": None}
        fit(unbroken := Drawn(draw, seed), callbacks=callbacks_of(draw._replace(final=None), {}), **options)
        np.testing.assert_array_equal(weights(module), weights(unbroken))
    if draw.final == "restore":
        trainer(run_dir="run").restore(restored := Drawn(draw, seed))
        np.testing.assert_array_equal(weights(restored), weights(module))
    elif draw.final == "export":
        x = module.splits["train"]["x"]
        served = tf.saved_model.load("run/saved_model").serve(x)
        np.testing.assert_allclose(served, module.model(x, training=False), **close)
