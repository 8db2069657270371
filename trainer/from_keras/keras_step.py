"""Where the Trainer's step would not do what `fit` does, `fit_keras` runs Keras's stock `train_step` in the loop."""

import keras

from trainer.backend.held_optimizers import parts_of
from trainer.backend.internals import all_layers
from trainer.from_keras.compiled_model import overrides


def is_needed(model: keras.Model) -> bool:
    if model.optimizer is None:
        return False
    return (
        bool(model.run_eagerly)  # A hook's change to any Python attribute then counts, the optimizer's too.
        or _has_own_results(model)
        or _is_frozen(model)
        or _has_special_optimizer(model)
    )


def _has_own_results(model: keras.Model) -> bool:
    methods = ("compute_loss", "compute_metrics", "get_metrics_result")
    return any(overrides(model, method) for method in methods) or type(model).metrics is not keras.Model.metrics


def _is_frozen(model: keras.Model) -> bool:
    stock_builds = (keras.Layer.build, keras.Model.build)
    will_add_weights = any(not each.built and type(each).build not in stock_builds for each in all_layers(model))
    return not model.trainable or not (model.trainable_weights or will_add_weights)


def _has_special_optimizer(model: keras.Model) -> bool:
    parts = [model.optimizer, *parts_of(model.optimizer)]
    is_stock = all(type(part).__module__.startswith("keras.") for part in parts)
    return not is_stock or any(part.use_ema or part.gradient_accumulation_steps for part in parts)
