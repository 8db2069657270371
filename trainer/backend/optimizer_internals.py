"""The private names of Keras's optimizers that the package uses, each with its reason."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer

from trainer.backend import patching

DECAY_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
# Keras's TensorFlow backend overrides these to sum gradients over the replicas, and to synchronize them at each update.
_ACROSS_REPLICAS = (
    "_backend_update_step",
    "_apply_weight_decay",
    "_backend_maybe_overwrite_model_variables",
    "_overwrite_model_variables_with_average_value",
)


def own_rate(optimizer: Any) -> Any:
    """The learning rate as a variable, schedule or function. `learning_rate` gives only its value, or raises."""
    return optimizer._learning_rate


def rate_variables(optimizers: Iterable[Any]) -> list[keras.Variable]:
    """The learning rates that are variables, and not schedules or functions."""
    return [rate for rate in map(own_rate, optimizers) if isinstance(rate, keras.Variable)]


def config_without_rate(optimizer: Any) -> dict[str, Any]:
    """The config with the learning rate as None. `get_config` raises on a schedule that has no config."""
    with patching.replaced(optimizer, "_learning_rate", None):
        return optimizer.get_config()


def copy_decay_exclusions(source: Any, target: Any) -> None:
    """`exclude_from_weight_decay` is not in the config."""
    for name in DECAY_EXCLUSIONS:
        if hasattr(source, name):
            vars(target)[name] = getattr(source, name)


def optimizer_map(multi_optimizer: Any) -> Any:
    return multi_optimizer._optimizer_map


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each weight with its average. The public `finalize_variable_values` cannot be undone or saved."""
    pairs = zip(optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def slots_in_lists(optimizer: Any) -> list[Any]:
    """The optimizer's lists with one entry per weight. Some slots, such as Adafactor's factors, are only there."""
    count = len(optimizer._trainable_variables)
    lists = [value for name, value in vars(optimizer).items() if name not in ("_variables", "_trainable_variables")]
    return [value for value in lists if isinstance(value, list | tuple) and len(value) == count]


def around_update(optimizer: Any, wrapper: Callable) -> contextlib.AbstractContextManager:
    """Wraps the update as `wrapper(update, gradients, weights, rate)`: after clipping and weight decay, before EMA."""
    return patching.wrapped(optimizer, "_backend_update_step", wrapper)


def clipped(optimizer: Any, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """Applies the optimizer's own `clipnorm`, `global_clipnorm` or `clipvalue`."""
    return optimizer._clip_gradients(gradients)


def without_clipping(optimizer: Any) -> contextlib.AbstractContextManager:
    return patching.wrapped(optimizer, "_clip_gradients", lambda clip, gradients: gradients)


def schedule_free_iterate(optimizer: Any, weight: Any) -> Any:
    """The sequence z of `ScheduleFreeAdamW`, which Keras calls the momentum."""
    return optimizer._momentums[optimizer._get_variable_index(weight)]


class _ScheduleFree(keras.optimizers.ScheduleFreeAdamW):
    """Fixes Keras's update, which reads the old z after overwriting it, by recomputing the weight from the old z."""

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: Any) -> None:
        z = schedule_free_iterate(self, variable)
        old_y = tf.convert_to_tensor(variable)
        old_z = tf.where(tf.convert_to_tensor(self.iterations) == 0, old_y, tf.convert_to_tensor(z))
        self.assign(z, old_z)
        super().update_step(gradient, variable, learning_rate)
        beta, share = tf.cast(self.beta_1, old_y.dtype), 1 / tf.cast(self.iterations + 1, old_y.dtype)
        self.assign(variable, (1 - share) * (old_y - (1 - beta) * old_z) + (1 - beta + beta * share) * z)


@functools.cache
def local_class(kind: type) -> Any:
    """A subclass whose `apply` updates only the calling replica's copies. The step has all-reduced the gradients."""
    methods = {name: vars(BaseOptimizer)[name] for name in _ACROSS_REPLICAS if name in vars(BaseOptimizer)}
    # Each mixin directly precedes the class it overrides in the MRO, so user overrides and `super()` keep working.
    bases = [kind, type("LocalUpdates", (TFOptimizer,), methods)]
    if kind is keras.optimizers.ScheduleFreeAdamW:
        bases[0] = _ScheduleFree
    elif issubclass(kind, keras.optimizers.ScheduleFreeAdamW):
        bases.insert(1, _ScheduleFree)
    return type(kind.__name__, tuple(bases), {"__module__": kind.__module__})


def sums_only_where_expected() -> bool:
    """Whether Keras still all-reduces gradients only in the methods that `local_class` bypasses."""
    summing = {"all_reduce", "_all_reduce_sum_gradients"}
    methods = {name: getattr(method, "__code__", None) for name, method in vars(TFOptimizer).items()}
    callers = {name for name, code in methods.items() if code and summing & set(code.co_names)}
    return callers == {"_backend_update_step", "_all_reduce_sum_gradients"}


class View:
    """A tensor that an optimizer can read and assign to, in place of a variable."""

    def __init__(self, variable: tf.Variable, tensor: tf.Tensor) -> None:
        self._unique_id, self.name = variable._unique_id, variable.name
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.tensor, dtype)

    def assign(self, value: tf.Tensor) -> None:
        self.tensor = value

    def assign_add(self, value: tf.Tensor) -> None:
        self.tensor += value

    def assign_sub(self, value: tf.Tensor) -> None:
        self.tensor -= value


@contextlib.contextmanager
def viewed_as(variable: Any, tensor: tf.Tensor) -> Iterator[View]:
    """Temporarily backs a Keras variable with `tensor`, as optimizers cannot update just a slice of a variable."""
    view = View(variable.value, tensor)
    with patching.replaced(variable, "_value", view), shaped_as(variable, tensor.shape):
        yield view


def shaped_as(variable: Any, shape: Any) -> contextlib.AbstractContextManager:
    """Temporarily overrides a Keras variable's shape, from which optimizers take the shape of its slots."""
    return patching.replaced(variable, "_shape", tf.TensorShape(shape))
