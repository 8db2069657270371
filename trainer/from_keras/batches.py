"""Keras's ways of writing `(x, y, sample_weight)`, in the forms that the Trainer reads."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

WHOLE = "whole_element"


def as_fit_reads(parts: tuple) -> tuple:
    """Normalizes as Keras does: a list of arrays is several inputs or targets, and None is an omitted one."""
    while len(parts) > 1 and parts[-1] is None:
        parts = parts[:-1]
    row_counts = {part.shape[0] for part in parts if is_array(part)}

    def are_several(part: Any) -> bool:
        if not isinstance(part, list) or not all(each is None or _holds_arrays(each) for each in part):
            return False
        return len(part) not in row_counts or all(each is None or _rows(each) in row_counts for each in part)

    return tuple(without_nones(tuple(part) if are_several(part) else part) for part in parts)


def whole(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Wraps each element under `WHOLE` as a one-row batch. The "row" key sorts first, so it sets the row count."""
    return tf.data.Dataset.zip({"row": tf.data.Dataset.range(1).batch(1, drop_remainder=True).repeat(), WHOLE: dataset})


def is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _holds_arrays(value: Any) -> bool:
    return is_array(value) or (isinstance(value, Mapping | tuple) and all(map(is_array, keras.tree.flatten(value))))


def _rows(value: Any) -> int:
    return keras.tree.flatten(value)[0].shape[0]


def without_nones(value: Any) -> Any:
    """Replaces each None by an empty tuple, which holds no array but keeps its position in the batch."""
    return _replaced(value, lambda each: each is None, ())


def with_nones(batch: Any) -> Any:
    return _replaced(batch, lambda each: type(each) is tuple and not each, None)


def _replaced(value: Any, is_old: Any, new: Any) -> Any:
    if is_old(value):
        return new
    if type(value) is tuple:
        return tuple(_replaced(each, is_old, new) for each in value)
    if type(value) is dict:
        return {key: _replaced(each, is_old, new) for key, each in value.items()}
    return value


def by_output(sample_weight: Any, model: keras.Model, y_pred: Any) -> Any:
    """Reorders a dict of sample weights to match the model's outputs. An output that is not named gets None."""
    if not isinstance(sample_weight, Mapping):
        return sample_weight
    names = list(y_pred) if isinstance(y_pred, Mapping) else getattr(model, "output_names", None)
    if not names or not set(sample_weight) <= set(names):
        raise ValueError(
            f"sample_weight has the keys {list(sample_weight)}, but the model's outputs are named {names}. "
            "Use those names, or give a tuple in the order of the outputs."
        )
    if isinstance(y_pred, Mapping):
        return {name: sample_weight.get(name) for name in names}
    weights = tuple(sample_weight.get(name) for name in names)
    return weights if keras.tree.is_nested(y_pred) else weights[0]
