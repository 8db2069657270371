"""Scheduled values, sums of means, updates of the user's own and changes of `trainable`, against arithmetic."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, OneWeight, Rate, crash, curves, fit, sgd, trainer, weights
from pytest import approx

from callbacks import Lambda
from trainer import Scheduled, TrainerWarning, Weighted, schedules

WHOLE = [{"compile": "eager"}, {"compile": "graph"}, {"compile": "xla"}]
REPLICAS = [{"devices": 2}, {"devices": 2, "compile": "xla"}]
ACCUMULATED = [{"accumulate": 2, "batch_size": 2}, {"accumulate": 2, "batch_size": 2, "devices": 2}]
Y = np.float32([1, 2, 3, 10])  # Its mean is 4.


class Annealed(Rate):
    """w ends as the sum of beta's values."""

    def __init__(self, schedule, rows=4):
        super().__init__(rows, [0.0])
        self.beta = Scheduled(schedule)

    def loss(self, batch, training):
        return {"loss": self.beta * super().loss(batch, training), "twice": tf.ones_like(batch) * 2 * self.beta}


@pytest.mark.parametrize("options", [*WHOLE, REPLICAS[0], ACCUMULATED[0]], ids=str)
def test_a_scheduled_value_is_set_and_reported_at_each_step(options):
    history = fit(module := Annealed(lambda step: step - 1), optimizer=sgd(), max_steps=5, log_every=2, **options)
    assert module.w == 5
    assert history.history["beta"] == [-1, 0, 1, 2, 3]
    assert history.history["twice"] == history.history["val_twice"] == [-2, 0, 2, 4, 6]
    assert curves(f"{history.run_dir}/train")["beta"] == [(2, 0), (4, 2), (5, 3)]


def test_a_scheduled_value_resumes_and_is_restored():
    options = {"run_dir": "run", "optimizer": sgd(), "max_steps": 4, "checkpoint_every": 2}
    crash(Annealed(schedules.Linear(4.0)), 3, **options)
    fit(module := Annealed(schedules.Linear(4.0)), **options)
    assert module.w == 4 + 3 + 2 + 1
    assert trainer(run_dir="run").evaluate(Annealed(0))["twice"] == 2
    with pytest.warns(TrainerWarning, match="schedule of beta has changed"):
        fit(Annealed(7), **options | {"max_steps": 5})


def test_a_scheduled_constant_may_be_negative():
    module = Rate()
    module.slope = Scheduled(-0.5)
    module.loss = lambda batch, training: module.slope * module.model(batch)
    fit(module, optimizer=sgd(), max_steps=3, compile="eager")
    assert module.w == 1.5


def test_a_scheduled_value_works_as_a_tensor():
    value = Scheduled(0)
    value.variable.assign(3)
    half = tf.constant(2, tf.float16)
    results = [value * 2, 1 - value, half**value, value / half, np.float32(2) * value, keras.ops.minimum(value, 9)]
    assert [float(result) for result in results] == [6, -2, 8, 1.5, 6, 3]
    assert (float(tf.exp(value - 3)), bool(value > 2), bool(value == 3), float(value)) == (1, True, True, 3)


def test_a_scheduled_value_that_nothing_would_set_is_refused():
    stray, module = Scheduled(1), Rate()
    module.loss = lambda batch, training: stray * module.model(batch)
    with pytest.raises(ValueError, match="no attribute of the module"):
        fit(module)


class TwoTasks(Mean):
    def __init__(self):
        super().__init__((Y, np.float32([1, 0, 0, 3]), np.float32([0, 1, 1, 0])))

    def loss(self, batch, training):
        y, first, second = batch
        errors = (self.model(y) - y) ** 2
        return Weighted(errors, first) + tf.constant(0.5) * Weighted(errors, second) - errors / 4 + 7


@pytest.mark.parametrize("options", [*WHOLE, *REPLICAS, *ACCUMULATED], ids=str)
def test_each_term_of_a_sum_keeps_its_own_weights(options):
    history = fit(module := TwoTasks(), optimizer=sgd(0.5), shuffle=False, **options)
    assert module.w == approx(31 / 4 + 0.5 * 2.5 - 4 / 4)
    assert history.history["loss"] == approx([301 / 4 + 0.5 * 6.5 - 28.5 / 4 + 7])


