"""Keras's and TensorFlow's variables, treated alike."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import keras
import tensorflow as tf

_Item = TypeVar("_Item")

PER_REPLICA = {
    "synchronization": tf.VariableSynchronization.ON_READ,
    "aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA,
    "trainable": False,
}
"""Options for a variable that differs by replica. A TPU's compiler takes a mirrored one to be equal on all cores."""


def sum_dtype() -> tf.DType:
    """The type of sums, rates and norms, whatever the model computes in."""
    return tf.float64 if keras.config.floatx() == "float64" else tf.float32


def raw(variable: Any) -> Any:
    """The `tf.Variable` of a Keras or TensorFlow variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def read(variable: Any) -> tf.Tensor:
    """A snapshot of the value, which later updates do not change."""
    if isinstance(variable, Partitioned):
        return variable.gathered()
    return tf.convert_to_tensor(raw(variable))


def as_decimal(scalar: Any) -> float:
    """The shortest decimal that rounds to a NumPy scalar: 0.001, and not float32's 0.0010000000474974513."""
    return float(str(scalar))


def unique(items: Iterable[_Item]) -> list[_Item]:
    """Deduplicates by identity, as `==` on variables compares their values."""
    return list({id(item): item for item in items}.values())


def copies(variables: Iterable[Any]) -> set[int]:
    """The ids by which tapes and graphs know the variables: each one's own, and those of its copies on replicas."""
    ids = set()
    for variable in map(raw, variables):
        ids.add(id(variable))
        ids.update(map(id, getattr(variable, "values", ())))
    return ids


def is_seed(variable: Any) -> bool:
    return isinstance(variable, keras.Variable) and variable.name == "seed_generator_state"


def is_total(variable: Any) -> bool:
    """Whether the variable is a sum over examples, as a metric's are."""
    return getattr(raw(variable), "trainer_sums", False)


def is_statistic(variable: Any) -> bool:
    """Whether its "gradient" is its next value, as for the amax history of a float8 layer."""
    return getattr(variable, "overwrite_with_gradient", False)


def is_finite(variable: Any) -> bool:
    value = read(variable)
    if not value.dtype.is_floating:
        return True
    # Try the sum first: it allocates no tensor, and is finite unless a value is not or the sum overflows.
    return bool(tf.math.is_finite(tf.reduce_sum(value))) or bool(tf.reduce_all(tf.math.is_finite(value)))


def zeros(shape: Any, dtype: Any) -> tf.Variable:
    return tf.Variable(lambda: tf.zeros(shape, dtype), trainable=False)


def per_replica(shape: Any, dtype: Any) -> tf.Variable:
    """A zero variable that differs by replica. An axis of size None starts empty, and may grow."""
    first_shape = [size or 0 for size in shape]
    return tf.Variable(lambda: tf.zeros(first_shape, dtype), shape=shape, **PER_REPLICA)


class Partitioned:
    """A tensor that is flattened, padded and split evenly over the replicas, such as a sharded optimizer slot."""

    def __init__(self, variable: Any, shape: Any, strategy: tf.distribute.Strategy, rank: int) -> None:
        """`variable` has one slice on each replica. `rank` is that of this worker."""
        self.shape, self.dtype = tf.TensorShape(shape), raw(variable).dtype
        self._variable, self._strategy = raw(variable), strategy
        self.local: list[tf.Variable] = list(self._variable.values)
        """The slices of this host's replicas."""
        self._width = self._variable.shape[0]
        self._offsets = [(rank * len(self.local) + index) * self._width for index in range(len(self.local))]

    def own_slices(self) -> dict[int, tf.Tensor]:
        """This host's slices without padding, by their offset in the flattened tensor. It runs no collective."""
        size = self.shape.num_elements()
        pairs = zip(self._offsets, self.local, strict=True)
        return {offset: read(part)[: size - offset] for offset, part in pairs if offset < size}

    def assign(self, whole: Any) -> None:
        flat = tf.reshape(tf.convert_to_tensor(whole, self.dtype), [-1])
        for offset, part in zip(self._offsets, self.local, strict=True):
            values = flat[offset : offset + self._width]
            part.assign(tf.pad(values, [[0, self._width - values.shape[0]]]))

    def gathered(self) -> tf.Tensor:
        """The whole tensor. With several workers this is a collective, which each of them must call."""
        if len(self.local) == self._strategy.num_replicas_in_sync:
            flat = tf.concat([read(part) for part in self.local], 0)
        else:
            flat = self._from_all_workers()
        return tf.reshape(flat[: self.shape.num_elements()], self.shape)

    @functools.cached_property
    def _from_all_workers(self) -> Callable[[], tf.Tensor]:
        """Called eagerly, `strategy.gather` would trace at each call, and warn of it."""

        def gather() -> tf.Tensor:
            values = self._strategy.experimental_distribute_values_from_function(
                lambda context: read(self.local[context.replica_id_in_sync_group % len(self.local)])
            )
            return self._strategy.gather(values, axis=0)

        return tf.function(gather, autograph=False).get_concrete_function()


