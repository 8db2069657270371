"""The compiled losses, in forms that keep their value however a batch is split."""

from typing import Any

import keras
import tensorflow as tf

from trainer.backend import compile_internals, internals
from trainer.backend.compile_internals import Output
from trainer.backend.variables import sum_dtype
from trainer.weighted import SumOfMeans, Term, Weighted

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


def values(outputs: list[Output]) -> dict[str, Any]:
    """The total loss and, if there are several, each output's loss before `loss_weights`."""
    means = [_mean(output) for output in outputs]
    found = {"loss": _total(outputs, means)}
    if len(outputs) > 1:
        found |= {f"{output.name}_loss": mean for output, mean in zip(outputs, means, strict=True)}
    return found


def _total(outputs: list[Output], means: list[Any]) -> SumOfMeans:
    """Merges the per-example losses into one term, as several terms cost an extra pass when a batch is split."""
    terms = []
    by_row = []
    for output, mean in zip(outputs, means, strict=True):
        factor = 1.0 if output.loss_weight is None else output.loss_weight
        if isinstance(mean, tf.Tensor) and mean.shape.rank and mean.shape[1:].is_fully_defined():
            row_means = tf.reduce_mean(mean, list(range(1, mean.shape.rank)))
            by_row.append(row_means * tf.cast(factor, mean.dtype))
        else:
            terms.append(Term((factor,), mean))
    if by_row:
        rows: Any = tf.add_n(by_row)
        if any(output.sample_weight is not None for output in outputs):
            rows = Weighted(rows, 1.0)  # Avoids the warning about unmasked padding.
        terms.insert(0, Term((), rows))
    return SumOfMeans(tuple(terms))


def _mean(output: Output) -> Any:
    loss, sample_weight = output.loss, output.sample_weight
    if type(loss).__call__ is not keras.Loss.__call__:
        return tf.reduce_sum(loss(output.y_true, output.y_pred, sample_weight))

    def converted(structure: Any) -> Any:
        return keras.tree.map_structure(lambda each: keras.ops.convert_to_tensor(each, loss.dtype), structure)

    elements = loss.call(converted(output.y_true), converted(output.y_pred))
    mask = _both(internals.mask_of(output.y_pred), internals.mask_of(elements))
    elements = tf.cast(elements, sum_dtype())
    if elements.shape.rank == 0:
        return tf.reduce_sum(compile_internals.reduced(loss, elements, sample_weight, mask, loss.reduction))
    if loss.reduction not in _MEANS:
        return _sum_over_replicas(compile_internals.reduced(loss, elements, sample_weight, mask, None))

    if sample_weight is not None:
        sample_weight = _lined_up(sample_weight, elements, output.name)
        if loss.reduction == "mean_with_sample_weight":
            if mask is not None:
                sample_weight *= _lined_up(mask, elements, output.name)
            return Weighted(elements, sample_weight)
        elements *= sample_weight  # Keras divides by the number of elements, not by the sum of the weights.
    return elements if mask is None else Weighted(elements, mask)


def _sum_over_replicas(elements: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    by_row = tf.reduce_sum(elements, list(range(1, elements.shape.rank)))
    return tf.reduce_sum(context.all_gather(by_row, axis=0) if context and context.num_replicas_in_sync > 1 else by_row)


def _both(first: Any, second: Any) -> Any:
    if first is None:
        return second
    return first if second is None else first & second


def _lined_up(weights: Any, elements: tf.Tensor, name: str) -> tf.Tensor:
    """Broadcasts from the first axis, so that a row's weight applies to all its steps or pixels."""
    given = weights.shape
    weights = tf.cast(weights, elements.dtype)
    while weights.shape.rank > elements.shape.rank and weights.shape[-1] == 1:
        weights = tf.squeeze(weights, [-1])
    if weights.shape.rank > elements.shape.rank:
        raise ValueError(
            f"The loss of {name!r} has values of shape {elements.shape}, which weights of shape {given} do not fit. "
            "Give a sample weight for each row, or for each value of the loss."
        )
    while weights.shape.rank < elements.shape.rank:
        weights = weights[..., None]
    return weights