def test_weights_are_constants_to_the_gradient():
    class SelfWeighing(Mean):
        def loss(self, batch, training):
            return Weighted(self.model(batch) * batch, self.model(batch) + batch)

    fit(module := SelfWeighing([1.0, 3.0], start=1.0), optimizer=sgd())
    assert module.w == approx(1 - (2 * 1 + 4 * 3) / (2 + 4))


def test_the_arithmetic_of_means():
    class Sums(Rate):
        def loss(self, batch, training):
            one, none = Weighted([1.0, 9.0], [1, 0]), Weighted([5.0, 5.0], [0, 0])
            values = {"sum": sum([one, one]), "mixed": np.float32(3) * (2 - one / 2), "empty": one + none}
            return {"loss": super().loss(batch, training), **values}

    history = fit(Sums(2)).history
    assert [history[name] for name in ("sum", "mixed", "empty")] == [[2], [4.5], [1]]


class Line(Mean):
    """y = w x with w = 1, and an L1 penalty on the output."""

    def build(self):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        return keras.Sequential([keras.Input((1,)), dense, keras.layers.ActivityRegularization(l1=1)])

    def loss(self, batch, training):
        x, weight = batch
        return Weighted((self.model(x) - x) ** 2, weight)


@pytest.mark.parametrize("options", [{}, {"devices": 2}, {"accumulate": 2, "batch_size": 1}], ids=str)
def test_what_layers_add_to_a_weighted_loss_is_a_mean_over_the_rows(options):
    history = fit(module := Line(([[1.0], [5.0]], [9, 1])), optimizer=sgd(0.1), **options)
    assert (weights(module), history.history["loss"]) == (approx([0.7]), approx([3]))


@pytest.mark.parametrize("options", [{}, {"devices": 2}, {"accumulate": 2, "batch_size": 1}], ids=str)
def test_a_step_in_which_all_is_masked_still_has_its_regularizer(options):
    class Masked(Mean):
        def loss(self, batch, training):
            return Weighted(self.model(batch), batch)

    module = Masked([0.0, 0.0], start=2.0, regularizer=keras.regularizers.L2(0.5))
    history = fit(module, optimizer=sgd(0.25), **options)
    assert (module.w, history.history["loss"]) == (approx(1.5), approx([2]))


def test_a_mask_that_keras_applies_counts_as_weights():
    class Ignoring(Mean):
        def loss(self, batch, training):
            logits = self.model(tf.zeros((4, 2)))
            return keras.losses.sparse_categorical_crossentropy(batch, logits, from_logits=True, ignore_class=255)

    assert fit(Ignoring([0, 255, 255, 255])).history["loss"] == approx([np.log(2)])


@pytest.mark.parametrize("options", [{"clip_norm": 0.1}, {"accumulate": 2, "batch_size": 1}, {"devices": 2}], ids=str)
def test_the_statistics_of_a_float8_layer_are_the_largest_inputs(options):
    class Small(Mean):
        def build(self):
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.quantize("float8")
            return model

        def loss(self, batch, training):
            return self.model(batch, training=training) ** 2

    fit(module := Small([[4.0], [2.0]]), **options)
    assert module.model.layers[0].inputs_amax_history.numpy().max() == 4


def sam(step):
    gradients = step.gradients()
    shift = [0.5 * gradient / tf.linalg.global_norm(gradients) for gradient in gradients]
    for variable, by in zip(step.variables(), shift, strict=True):
        variable.assign_add(by)
    sharp = step.gradients()
    for variable, by in zip(step.variables(), shift, strict=True):
        variable.assign_sub(by)
    step.apply(sharp)


@pytest.mark.parametrize("options", [*WHOLE, *REPLICAS], ids=str)
def test_two_gradients_a_step(options):
    history = fit(module := Mean(Y), update=sam, optimizer=sgd(0.25), max_steps=2, clip_norm=8.5, **options)
    w = 0.25 * 8.5  # The gradient at -0.5 is -9, and is clipped.
    assert module.w == approx(w + 0.25 * 2 * (4 - w + 0.5))
    assert history.history["loss"] == approx([np.mean(Y**2), np.mean((Y - w) ** 2)])


