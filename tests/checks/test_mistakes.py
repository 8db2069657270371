"""Each mistake gets a message with its cause and its fix, before training where it can be known."""

import os
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, Rate, fit, regression, sgd, trainer, weights

from callbacks import Lambda
from trainer import Callback, Module, Trainer, TrainerWarning, Weighted


def with_loss(loss, **options):
    module = Net(**options)
    module.loss = lambda batch, training: loss(module, *batch, training)
    return module


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 3}, "Here that is max_epochs"),
        ({"accumulate_grad_batches": 2}, "Here that is accumulate"),
        ({"validation_data": ()}, r'Module.data\("val"\)'),
        ({"class_weight": {}}, "Weighted"),
        ({"max_epoch": 3}, "Did you mean 'max_epochs'"),
        ({"accelerator": "tup"}, "Did you mean 'tpu'"),
        ({"precision": "bfloat16"}, "Did you mean 'mixed_bfloat16'"),
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"max_epochs": 0}, "max_epochs must be a whole number of at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"accumulate": True}, "accumulate must be a whole number"),
        ({"clip_norm": -1}, "clip_norm must be a number above 0"),
        ({"shuffle": "no"}, "True or False"),
        ({"devices": [0, 0]}, "different indices"),
        ({"max_time": 60}, 'max_time must be an interval above zero, such as "10 min"'),
        ({"validate_every": "5 min"}, "validate_every must be an interval"),
        ({"validate_every": None}, "validate_every must be an interval"),
        ({"checkpoint_every": "5 epocs"}, "Did you mean 'epochs'"),
        ({"schedule": "cosine"}, "schedules.Cosine"),
        ({"schedule": lambda step, rate: rate}, "one argument"),
        ({"schedule": {"a": 1}}, "dict of optimizers"),
        ({"callbacks": [print]}, "callbacks.Lambda"),
    ],
)
def test_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(**options)


def test_arguments_as_people_type_them(tmp_path):
    options = {"accelerator": "CPU", "compile": "Graph", "optimizer": "SGD", "checkpoint_every": "1.5MIN"}
    history = fit(Rate(), max_steps=np.int64(2), max_epochs=1e3, run_dir=tmp_path / "a b", **options)
    assert (history.steps, history.run_dir) == ([1, 2], str(tmp_path / "a b"))


stray = keras.layers.Dense(1, name="stray")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda self, x, y, training: {"Loss": self.model(x)}, "no \"loss\".*Is it 'Loss'"),
        (lambda self, x, y, training: None, "returned None"),
        (lambda self, x, y, training: (self.model(x), y), "returned a tuple"),
        (lambda self, x, y, training: {"loss": self.model(x), "val_x": y}, "'val_x' is taken"),
        (lambda self, x, y, training: tf.argmax(self.model(x), 1), "reaches no trainable weight"),
        (lambda self, x, y, training: stray(self.model(x)), r"not in what build\(\) returned.*kernel"),
        (lambda self, x, y, training: Weighted(tf.reduce_mean(self.model(x)), y), "not yet reduced"),
        (lambda self, x, y, training: self.model(x).numpy(), 'compile="eager"'),
        (lambda self, x, y, training: np.abs(self.model(x)), 'compile="eager"'),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "graph"])
def test_faults_in_loss(loss, message, mode):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(with_loss(loss), compile=mode)
    assert os.listdir("runs") == []


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("fault", [lambda x: x.numpy(), lambda x: x @ x], ids=["numpy", "shapes"])
def test_the_users_line_stays_in_the_traceback(fault, devices):
    with pytest.raises((TypeError, ValueError)) as caught:
        fit(with_loss(lambda self, x, y, training: fault(x)), devices=devices)
    assert any("lambda x: x" in frame.line for frame in traceback.extract_tb(caught.tb))


def test_broken_validation_shows_before_training():
    with pytest.raises(ValueError, match=r"incompatible|Invalid input shape"):
        fit(module := Net(val=(np.zeros((4, 2)), np.zeros((4, 1)))))
    assert not module._trainer_built.past.trained


def test_missing_methods_and_wrong_objects():
    class Empty(Module):
        pass

    class NoReturn(Mean):
        def build(self):
            pass

    with pytest.raises(NotImplementedError, match=r"Empty has no build\(self\)"):
        fit(Empty())
    with pytest.raises(TypeError, match=r"must return a keras.Model"):
        fit(NoReturn())
    with pytest.raises(TypeError, match=r"Make one: Net\(\)"):
        fit(Net)


class Masked(Mean):
    def build(self):
        return keras.Sequential([keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.Dense(1)])

    def loss(self, batch, training):
        return self.model(batch) ** 2


