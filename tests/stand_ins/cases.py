"""Short runs that must end alike on any devices. Each takes the Trainer's options for those, and gives its outcome.

One case has many features, as tracing for replicas takes seconds. No batch of 19 or 11 rows divides evenly.
"""

import functools
import importlib

import keras
import numpy as np
import tensorflow as tf
from helpers import Mean, Net, Rate, crash, regression, sgd, trainer, weights

from callbacks import Lambda, LayerStats
from trainer import Scheduled, Weighted, schedules


def outcome(module, history, **more):
    found = {"weights": weights(module), "steps": history.steps, **history.history, **more}
    return {name: np.asarray(values, float).tolist() for name, values in found.items()}


class Measured(Net):
    """Has Keras metrics, and integer variables that a step changes: of 32 bits, and far past them."""

    def build(self):
        self.rmse, self.iou = keras.metrics.RootMeanSquaredError(), keras.metrics.MeanIoU(2)
        self.ticks = tf.Variable(2**40, dtype=tf.int64, trainable=False)
        normalization = keras.layers.Normalization()
        self.middle = lambda: [normalization]
        model = super().build()
        normalization.adapt(np.linspace(-1, 2, 10).reshape(2, 5))
        return model

    def loss(self, batch, training):
        x, y = batch
        prediction = self.model(x, training=training)
        self.rmse.update_state(y, prediction)
        self.iou.update_state(y > 0, tf.cast(prediction > 0, tf.int32))
        if training:
            self.ticks.assign_sub(2**33 + 1)
        return {"loss": tf.reduce_mean((prediction - y) ** 2), "error": Weighted(tf.abs(prediction - y), y**2)}


def arrays(target):
    """Short last batches, clipping, metrics, validation and `predict`."""
    module = Measured(regression(19), regression(11, seed=1))
    ours = trainer(batch_size=8, max_epochs=2, optimizer=sgd(0.1, momentum=0.9), clip_norm=0.5, **target)
    history = ours.fit(module)
    assert module.ticks.numpy() == 2**40 - 6 * (2**33 + 1)
    return outcome(module, history, predicted=ours.predict(module, regression(11)[0]))


def datasets(target):
    """The end of a finite dataset, accumulation, synchronized statistics, and a stop in mid-epoch with a resume."""

    def train():
        return tf.data.Dataset.from_tensor_slices(regression(22)).shuffle(22).batch(8)

    def make():
        val = tf.data.Dataset.from_tensor_slices(regression(8, seed=1)).batch(4)
        return Net(train, val, lambda: [keras.layers.BatchNormalization(synchronized=True)])

    options = {"max_epochs": 2, "accumulate": 2, "checkpoint_every": 1, "optimizer": "sgd", "schedule": 0.05, **target}
    crash(make(), 2, **options)
    module = make()
    return outcome(module, trainer(callbacks=[Lambda(every=2, on_step=lambda run: None)], **options).fit(module))


def bfloat16(target):
    module = Net(regression(16))
    options = {"batch_size": 8, "max_epochs": 2, "optimizer": sgd(0.1), "precision": "mixed_bfloat16"}
    return outcome(module, trainer(**options, **target).fit(module))


def rates(target):
    """The weight ends as the sum of the rates that were applied."""
    module = Rate(8)
    history = trainer(batch_size=8, max_steps=5, optimizer="sgd", schedule=lambda step: 2.0**-step, **target).fit(
        module
    )
    assert module.w == 1 + 1 / 2 + 1 / 4 + 1 / 8 + 1 / 16
    return outcome(module, history)


class TwoTerms(Net):
    def build(self):
        self.beta = Scheduled(lambda step: 0.1 * step)
        return super().build()

    def loss(self, batch, training):
        x, y = batch
        errors = self.model(x, training=training) - y
        return Weighted(errors**2, x[:, :1] > 0) + self.beta * Weighted(tf.abs(errors), x[:, 1:2] ** 2)


def look_ahead(step):
    """Applies the gradients from a little further on."""
    shifts = [0.05 * gradient for gradient in step.gradients()]
    for variable, shift in zip(step.variables(), shifts, strict=True):
        variable.assign_add(shift)
    further = step.gradients()
    for variable, shift in zip(step.variables(), shifts, strict=True):
        variable.assign_sub(shift)
    step.apply(further)


