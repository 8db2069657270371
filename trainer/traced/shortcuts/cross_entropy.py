"""Cross-entropy over many classes. XLA's own makes a one-hot row for each label, and more passes over the logits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import internals, patching

_LEAST_CLASSES = 1000


@contextlib.contextmanager
def lean_cross_entropy() -> Iterator[None]:
    """Keras's sparse loss calls this function too."""
    with patching.wrapped(tf.nn, "sparse_softmax_cross_entropy_with_logits", _cross_entropy):
        yield


def _cross_entropy(plain: Callable, labels: Any, logits: Any, name: str | None = None) -> tf.Tensor:
    losses = plain(labels, logits, name)  # It checks the arguments. Ops that nothing reads are never run.
    fits = (
        internals.is_tracing_for_xla()
        and isinstance(labels, tf.Tensor)
        and isinstance(logits, tf.Tensor)
        and logits.dtype == tf.float32
        and logits.shape.rank is not None
        and (logits.shape[-1] or 0) >= _LEAST_CLASSES
    )
    if not fits:
        return losses
    rows = tf.reshape(logits, [-1, logits.shape[-1]])
    label_of_each_row = tf.reshape(labels, tf.shape(rows)[:1])  # Fails if they differ in number.
    return tf.reshape(_of_rows(label_of_each_row, rows), tf.shape(labels))


def _of_rows(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    classes = logits.shape[1]

    @tf.custom_gradient
    def losses(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        largest = tf.stop_gradient(tf.reduce_max(logits, 1))
        powers = tf.exp(logits - largest[:, None])
        poison = tf.where((labels >= 0) & (labels < classes), 0.0, float("nan"))  # As XLA's own gives.
        totals = tf.reduce_sum(powers, 1) + poison

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            is_label = tf.range(classes, dtype=labels.dtype) == labels[:, None]
            return powers * (upstream / totals)[:, None] - tf.where(is_label, upstream[:, None], 0.0)

        return tf.math.log(totals) - (tf.gather(logits, labels, batch_dims=1) - largest), gradient

    return losses(logits)
