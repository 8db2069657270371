"""Reads and clones the user's optimizer. That is only a template: the clone is what trains."""

import math
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import optimizer_internals
from trainer.backend.variables import as_decimal
from trainer.messages import suggest

_Scaled = keras.optimizers.LossScaleOptimizer
_WRAPPERS = (keras.Optimizer, keras.optimizers.MultiOptimizer, _Scaled)
_STOCK = {
    name.lower(): kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and kind not in _WRAPPERS
}
_FROM_V1 = {"GradientDescent": "SGD(rate)", "Momentum": "SGD(rate, momentum=0.9)", "RMSProp": "RMSprop(rate)"}
ELEMENTWISE = tuple(
    _STOCK[name]
    for name in ("sgd", "adagrad", "adadelta", "rmsprop", "ftrl", "adam", "adamw", "adamax", "nadam", "lion")
)
"""Optimizers whose update is elementwise, so they can run on a slice of a weight."""


def check_form(optimizer: Any) -> None:
    if isinstance(optimizer, str):
        if optimizer.strip().lower() not in _STOCK:
            raise ValueError(f"Keras has no optimizer named {optimizer!r}. {suggest(optimizer, _STOCK)}")
    elif isinstance(optimizer, tf.compat.v1.train.Optimizer):
        name = type(optimizer).__name__.removesuffix("Optimizer").removeprefix("Proximal").removesuffix("DA")
        raise TypeError(
            f"{type(optimizer).__name__} is a TensorFlow 1 optimizer, whose rate cannot be set at each step. "
            f"Use keras.optimizers.{_FROM_V1.get(name, name + '(rate)')}."
        )
    elif not isinstance(optimizer, keras.Optimizer) and not callable(optimizer):
        raise TypeError(
            f"optimizer must be a Keras 3 optimizer, its name, or a function that returns one; got {optimizer!r}."
        )


def instance(given: Any) -> keras.Optimizer:
    if isinstance(given, str):
        return _STOCK[given.strip().lower()]()
    made = given if isinstance(given, keras.Optimizer) else given()
    if not isinstance(made, keras.Optimizer):
        check_form(made)
        raise TypeError(f"The optimizer function must return a Keras optimizer; it returned {made!r}.")
    return made


def without_scaling(template: keras.Optimizer) -> tuple[keras.Optimizer, tuple[float, float] | None]:
    """The optimizer itself, and the loss scaling it asks for: the initial scale, and the steps between doublings."""
    if isinstance(template, _Scaled):
        return template.inner_optimizer, (template.initial_scale, template.dynamic_growth_steps)
    if template.loss_scale_factor:
        return template, (template.loss_scale_factor, math.inf)
    return template, None


def own_schedule(template: keras.Optimizer) -> Any:
    """The optimizer's learning rate, in a form that `schedule=` takes."""
    rate = optimizer_internals.own_rate(template)
    if isinstance(rate, keras.Variable):
        return as_decimal(rate.numpy())
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate
    return lambda step: rate()


def clone(template: keras.Optimizer) -> keras.Optimizer:
    """A copy with a settable rate: an optimizer is tied to its strategy, and a schedule makes its rate read-only."""
    if steps := template.gradient_accumulation_steps:
        raise ValueError(
            f"Replace the optimizer's gradient_accumulation_steps with Trainer(accumulate={steps}), which weighs "
            "batches by their size and keeps an epoch's last ones."
        )
    given: type = type(template)
    kind = optimizer_internals.local_class(given)
    try:
        copy = kind.from_config({**optimizer_internals.config_without_rate(template), "learning_rate": 0.0})
        if not isinstance(copy, kind):
            raise TypeError("from_config() must return an instance of its `cls`")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{type(template).__name__} cannot be made again from its get_config(), so it cannot be copied to the "
            f"devices. Have get_config() return what its constructor takes, learning_rate included. ({error})"
        ) from error
    for name, value in vars(template).items():  # Attributes that a subclass left out of its config.
        if isinstance(value, bool | int | float | str) and not name.startswith("_") and name != "built":
            setattr(copy, name, value)
    copy.loss_scale_factor = None
    optimizer_internals.copy_decay_exclusions(template, copy)
    return copy
