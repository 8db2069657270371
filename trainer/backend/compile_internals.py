"""The private names behind `keras.Model.compile` and `fit`, which have no public way to read what they were given."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.losses import loss as keras_loss
from keras.src.trainers.compile_utils import CompileLoss
from keras.src.utils import naming, tracking
from tensorflow.python.data.experimental.ops.distribute import compute_batch_size

from trainer.backend import internals, patching
from trainer.backend.held_optimizers import parts_of

_DIVIDE_AMONG_REPLICAS = keras_loss.scale_loss_for_distribution
# Attributes that `adopt_state` does not overwrite.
_KEPT_ATTRIBUTES = (
    "name",
    "loss_scale_factor",
    "_iterations",
    "_learning_rate",
    "_variables",
    "_tracker",
    "_distribution_strategy",
)


class Output(NamedTuple):
    """One of the compiled losses, and what Keras would call it with."""

    name: str
    loss: keras.Loss
    loss_weight: Any
    y_true: Any
    y_pred: Any
    sample_weight: Any


class _Matcher(CompileLoss):
    """Reuses Keras's matching of losses to outputs and targets, but records each match instead of computing it."""

    def __init__(self, compiled: CompileLoss) -> None:
        super().__init__(compiled._user_loss, compiled._user_loss_weights, output_names=compiled.output_names)
        self._compiled = compiled
        self.found: list[Output] = []

    def build(self, y_true: Any, y_pred: Any) -> None:
        compiled = self._compiled
        if not compiled.built:  # Only once, as building creates variables.
            compiled.build(y_true, y_pred)
        self._y_true_build_structure = compiled._y_true_build_structure
        self._y_pred_build_structure = compiled._y_pred_build_structure
        self._flat_losses = [entry._replace(loss=self._collector(entry)) for entry in compiled._flat_losses]

    @property
    def metrics(self) -> list[None]:
        """No running mean is kept for any output."""
        return [None] * len(self._flat_losses)

    def _collector(self, entry: Any) -> Callable:
        def collect(y_true: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor:
            self.found.append(Output(entry.name, entry.loss, entry.loss_weights, y_true, y_pred, sample_weight))
            return tf.zeros([])

        return collect


def is_model(value: Any) -> bool:
    """Whether it has `compile` and `fit`: a `keras.Model`, or a layer with Keras's trainer mixed in."""
    return isinstance(value, keras.Layer) and hasattr(value, "_compile_loss")


def compiled_loss(model: keras.Model) -> CompileLoss | None:
    return model._compile_loss


def outputs(compiled: CompileLoss, y_true: Any, y_pred: Any, sample_weight: Any) -> list[Output]:
    """Each compiled loss with its arguments. Keras's single scalar cannot be reweighted when a batch is split."""
    matcher = _Matcher(compiled)
    matcher.call(y_true, y_pred, sample_weight)
    return matcher.found


def called(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls the model as `fit` does: `training` is passed only if `call` accepts it."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The running means of the total and of each output's loss. Each `compile` makes new ones."""
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


def own_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool) -> Any:
    """Calls `compute_loss`, passing `training` only if its signature accepts it."""
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)


def reduced(loss: keras.Loss, values: Any, sample_weight: Any, mask: Any, reduction: str | None) -> Any:
    """The weighting and reduction that `Loss.__call__` applies to the result of `call`."""
    return keras_loss.reduce_weighted_values(values, sample_weight, mask, reduction, loss.dtype)


def divided_losses() -> contextlib.AbstractContextManager:
    """Undoes `internals.undivided_losses`, for a step whose optimizer all-reduces the gradients itself."""
    return patching.wrapped(keras_loss, "scale_loss_for_distribution", lambda _, value: _DIVIDE_AMONG_REPLICAS(value))


def compiled_holders(model: keras.Model) -> list[Any]:
    """The compiled metrics and the compiled loss. Neither has `variables` until its first batch."""
    return [holder for holder in (model._compile_metrics, model._compile_loss) if holder is not None]


def given_metrics(model: keras.Model) -> list[keras.Metric]:
    """The objects among the `metrics` and `weighted_metrics` of `compile`."""
    holder = model._compile_metrics
    if holder is None:
        return []
    given = keras.tree.flatten([holder._user_metrics, holder._user_weighted_metrics])
    return [metric for metric in given if isinstance(metric, keras.Metric)]


def automatic_name(named: Any) -> tuple[str, int] | None:
    """Splits a name that Keras generated in this process, as "auc_3" into ("auc", 3). None for any other name."""
    stem = naming.to_snake_case(type(named).__name__)
    match = re.fullmatch(rf"{stem}(?:_(\d+))?", named.name)
    if match is None:
        return None
    number = int(match[1] or 0)
    return (stem, number) if number < internals.count_of_automatic_names(stem) else None


