"""Normalizes what `Module.loss` returned: casts tensors to floats, and aligns weights with their values."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import graphs, internals
from trainer.backend.variables import sum_dtype
from trainer.weighted import SumOfMeans, Term, Weighted, terms_of


def read(result: Any) -> dict[str, Any]:
    values = dict(result) if isinstance(result, Mapping) else {"loss": result}
    return {name: _checked(name, value) for name, value in values.items()}


def tensors_of(value: Any) -> list[tf.Tensor]:
    """The tensors that are averaged in one value returned by `read`."""
    return [flat(term.value.values if isinstance(term.value, Weighted) else term.value) for term in terms_of(value)]


def flat(tensor: Any) -> tf.Tensor:
    return tensor.flat_values if isinstance(tensor, tf.RaggedTensor) else tensor


def is_selection(value: Any) -> bool:
    """Whether the tensor comes from boolean masking, as in `losses[tokens != 0]`, so rows contribute unequally."""
    if not tf.is_symbolic_tensor(value) or not value.shape.rank or value.shape[0] is not None:
        return False
    return any(tensor.op.type == "Where" for tensor in graphs.ancestors([value]).values())


def _checked(name: Any, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"The keys of the dict that loss() returns must be strings; got {name!r}.")
    if isinstance(value, SumOfMeans):
        return SumOfMeans(tuple(_checked_term(name, term) for term in value.terms))
    if isinstance(value, Weighted):
        values = _floats(name, value.values)
        weights = _aligned(name, _floats(name, value.weights), values)
        mask = _keras_mask(name, value.values, values)
        return Weighted(values, weights if mask is None else weights * mask)
    values = _floats(name, value)
    mask = _keras_mask(name, value, values)
    return values if mask is None else Weighted(values, mask)


def _checked_term(name: str, term: Term) -> Term:
    factors = tuple(_floats(name, factor) for factor in term.factors)
    for factor in factors:
        if factor.shape.rank:
            raise ValueError(
                f"A Weighted in {name!r} is multiplied by a tensor of shape {factor.shape}, but a mean takes only a "
                "scalar factor. Multiply its values instead."
            )
    return Term(factors, _checked(name, term.value))


def _keras_mask(name: str, given: Any, values: Any) -> Any:
    """The result's Keras mask, if any. Keras zeroes masked losses, as with `ignore_class`, and attaches the mask."""
    mask = internals.mask_of(given)
    return None if mask is None else _aligned(name, _floats(name, mask), values)


def _floats(name: str, value: Any) -> Any:
    if isinstance(value, keras.Metric):
        raise TypeError(
            f"loss() returned a Keras metric as {name!r}. Keep it as an attribute, and only update it here."
        )
    if value is None or isinstance(value, tuple | Mapping | str | tf.SparseTensor | Weighted | SumOfMeans):
        raise TypeError(
            f"loss() returned {'None' if value is None else 'a ' + type(value).__name__} for {name!r}. Return a dense "
            'tensor or a Weighted, or a flat dict of them such as {"loss": ..., "accuracy": ...}.'
        )
    if not isinstance(value, tf.RaggedTensor):
        value = tf.convert_to_tensor(value, dtype_hint=sum_dtype())
    return tf.cast(value, sum_dtype())


def _aligned(name: str, weights: Any, values: Any) -> Any:
    """Aligns the weights with the values' leading axes. Broadcasting would align [batch] with the last axis."""
    given, rank = weights.shape, values.shape.rank
    if given.rank is None or rank is None:
        return weights
    while weights.shape.rank > rank and weights.shape[-1] == 1:
        weights = tf.squeeze(weights, [-1])
    while weights.shape.rank < rank:
        weights = tf.expand_dims(weights, -1)
    sizes = zip(weights.shape, values.shape, strict=False)
    clashes = any(ours not in (1, None, theirs) and theirs is not None for ours, theirs in sizes)
    if weights.shape.rank > rank or clashes:
        raise ValueError(
            f"Weighted for {name!r} has values of shape {values.shape} and weights of shape {given}. Give values that "
            "are not yet reduced, and weights that match their first axes; weights[None] spreads them over the rows."
        )
    return weights