class Tagger(Masked):
    sequences = True

    def build(self):
        recurrent = keras.layers.GRU(2, return_sequences=self.sequences)
        return keras.Sequential([keras.layers.Embedding(3, 2, mask_zero=True), recurrent, keras.layers.Dense(2)])


class Misnamed(Callback):
    def on_train_end(self, run):
        pass


class NoPeriod(Callback):
    def on_step(self, run):
        pass


def dropout():
    return [keras.layers.Dropout(0.5, name="thin")]


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (
            with_loss(lambda self, x, y, training: (self.model(x) - y[:, 0]) ** 2),
            {},
            r"test_mistakes.*\[batch, batch\]",
        ),
        (with_loss(lambda self, x, y, training: tf.reduce_mean(self.model(x) - y[:, 0])), {"devices": 2}, "broadcasts"),
        (Masked([[1, 0]]), {}, "Keras mask.*Weighted"),
        (Tagger([[1, 0]]), {}, "Keras mask.*Weighted"),
        (with_loss(lambda self, x, y, training: self.model(x), middle=dropout), {}, "thin never got training=True"),
        (Net(tf.data.Dataset.from_tensors(regression())), {"batch_size": 8}, "batch_size has no effect"),
        (Net(), {"callbacks": [Misnamed()]}, "on_train_end is not a hook"),
        (Net(), {"callbacks": [NoPeriod()]}, "Set every = 1"),
        (Mean([1.0], [np.inf]), {}, "validation loss is not finite at step 1"),
    ],
)
def test_doubts_are_warnings(module, options, message):
    with pytest.warns(TrainerWarning, match=message):
        assert fit(module, **options).steps == [1]


def test_an_explicit_training_false_is_no_mistake():
    assert fit(with_loss(lambda self, x, y, training: self.model(x, training=False), middle=dropout)).steps == [1]


@pytest.mark.parametrize("options", [{}, {"compile": "xla"}, {"devices": 2}], ids=str)
def test_a_loss_that_is_not_finite_names_its_step_and_saves_the_one_before(options):
    module = Mean(np.float32([1] * 6 + [np.inf] + [1] * 20))
    expected = r"(?s)loss is inf at step 7 \(learning rate 0.25\).*in row 6 of data.*good checkpoint is .*000000006"
    with pytest.raises(FloatingPointError, match=expected):
        fit(module, run_dir="run", optimizer=sgd(0.25), batch_size=1, shuffle=False, checkpoint_every=4, **options)
    trainer(run_dir="run").restore(restored := Mean())
    assert restored.w == 1 - 0.5**6


def test_a_gradient_or_a_weight_that_is_not_finite():
    with pytest.raises(FloatingPointError, match="gradient is not finite at step 1"):
        fit(with_loss(lambda self, x, y, training: tf.sqrt(0 * self.model(x))))
    with pytest.raises(FloatingPointError, match="weight is not finite at step 1"):
        fit(module := Mean([10.0]), optimizer=sgd(3e38), run_dir="run")
    assert np.isinf(weights(module)).all() and os.listdir("run/checkpoints") == []


@pytest.mark.parametrize("mode", ["auto", "xla"])
def test_an_embedding_id_out_of_range_is_not_clamped_by_xla(mode):
    class Lookup(Mean):
        def build(self):
            return keras.Sequential([keras.layers.Embedding(3, 1)])

        def loss(self, batch, training):
            return self.model(batch) ** 2

    with pytest.raises(FloatingPointError, match=r"at step 4 .*out of range .* = 3 is not in"):
        fit(Lookup(np.arange(4)), compile=mode, batch_size=1, shuffle=False)


@pytest.mark.parametrize("where", ["attribute", "closure"])
def test_a_frozen_teacher_is_no_stray(where):
    teacher = keras.layers.Dense(1, kernel_initializer="ones", trainable=False)

    class Student(Mean):
        def loss(self, batch, training):
            return super().loss(teacher(batch)[:, 0], training)

    module = Student(np.float32([[1, 2], [3, 4]]))
    module.teacher = teacher if where == "attribute" else None
    fit(module, optimizer=sgd(0.5))
    assert module.w == 5


def regularized():
    return [keras.layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l2", name="tidy")]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda self, x, y, training: self.model(x) + self.model.losses[0], "that part counts twice"),
        (lambda self, x, y, training: self.model(x) - self.model(-x), "tidy has an add_loss.*only the last call"),
        (lambda self, x, y, training: self.model(x + np.random.normal()), "every step gets the same numbers"),
    ],
)
def test_what_a_trace_would_get_wrong_is_a_warning(loss, message, devices):
    with pytest.raises(TrainerWarning, match=message):
        fit(with_loss(loss, middle=regularized), devices=devices)


