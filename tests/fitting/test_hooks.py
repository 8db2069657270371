"""What a hook draws, what it gets from the model, and what its changes mean after a resume."""

import keras
import numpy as np
import pytest
from helpers import Mean, Net, OneWeight, Rate, fit, sgd, trainer

from callbacks import EarlyStopping, Lambda
from trainer import TrainerWarning

EAGER = {"compile": "eager", "log_every": None}


def test_on_start_draws_the_same_at_each_start():
    drawn = []
    for epochs in (1, 2):
        hook = Lambda(on_start=lambda run: drawn.append((np.random.rand(), float(keras.random.normal([])))))
        fit(Rate(), run_dir="run", max_epochs=epochs, callbacks=[hook], **EAGER)
    assert drawn[0] == drawn[1]


def test_the_model_is_in_inference_in_a_hook_unless_it_is_told_otherwise():
    class Augmented(Rate):
        def build(self):
            shift = keras.layers.RandomBrightness([0.5, 0.5], value_range=(0, 1))
            return keras.Sequential([keras.Input((1, 1, 3)), shift, keras.layers.Dense(1)])

    class Wrapper(keras.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    def look(run):
        model = run.module.model
        calls = model(image), model(image, training=True), Wrapper(model)(image, training=True)
        kernel, bias = model.get_weights()
        seen.extend((call.numpy().item() - bias.item()) / kernel.sum() for call in calls)

    image, seen = np.zeros((1, 1, 1, 3), "float32"), []
    fit(Augmented(image), callbacks=[Lambda(on_end=look)], **EAGER)
    assert seen == pytest.approx([0, 0.5, 0.5], abs=1e-5)


class Two(Rate):
    def build(self):
        return keras.Sequential([keras.Input(()), OneWeight(), OneWeight()])

    def loss(self, batch, training):
        return -sum(layer(batch) for layer in self.model.layers)


def first_trains(trainable):
    return lambda run: setattr(run.module.model.layers[0], "trainable", trainable)


def first_weight_after(epochs, **hooks):
    fit(module := Two(), run_dir="run", max_epochs=epochs, optimizer=sgd(), callbacks=[Lambda(**hooks)], **EAGER)
    return float(module.model.layers[0].w.numpy())


def test_a_later_stage_may_thaw_in_on_start():
    assert first_weight_after(1, on_start=first_trains(False)) == 0
    assert first_weight_after(3, on_start=first_trains(True)) == 2


@pytest.mark.parametrize(("at_start", "expected"), [(False, 2), (True, 1)])
def test_an_on_start_that_later_hooks_have_overruled_stays_overruled(at_start, expected):
    hooks = {"on_start": first_trains(at_start), "on_epoch_end": first_trains(not at_start)}
    *_, last = (first_weight_after(epochs, **hooks) for epochs in (1, 2, 3))
    assert last == expected


def test_evaluate_leaves_out_the_penalty_of_a_weight_that_a_hook_froze():
    class Penalized(Two):
        def build(self):
            return keras.Sequential([keras.Input(()), OneWeight(3.0, keras.regularizers.L2(1.0)), OneWeight()])

    options = {"run_dir": "run", "optimizer": sgd(), **EAGER}
    history = fit(Penalized(val=[0.0]), callbacks=[Lambda(on_start=first_trains(False))], **options)
    module = Penalized(val=[0.0])
    assert trainer(**options).evaluate(module)["loss"] == history.history["val_loss"][-1] == -4
    assert module.model.layers[0].trainable


def test_best_weights_that_were_never_kept_are_told():
    options = {"run_dir": "run", **EAGER}
    fit(Net(), callbacks=[EarlyStopping("loss")], **options)
    with pytest.warns(TrainerWarning, match="those weights were not kept"):
        fit(Net(), max_epochs=2, callbacks=[EarlyStopping("loss", restore_best_weights=True)], **options)


def test_a_loss_that_is_named_for_a_score_is_still_minimised():
    class Dice(Mean):
        def loss(self, batch, training):
            return {"loss": -self.model(batch), "dice_loss": self.model(batch)}

    assert fit(Dice([0.0]), max_epochs=5, callbacks=[EarlyStopping("dice_loss", 1)], **EAGER).steps == [1, 2]


def test_every_may_be_a_whole_float():
    steps = []
    hook = Lambda(on_step=lambda run: steps.append(run.step))
    hook.every = 2e0
    fit(Rate(9), batch_size=1, max_steps=5, callbacks=[hook])
    assert steps == [2, 4]
