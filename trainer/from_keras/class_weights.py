"""`class_weight`, as a weight for each label of a batch."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf


def checked(class_weight: Any) -> dict[int, float] | None:
    if class_weight is None:
        return None
    advice = f"class_weight must be a dict from class indices to weights, such as {{0: 1, 1: 9}}; got {class_weight!r}."
    if not isinstance(class_weight, Mapping):
        raise TypeError(advice)
    try:
        weights = {int(label): weight for label, weight in class_weight.items()}
    except (TypeError, ValueError):
        raise ValueError(advice) from None
    if not all(isinstance(weight, numbers.Real) and math.isfinite(weight) for weight in weights.values()):
        raise ValueError(advice)
    return {label: float(weight) for label, weight in weights.items()}


def of_labels(class_weight: dict[int, float], y: Any, output: Any, sample_weight: Any) -> tf.Tensor:
    """Each label's weight, 1 for an unlisted class. `output` is the model's output, or None if unknown."""
    if sample_weight is not None:
        raise ValueError("The data has sample weights, and class_weight is given too. Multiply them into one.")
    if y is None or tf.nest.is_nested(y):
        raise ValueError("class_weight needs one array of targets. For several, give data of (x, y, sample_weight).")
    named = tf.constant(list(class_weight), tf.int32)
    weights = tf.constant(list(class_weight.values()), keras.config.floatx())
    matches = _labels(y, output)[..., None] == named
    of_named = tf.reduce_sum(tf.cast(matches, weights.dtype) * weights, -1)
    return tf.where(tf.reduce_any(matches, -1), of_named, tf.ones_like(of_named))


def _labels(y: tf.Tensor, output: Any) -> tf.Tensor:
    """Class indices from one-hot or sparse targets. Targets of lower rank than the output are already indices."""
    y = tf.cast(y, tf.float32)
    output_rank = len(getattr(keras.tree.flatten(output)[0], "shape", ()))
    if y.shape.rank <= 1 or y.shape.rank < output_rank:
        return tf.cast(tf.round(y), tf.int32)
    return tf.where(tf.shape(y)[-1] > 1, tf.argmax(y, -1, tf.int32), tf.cast(tf.round(y[..., 0]), tf.int32))
