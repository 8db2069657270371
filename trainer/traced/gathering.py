"""Makes the replica context's `all_gather` give the whole batch's rows, each once, with the right gradient.

TensorFlow's own gradient assumes that all shares are equally long, and cannot know that some repeat others' rows.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.backend import patching
from trainer.traced.shares import Share


def of_the_whole_batch(share: Share) -> contextlib.AbstractContextManager:
    """Patches this replica's `all_gather` while the user's code runs."""

    def all_gather(method: Callable, value: Any, axis: int, options: Any = None) -> Any:
        def one(tensor: Any) -> tf.Tensor:
            gathered = _gathered(lambda part, along: method(part, along, options), tensor, axis, share.replica)
            return _without_repeats(gathered, axis, share.copies)

        return tf.nest.map_structure(one, value)

    return patching.wrapped(tf.distribute.get_replica_context(), "all_gather", all_gather)


def noted(results: list[tf.Tensor]) -> contextlib.AbstractContextManager:
    """Appends each result of `all_gather` to `results`. Use it on a replica, or with no strategy."""

    def all_gather(method: Callable, *arguments: Any, **options: Any) -> Any:
        gathered = tf.nest.map_structure(tf.identity, method(*arguments, **options))
        results.extend(tf.nest.flatten(gathered))
        return gathered

    return patching.wrapped(tf.distribute.get_replica_context(), "all_gather", all_gather)


def _gathered(gather: Callable[[tf.Tensor, int], tf.Tensor], tensor: Any, axis: int, replica: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(tensor)
    if not tensor.dtype.is_floating:
        return gather(tensor, axis)
    context = tf.distribute.get_replica_context()
    length = tf.shape(tensor)[axis]
    is_earlier = tf.range(context.num_replicas_in_sync) < replica
    start = tf.reduce_sum(tf.where(is_earlier, gather(length[None], 0), 0))

    @tf.custom_gradient
    def with_gradient(part: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradient(upstream: Any) -> tf.Tensor:
            total = context.all_reduce("sum", tf.convert_to_tensor(upstream))
            return tf.gather(total, start + tf.range(length), axis=axis)

        return gather(part, axis), gradient

    return with_gradient(tensor)


def _without_repeats(gathered: tf.Tensor, axis: int, copies: tf.Tensor) -> tf.Tensor:
    if copies.shape == [1]:
        return gathered
    length = tf.shape(gathered)[axis] // tf.size(copies)
    earlier_axes = [slice(None)] * axis
    return gathered[(*earlier_axes, slice(length))]
