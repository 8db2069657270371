"""A number in `loss` that follows a schedule, and the forms that a schedule may take."""

import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainer.schedules import Schedule

VARIABLE_NAME = "scheduled_value"


def _operator(function: Callable, reflected: bool = False) -> Callable:
    def method(self: "Scheduled", other: Any) -> Any:
        value = tf.convert_to_tensor(self.variable)
        other_type = getattr(other, "dtype", None)
        if tf.is_tensor(other) and tf.as_dtype(other_type).is_floating:
            value = tf.cast(value, other_type)  # As a Python number would be.
        return function(other, value) if reflected else function(value, other)

    return method


class Scheduled:
    """A float scalar that the loop sets at each step. Keep it as an attribute of the module, and use it as a tensor.

    It takes every form of `Trainer(schedule=)`, and is reported under the attribute's name.

    Example: `self.beta = Scheduled(lambda step: min(1, step / 1000))`, and in `loss`, `errors + self.beta * kl`
    """

    __array_ufunc__ = None
    shape = tf.TensorShape([])

    def __init__(self, schedule: Any) -> None:
        check_form(schedule, least=-math.inf)
        self.schedule = schedule
        self._variable: tf.Variable | None = None

    @property
    def variable(self) -> tf.Variable:
        """Created on first use, so that it is placed on the module's devices."""
        if self._variable is None:
            with tf.init_scope():
                self._variable = tf.Variable(0, dtype=self.dtype, trainable=False, name=VARIABLE_NAME)
        return self._variable

    @property
    def dtype(self) -> tf.DType:
        return tf.float64 if keras.config.floatx() == "float64" else tf.float32

    def forget_variable(self) -> None:
        self._variable = None

    def assign(self, value: Any) -> None:
        raise TypeError(
            "A Scheduled is set from its schedule at each step, so it cannot be assigned. For a value that a hook "
            "sets, make a tf.Variable(..., trainable=False) in build()."
        )

    def numpy(self) -> Any:
        return self.variable.numpy()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        value = tf.convert_to_tensor(self.variable)
        if dtype is not None and dtype.is_floating:
            return tf.cast(value, dtype)
        return value

    def __float__(self) -> float:
        if not tf.executing_eagerly():
            raise TypeError("A Scheduled has no Python value while it is traced. Use it as a tensor.")
        return float(self.numpy())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"Scheduled({self.schedule!r})"

    def __neg__(self) -> tf.Tensor:
        return -tf.convert_to_tensor(self)

    def __abs__(self) -> tf.Tensor:
        return abs(tf.convert_to_tensor(self))

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, numbers.Real | Scheduled) and not tf.is_tensor(other):
            return NotImplemented
        return tf.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal


def check_form(schedule: Any, least: float = 0) -> None:
    """Refuses what cannot be a schedule, or would be misread as one."""
    if isinstance(schedule, Schedule | keras.optimizers.schedules.LearningRateSchedule):
        return
    if isinstance(schedule, numbers.Real) and not isinstance(schedule, bool):
        if not math.isfinite(schedule) or schedule < least:
            wanted = "rate of at least 0" if least == 0 else "number"
            raise ValueError(f"schedule must be a finite {wanted}; got {schedule!r}.")
        return
    if isinstance(schedule, type) or not callable(schedule):
        raise TypeError(
            "schedule must be a number, a function of the step, a Keras schedule, or one from trainer.schedules "
            f"such as schedules.Cosine(1e-3); got {schedule!r}."
        )
    signature = inspect.signature(schedule)
    first_parameter = next(iter(signature.parameters), "")
    if first_parameter.lower().strip("_").startswith("epoch"):
        raise ValueError(
            "schedule is called with the step, but this function asks for the epoch. "
            "Wrap it: schedules.PerEpoch(lambda epoch: ...)."
        )
    try:
        signature.bind(0)
    except TypeError:
        raise TypeError(f"A schedule takes one argument, the step; this one takes {signature}.") from None