def undistributed(data: Any) -> Any:
    """Turns a distributed dataset back into a dataset of global batches. Other data is returned unchanged."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return data
    if hasattr(data, "_original_dataset"):
        return data._original_dataset
    # It is from `distribute_datasets_from_function`, so each replica takes a batch of its own.
    context, dataset = data._input_contexts[0], data._datasets[0]
    if context.num_replicas_in_sync == 1:
        return dataset
    if context.num_input_pipelines > 1 or (rows := int(compute_batch_size(dataset))) <= 0:
        raise ValueError(
            "fit_keras takes distribute_datasets_from_function only with one input pipeline and a fixed batch size. "
            "Give a plain dataset of global batches, or trainer.Sharded(function) for each worker to read its own."
        )
    return dataset.rebatch(rows * context.num_replicas_in_sync)


def strategy_of(model: keras.Model) -> tf.distribute.Strategy | None:
    """The strategy under which the model was made. The public `distribute_strategy` falls back on the current one."""
    return model._distribute_strategy


def is_for_other_weights(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> bool:
    """Whether the optimizer was built for another model, as when the trials of a search share one."""
    known = set(map(id, optimizer._trainable_variables))
    return bool(known) and known.isdisjoint(map(id, weights))


def matching_state(source: keras.Optimizer, target: keras.Optimizer) -> Iterator[tuple[Any, Any]]:
    """Pairs up the variables of two optimizers of one class, except the learning rate."""
    before, now = source._trainable_variables, target._trainable_variables
    if is_for_other_weights(source, now):
        return
    sources, targets = _state(source), _state(target)
    if list(map(id, before)) == list(map(id, now)) and len(sources) == len(targets):
        yield from zip(sources, targets, strict=True)
        return
    for name, ours in vars(target).items():
        theirs = vars(source).get(name)
        if name in ("_learning_rate", "_variables", "_trainable_variables"):
            continue
        if isinstance(ours, keras.Variable) and isinstance(theirs, keras.Variable):
            yield theirs, ours
        elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(now):  # A slot for each weight.
            slots = dict(zip(map(id, before), theirs, strict=False))
            pairs = ((slots.get(id(weight)), slot) for weight, slot in zip(now, ours, strict=True))
            yield from (pair for pair in pairs if all(isinstance(each, keras.Variable) for each in pair))


def adopt_state(optimizer: keras.Optimizer, clone: keras.Optimizer) -> None:
    """Gives the optimizer the clone's iteration count and slots, in the order in which Keras saves them."""
    count, slots = optimizer._iterations, _state(clone)[1:]
    count._value = clone._iterations.value  # The script may hold `optimizer.iterations`.
    rate = [optimizer._learning_rate] if isinstance(optimizer._learning_rate, keras.Variable) else []
    variables, (is_variable, _) = [count, *rate, *slots], optimizer._tracker.config["variables"]
    tracker = tracking.Tracker({"variables": (is_variable, variables)})
    vars(optimizer).update(_variables=variables, _tracker=tracker)
    for name, value in vars(clone).items():
        if name not in _KEPT_ATTRIBUTES and not callable(value):
            vars(optimizer)[name] = value


def _state(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return [variable for variable in optimizer._variables if variable is not optimizer._learning_rate]


def build_wrapper(wrapper: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """Builds a `LossScaleOptimizer` or `MultiOptimizer` around members that already have their state."""
    with contextlib.ExitStack() as stack, wrapper._distribution_strategy.scope():
        for member in parts_of(wrapper):
            if member.built:
                stack.enter_context(patching.replaced(member, "build", lambda variables: None))
        if not wrapper.built:
            wrapper.build(weights)


def trained_by(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def count_of(optimizer: keras.Optimizer) -> keras.Variable:
    """The iteration counter that the schedule reads. `iterations` is this divided by `gradient_accumulation_steps`."""
    return optimizer._iterations


def rate_scaled(optimizer: keras.Optimizer, factor: tf.Tensor) -> contextlib.AbstractContextManager:
    """Temporarily scales a learning rate that is a schedule or a function, and so has no variable to assign."""
    own = optimizer._learning_rate
    takes_count = isinstance(own, keras.optimizers.schedules.LearningRateSchedule)

    def scaled() -> tf.Tensor:
        rate = tf.convert_to_tensor(own(optimizer._iterations) if takes_count else own())
        return rate * tf.cast(factor, rate.dtype)

    return patching.replaced(optimizer, "_learning_rate", scaled)


def keep_totals_on_each_replica(metric_variables: list[keras.Variable]) -> None:
    """Recreates metric variables under the current variable creator. The originals all-reduce at each read."""
    for variable in metric_variables:
        if variable.value.synchronization == tf.VariableSynchronization.ON_READ:
            options = {"synchronization": tf.VariableSynchronization.ON_READ, "aggregation": variable.value.aggregation}
            variable._value = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False, **options)