class Taught(Mean):
    def build(self):
        self.teacher = tf.Variable(0.0, trainable=False)
        return super().build()


def mean_teacher(step):
    step.apply(step.gradients())
    step.module.teacher.assign(0.5 * step.module.teacher + 0.5 * step.variables()[0])


@pytest.mark.parametrize("options", [*WHOLE, REPLICAS[0], *ACCUMULATED], ids=str)
def test_an_update_runs_once_a_step_also_across_a_resume(options):
    options = {"run_dir": "run", "update": mean_teacher, "optimizer": sgd(0.25), **options}
    fit(Taught(Y), max_steps=1, **options)
    fit(module := Taught(Y), max_steps=2, **options)
    assert (module.w, module.teacher.numpy()) == (approx(3), approx(0.5 * 1 + 0.5 * 3))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_under_accumulation_a_metric_sees_every_batch_and_the_update_one(mode):
    class Counted(Taught):
        def build(self):
            self.total = keras.metrics.Sum()
            return super().build()

        def loss(self, batch, training):
            self.total.update_state(batch)
            return super().loss(batch, training)

    options = {"update": mean_teacher, "optimizer": sgd(0.25), "accumulate": 4, "batch_size": 1, "compile": mode}
    assert fit(module := Counted(Y, start=2.0), **options).history["total"] == [16]
    assert module.teacher.numpy() == approx(0.5 * 3)


@pytest.mark.parametrize("options", [{}, {"compile": "xla"}, {"devices": 2}], ids=str)
@pytest.mark.parametrize(("update", "w", "teacher"), [(sam, 0.5 * (4 + 0.5), 0), (mean_teacher, 2, 1)])
def test_a_skipped_step_takes_back_what_the_update_did(update, w, teacher, options):
    options = {"batch_size": 4, "shuffle": False, "optimizer": sgd(0.25), "max_bad_steps": 1, **options}
    fit(module := Taught(np.float32([*Y, np.inf, 1, 1, 1])), update=update, **options)
    assert (module.w, module.teacher.numpy()) == (approx(w), teacher)


def test_an_overflow_takes_back_what_the_update_did():
    optimizer = keras.optimizers.LossScaleOptimizer(sgd(0.25), initial_scale=2.0**125)  # 8 times that is inf.
    fit(module := Taught(Y, start=-1.0), update=mean_teacher, optimizer=optimizer, max_steps=1)
    assert (module.w, module.teacher.numpy()) == (1.5, 0.75)


class Rivals(Mean):
    def build(self):
        return {"critic": OneWeight(), "maker": OneWeight()}

    def loss(self, batch, training):
        return {key: -model(batch) for key, model in self.model.items()}


@pytest.mark.parametrize("options", [*WHOLE, REPLICAS[0], ACCUMULATED[0]], ids=str)
def test_optimizers_take_turns_and_the_idle_one_is_untouched(options):
    counts = []
    note = Lambda(on_end=lambda run: counts.append([each.iterations.numpy() for each in run.optimizer.values()]))
    optimizers = {"critic": sgd(), "maker": sgd(1.0, momentum=0.5, weight_decay=0.25)}
    options = {"run_dir": "run", "optimizer": optimizers, "update": ["critic"] * 2 + ["maker"], **options}
    fit(Rivals(Y), max_steps=4, **options)
    fit(module := Rivals(Y), max_steps=7, callbacks=[note], **options)
    assert (weights(module).tolist(), counts) == ([5, 0.75 + 1.5], [[5, 2]])


def test_a_bad_second_half_takes_back_the_first():
    def both(step):
        step.apply(step.gradients("critic"), "critic")
        step.apply([np.nan * gradient for gradient in step.gradients("maker")], "maker")

    with pytest.raises(FloatingPointError, match="at step 1"):
        fit(module := Rivals(Y), optimizer={"critic": sgd(), "maker": sgd()}, update=both)
    assert weights(module).tolist() == [0, 0]