def test_penalties_may_be_reported_and_an_unbuilt_model_may_have_them():
    class Unbuilt(Net):
        def build(self):
            return keras.Sequential(regularized())

        def loss(self, batch, training):
            return {"loss": self.model(batch[0]) * 0, "penalty": tf.add_n(self.model.losses)}

    history = fit(Unbuilt()).history
    assert history["loss"] == pytest.approx(history["penalty"])


def test_a_precision_that_reaches_no_layer_is_a_warning():
    module, made_before = Net(), Net().build()
    module.build = lambda: made_before
    with pytest.raises(TrainerWarning, match="no layer computes in bfloat16"):
        fit(module, precision="mixed_bfloat16")


def test_fit_does_not_replace_a_model_that_was_put_on_the_module():
    module = Net()
    module.model = loaded = Net().build()
    with pytest.raises(ValueError, match=r"load it inside build\(\)"):
        fit(module)
    assert module.model is loaded


class Annealed(Net):
    beta = 1.0

    def build(self):
        self.gamma, self.notes = tf.Variable(1.0, trainable=False), 0
        return super().build()

    def loss(self, batch, training):
        return self.beta * self.gamma * super().loss(batch, training)


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (lambda run: run.module, "beta", 0.5, r"changed module.beta.*tf.Variable"),
        (lambda run: run.module, "gamma", 0.5, r"changed module.gamma.*\.assign"),
        (lambda run: run.module.model.layers[1], "rate", 0.1, "changed thin.rate"),
        (lambda run: run.optimizer, "beta_1", 0.5, "changed optimizer.beta_1, .* Change it between"),
    ],
)
def test_a_callback_cannot_change_what_was_traced(owner, name, value, message):
    change = Lambda(on_epoch_end=lambda run: setattr(owner(run), name, value))
    with pytest.raises(ValueError, match=message):
        fit(Annealed(middle=dropout), callbacks=[change])


def test_a_callback_may_assign_take_notes_and_use_keras():
    def act(run):
        run.module.gamma.assign(0.0)
        run.module.notes += 1
        run.module.model.compile(loss="mse")
        run.module.model.evaluate(*regression(), verbose=0)
        run.module.model.predict(regression()[0], verbose=0)

    assert fit(Annealed(), max_epochs=2, callbacks=[Lambda(on_epoch_end=act)]).history["loss"][1] == 0
    change = Lambda(on_epoch_end=lambda run: setattr(run.module, "beta", 0.0))
    assert fit(Annealed(), max_epochs=2, compile="eager", callbacks=[change]).history["loss"][1] == 0


def test_a_split_of_a_dataset_that_is_shuffled_anew_leaks():
    def data(**options):
        return lambda: tf.data.Dataset.range(4).shuffle(4, **options).skip(1).batch(1)

    with pytest.raises(TrainerWarning, match="take and skip leaks"):
        fit(Rate(data()))
    assert fit(Rate(data(reshuffle_each_iteration=False))).steps == [3]


def test_a_mask_that_a_layer_has_used_up_is_no_mistake():
    module = Tagger([[1, 0]])
    module.sequences = False
    assert fit(module).steps == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda verbs: verbs.fit(Net(), epochs=3), "max_epochs, an argument of Trainer"),
        (lambda verbs: verbs.fit(Net(), batch_size=3), "Give it to Trainer"),
        (lambda verbs: verbs.fit(Net(), *regression()), "Module.data"),
        (lambda verbs: verbs.evaluate(Net(), regression()), "name of a split"),
    ],
)
def test_calls_in_the_manner_of_keras(call, message):
    with pytest.raises(TypeError, match=message):
        call(trainer())


def test_keras_metrics_used_as_plain_values():
    def module(name, metric=None):
        made = with_loss(lambda self, x, y, training: {"loss": self.model(x), name: (metric or keras.metrics.Sum())(y)})
        made.total = metric
        return made

    with pytest.raises(TrainerWarning, match="running result as 'sum'"):
        fit(module("sum", keras.metrics.Sum()))
    with pytest.raises(ValueError, match="reported by itself"):
        fit(module("total", keras.metrics.Sum()))
    with pytest.raises(ValueError, match=r"metrics and variables in build\(\)"):
        fit(module("sum"))


def test_a_dataset_whose_examples_could_be_batches():
    x = regression()[0]
    with pytest.raises(ValueError, match=r"add \.batch\(n\)"):
        fit(Net(tf.data.Dataset.from_tensor_slices((x, x))))