class Backup:
    """Snapshots variables for a rollback, on the host or in a trace. The package has no other way to undo a change.

    A value is copied only when its variable is next written. As a context, it restores them on leaving.

    Example: `with Backup(model.variables): model(x, training=True)`
    """

    def __init__(self, variables: Iterable[Any], in_variables: bool = False) -> None:
        """`in_variables` stores the snapshot in variables, so that it lasts from one call of a trace to the next."""
        self._variables = [part for each in variables for part in _local_parts(each)]
        self._in_variables = in_variables
        self._values: list[Any] = [read(variable) for variable in self._variables]
        if in_variables:
            pairs = zip(self._variables, self._values, strict=True)
            self._values = [tf.Variable(value, shape=raw(each).shape, trainable=False) for each, value in pairs]

    def changed(self) -> list[Any]:
        """On the host: the variables that differ from their saved values."""
        pairs = zip(self._variables, self._values, strict=True)
        return [variable for variable, value in pairs if not tf.reduce_all(read(variable) == value)]

    def save(self, when: Any = None, only: Iterable[Any] | None = None) -> None:
        """Updates the snapshot of all variables, or of `only`, unless the boolean tensor `when` is false."""
        chosen = set(map(id, self._variables if only is None else only))
        for index, variable in enumerate(self._variables):
            if id(variable) not in chosen:
                continue
            value = read(variable) if when is None else tf.where(when, read(variable), self._values[index])
            if self._in_variables:
                self._values[index].assign(value)
            else:
                self._values[index] = value

    def restore(self, but_not: Iterable[Any] = ()) -> None:
        spared = set(map(id, but_not))
        for variable, value in zip(self._variables, self._values, strict=True):
            if id(variable) not in spared:
                variable.assign(read(value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def _local_parts(variable: Any) -> list[Any]:
    return variable.local if isinstance(variable, Partitioned) else [variable]


def made_locally(everything: bool = False, but_not_metrics: bool = False) -> contextlib.AbstractContextManager:
    """Variables made in here are mirrored with no aggregation, so each replica writes only its own copy.

    `traced/replicas.py` keeps the copies equal, so TensorFlow need not all-reduce at each write.
    Without `everything`, a non-trainable variable keeps the aggregation that it was created with.
    `but_not_metrics` leaves metric variables as Keras makes them, so that `model.evaluate` still sums all replicas.
    """
    return tf.variable_creator_scope(functools.partial(_make_locally, everything, but_not_metrics))


def _make_locally(everything: bool, but_not_metrics: bool, create: Callable, **options: Any) -> Any:
    sums = False
    is_metric = options.get("synchronization") == tf.VariableSynchronization.ON_READ
    if is_metric and not but_not_metrics:
        sums = options.get("aggregation") == tf.VariableAggregation.SUM
        options["synchronization"] = tf.VariableSynchronization.AUTO
        options["trainable"] = False
        options["aggregation"] = tf.VariableAggregation.NONE
    elif not is_metric and (everything or options.get("trainable") is not False):
        options["aggregation"] = tf.VariableAggregation.NONE
    if tf.is_symbolic_tensor(options.get("initial_value")):
        variable = create(**options)
    else:
        with tf.init_scope():  # TensorFlow cannot initialise a mirrored variable inside a trace.
            variable = create(**options)
    variable.trainer_sums = sums
    return variable
