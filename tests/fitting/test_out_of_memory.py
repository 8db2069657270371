import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, fit, regression, sgd

from callbacks import Lambda
from trainer import Module, TrainerWarning


def test_slots_that_do_not_fit_get_advice():
    class Greedy(keras.optimizers.SGD):
        def build(self, variables):
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    with pytest.raises(MemoryError, match=r"slots for 26 trained parameters.*shard_optimizer=True"):
        fit(Net(), optimizer=Greedy())


def run_out(run):
    raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


@pytest.mark.parametrize(
    ("limit", "told"), [("validation_steps", "covers was 12 and is now 6"), ("overfit_batches", "was 4 and is now 2")]
)
def test_a_count_of_batches_grows_as_they_shrink_and_a_resume_that_forgets_it_is_told(limit, told):
    options = {limit: 3, "run_dir": "run", "max_steps": 2, "checkpoint_every": 1}
    with pytest.raises(MemoryError, match=f"batch_size=2 and accumulate=2, and {limit}=6"):
        fit(Mean(np.ones(16), np.ones(16)), batch_size=4, callbacks=[Lambda(on_step=run_out)], **options)
    with pytest.warns(TrainerWarning, match=told):
        fit(Mean(np.ones(16), np.ones(16)), batch_size=2, accumulate=2, **options)


def test_twice_the_validation_steps_of_half_the_size_are_the_same_run():
    val, options = np.arange(16.0), {"run_dir": "run", "optimizer": sgd(0.0), "compile": "eager"}
    fit(Mean(np.ones(4), val), batch_size=4, validation_steps=1, max_epochs=1, **options)
    history = fit(Mean(np.ones(4), val), batch_size=2, accumulate=2, validation_steps=2, max_epochs=2, **options)
    assert history.history["val_loss"] == [(0 + 1 + 4 + 9) / 4] * 2


def test_a_model_with_its_own_step_is_not_sent_to_settings_that_it_refuses():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Own([keras.Input((3,)), keras.layers.Dense(100), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    with pytest.raises(MemoryError, match="Try batch_size=1") as caught:
        fit(Module.from_keras(model, regression()), batch_size=2, callbacks=[Lambda(on_step=run_out)])
    assert "accumulate=" not in str(caught.value)
    assert "shard_optimizer" not in str(caught.value)


def test_validation_that_runs_out_is_not_blamed_on_the_training_step():
    class Greedy(Mean):
        def loss(self, batch, training):
            return super().loss(batch, training) if training or self.w == 0 else run_out(None)

    with pytest.raises(MemoryError, match=r"while validating.*batch_size=2") as caught:
        fit(Greedy(np.ones(4), np.ones(4)), batch_size=4, compile="eager")
    assert "training step" not in str(caught.value)


def test_memory_that_runs_out_before_the_first_step_gets_the_same_advice():
    with pytest.raises(MemoryError, match=r"No step was taken.*batch_size=2 and accumulate=2"):
        fit(Mean(np.ones(4)), batch_size=4, schedule=run_out)