def recipes(target):
    """`Scheduled`, a sum of `Weighted`, updates that take turns, and a hook that freezes a layer."""
    module = TwoTerms(regression(16))

    def freeze(run):
        module.model.layers[0].trainable = False

    update = [look_ahead, lambda step: step.apply(step.gradients())]
    options = {"batch_size": 8, "max_epochs": 3, "optimizer": sgd(0.1, momentum=0.5), "update": update}
    return outcome(module, trainer(callbacks=[Lambda(on_step=freeze, every=3)], **options, **target).fit(module))


class Contrastive(Net):
    """Each row's negatives are all the others of the batch."""

    def loss(self, batch, training):
        own = self.model(batch[0], training=training)
        everyone = tf.distribute.get_replica_context().all_gather(own, axis=0)
        return tf.reduce_logsumexp(own * tf.transpose(everyone), axis=1) - own[:, 0] * batch[1][:, 0]


def gathering(target):
    """`all_gather` on a batch that divides, on one that does not, and on one with a single row."""
    rows = tf.data.Dataset.from_tensor_slices(regression(16))
    module = Contrastive(rows.take(8).batch(8).concatenate(rows.skip(8).batch(7)))
    return outcome(module, trainer(optimizer=sgd(0.3), validate_every=1, **target).fit(module))


class Taught(Mean):
    def build(self):
        self.teacher = tf.Variable(0.0, trainable=False)
        return super().build()


def teach(step):
    step.apply(step.gradients())
    step.module.teacher.assign_add(step.variables()[0])


def bad_steps(target):
    """One replica alone sees the NaN, and all must skip the step. At rate 0.25 a step goes half way to the mean."""
    module = Taught(tf.data.Dataset.from_tensor_slices([[8.0] * 4, [1, 1, 1, np.nan], [16] * 4]))
    options = {"optimizer": sgd(0.25), "max_bad_steps": 1, "update": teach}
    history = trainer(**options, **target).fit(module)
    assert (module.w, module.teacher.numpy()) == (10, 4 + 10)
    return outcome(module, history)


def sharded(target):
    """`shard_optimizer` with averages and a resume, two terms under accumulation, and layer statistics."""
    optimizer = keras.optimizers.AdamW(0.05, use_ema=True, ema_momentum=0.5)
    options = {"optimizer": optimizer, "shard_optimizer": True, "batch_size": 4, "accumulate": 2, **target}
    trainer(max_epochs=1, **options).fit(TwoTerms(regression(16)))
    module, seen = TwoTerms(regression(16)), []
    note = Lambda(on_log=lambda run, step, values: seen.extend(values[tag] for tag in values if "/dense" in tag))
    history = trainer(max_epochs=2, callbacks=[LayerStats(every=4), note], **options).fit(module)
    assert len(seen) == 4
    return outcome(module, history, layer_stats=seen)


def _example(name, kind, options, target, change=None):
    """An example's module on its first rows. `change` takes out its random draws, which differ by replica."""
    module = getattr(importlib.import_module(f"examples.{name}"), kind)()
    data = module.data
    module.data = lambda split: tf.nest.map_structure(lambda a: None if a is None else a[:16], data(split))
    if change:
        change(module)
    return outcome(module, trainer(batch_size=8, max_epochs=2, **options, **target).fit(module))


def _never_training(module):
    loss = module.loss
    module.loss = lambda batch, training: loss(batch, False)


def quickstart(target):
    return _example("quickstart", "Digits", {"schedule": schedules.Cosine(1e-3, warmup=2)}, target, _never_training)


def step_decay(target):
    schedule = schedules.PerEpoch(lambda epoch: 0.0001 + 0.02 * 0.5 ** (1 + epoch))
    return _example("step_decay", "Line", {"schedule": schedule}, target)


def history(target):
    return _example("history", "Classifier", {"validate_every": "2 epochs"}, target)


def transformer(target):
    options = {"optimizer": "sgd", "schedule": schedules.Noam(128, warmup=20), "validate_on": ()}
    return _example("transformer", "FillIn", options, target, _never_training)


FEATURES = [arrays, datasets, bfloat16, rates, recipes, gathering, bad_steps, sharded]
EXAMPLES = [quickstart, step_decay, history, transformer]
FOR_WORKERS = [arrays, recipes, gathering, bad_steps, sharded]


@functools.cache
def on_one_cpu(case):
    return case({"run_dir": f"one-cpu-{case.__name__}"})


def assert_as_on_one_cpu(case, found, tolerance=2e-5):
    expected = on_one_cpu(case)
    if case is bfloat16:
        tolerance = max(tolerance, 1e-2)
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
