"""`shard_optimizer`: each replica keeps the slots for one slice of every weight, updates that slice, and all-gathers.

The optimizer runs as it is, on views of the weights that have the shape of a slice.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import optimizer_internals
from trainer.backend.variables import is_statistic, raw, read
from trainer.model.optimizer_templates import ELEMENTWISE
from trainer.model.tables import Tables

Slices = list[tuple[keras.Variable, tf.Tensor]]
"""Weights, each with this replica's updated slice of it."""


def choose(trained: Sequence[tuple[keras.Optimizer, keras.Variable]], tables: Tables, replicas: int) -> set[int]:
    """The ids of the weights whose slots can be sharded without changing the results."""
    if not any(_can_shard(optimizer) for optimizer, _ in trained):
        optimizer = trained[0][0]
        what = "ema_overwrite_frequency" if type(optimizer) in ELEMENTWISE else type(optimizer).__name__
        raise ValueError(
            f"shard_optimizer updates each weight in slices, but {what} may need it whole. Leave it out, or use one "
            f"of {', '.join(kind.__name__ for kind in ELEMENTWISE)}."
        )
    whole = tables.exact | tables.lazy | {id(weight) for optimizer, weight in trained if not _can_shard(optimizer)}
    plain = (weight for _, weight in trained if not weight.constraint and not is_statistic(weight))
    return {id(weight) for weight in plain if weight.shape.num_elements() >= replicas} - whole


def _can_shard(optimizer: keras.Optimizer) -> bool:
    return type(optimizer) in ELEMENTWISE and not (optimizer.use_ema and optimizer.ema_overwrite_frequency)


def slice_size(weight: Any, replicas: int) -> int:
    return -(-weight.shape.num_elements() // replicas)


def apply(optimizer: keras.Optimizer, gradients: list[Any], weights: list[Any], sharded: set[int]) -> Slices:
    """On a replica. The `sharded` weights are left as they were: pass the result to `gather`."""
    gradients = list(gradients)
    places = [i for i, weight in enumerate(weights) if gradients[i] is not None and not is_statistic(weight)]
    if places:  # Clip before slicing, as a norm is that of the whole gradient.
        clipped = optimizer_internals.clipped(optimizer, [gradients[i] for i in places])
        for place, each in zip(places, clipped, strict=True):
            gradients[place] = each
    views = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(optimizer_internals.without_clipping(optimizer))
        for place, weight in enumerate(weights):
            if id(weight) in sharded:
                view = stack.enter_context(optimizer_internals.viewed_as(weight, _own_slice(read(weight))))
                if gradients[place] is not None:
                    gradients[place] = _own_slice(gradients[place])
                    views.append((weight, view))
        optimizer.apply(gradients, weights)
    return [(weight, view.tensor) for weight, view in views]


def gather(slices: Slices) -> None:
    """On a replica: all-gathers the updated slices into the weights, with one collective per dtype."""
    context = tf.distribute.get_replica_context()
    for dtype in dict.fromkeys(part.dtype for _, part in slices):
        weights, parts = zip(*(pair for pair in slices if pair[1].dtype == dtype), strict=True)
        sizes = [part.shape[0] for part in parts]
        everyones = context.all_gather(tf.concat(parts, 0), axis=0)
        by_replica = tf.reshape(everyones, [context.num_replicas_in_sync, sum(sizes)])
        for weight, columns in zip(weights, tf.split(by_replica, sizes, axis=1), strict=True):
            flat = tf.reshape(columns, [-1])[: weight.shape.num_elements()]
            raw(weight).assign(tf.reshape(flat, weight.shape))


def _own_slice(whole: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    replicas, flat = context.num_replicas_in_sync, tf.reshape(whole, [-1])
    if padding := -flat.shape[0] % replicas:
        flat = tf.pad(flat, [[0, padding]])
    return tf.gather(tf.reshape(flat, [replicas, -1]), context.replica_id_in_sync_group)