def test_an_update_may_branch_on_a_scheduled_value():
    def update(step):
        gradients = step.gradients()
        if step.module.beta > 1:
            gradients = [10 * gradient for gradient in gradients]
        step.apply(gradients)

    fit(module := Annealed(lambda step: step), update=update, optimizer=sgd(), max_steps=3)
    assert module.w == 0 + 1 + 20


def raw_noise():
    return tf.raw_ops.RandomUniform(shape=tf.zeros([0], tf.int32), dtype=tf.float32)


def in_a_branch(step):
    tf.cond(step.variables()[0] == 0, lambda: step.apply(step.gradients()), lambda: None)


@pytest.mark.parametrize(
    ("update", "options", "message"),
    [
        (lambda step: step.gradients(), {}, "never calls step.apply"),
        (lambda step: step.apply([tf.ones([])]), {}, "never calls step.gradients"),
        (lambda step: step.apply(step.gradients("critic")), {}, "leave the key out"),
        (lambda step: step.apply(step.gradients() * 2), {}, "each of the 1 variables"),
        (lambda step: step.apply(list(zip(step.gradients(), step.variables(), strict=True))), {}, "gradients alone"),
        (in_a_branch, {}, "inside a branch"),
        (sam, {"accumulate": 2}, "twice, but under accumulate"),
        (lambda step: step.apply([step.gradients()[0] + raw_noise()]), {"devices": 2}, "each replica"),
        ("critic", {}, "names no optimizer"),
        (3, {}, "a function of the step"),
    ],
)
def test_misuse_is_refused_before_the_first_step(update, options, message):
    started = []
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Mean(Y), update=update, callbacks=[Lambda(on_start=started.append)], **options)
    assert not started


class Thawing(Rivals):
    def build(self):
        models = super().build()
        models["maker"].trainable = False
        return models

    def loss(self, batch, training):
        return sum(super().loss(batch, training).values())


@pytest.mark.parametrize("options", [{}, {"compile": "xla"}, {"devices": 2}], ids=str)
def test_a_hook_may_change_trainable_and_a_resumed_run_has_its_flags(options):
    def thaw(run):
        if run.step == 1:
            run.module.model["maker"].trainable = True

    freeze = Lambda(on_start=lambda run: setattr(run.module.model["maker"], "trainable", False))
    options = {"run_dir": "run", "optimizer": sgd(1.0, momentum=0.5), **options}
    fit(Thawing(Y), max_steps=2, callbacks=[freeze, Lambda(on_epoch_end=thaw)], **options)
    fit(module := Thawing(Y), max_steps=3, callbacks=[freeze], **options)
    assert weights(module).tolist() == [1 + 1.5 + 1.75, 1 + 1.5]


def test_a_change_of_trainable_after_the_last_step_holds_when_the_run_is_extended():
    thaw = Lambda(on_epoch_end=lambda run: setattr(run.module.model["maker"], "trainable", True))
    fit(Thawing(Y), max_epochs=1, callbacks=[thaw], run_dir="run", optimizer=sgd())
    fit(module := Thawing(Y), max_epochs=3, run_dir="run", optimizer=sgd())
    assert weights(module).tolist() == [3, 2]


def test_the_average_of_a_thawed_weight_starts_from_that_weight():
    def thaw(run):
        run.module.model["maker"].trainable = True
        if run.step == 1:
            run.module.model["maker"].w.assign(8.0)

    fit(
        module := Thawing(Y),
        optimizer=sgd(use_ema=True, ema_momentum=0.5),
        max_steps=2,
        callbacks=[Lambda(on_step=thaw)],
    )
    assert weights(module).tolist() == [1.5, 8.5]


def test_accumulated_batches_get_new_random_numbers_where_the_update_draws_too():
    class Noisy(Rate):
        def loss(self, batch, training):
            noise = keras.random.normal([]) + 0 * batch
            return {"loss": super().loss(batch, training), "noise": noise, "square": noise**2}

    def update(step):
        step.apply([gradient + keras.random.normal([]) for gradient in step.gradients()])

    history = fit(Noisy(4), update=update, batch_size=1, accumulate=4).history
    assert history["square"][0] - history["noise"][0] ** 2 > 0.01
