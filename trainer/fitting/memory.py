"""Estimates the memory that one replica needs for a training step. It traces the step, and runs nothing."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend.variables import Partitioned, raw, unique
from trainer.data import Stream
from trainer.fitting.learner import Learner
from trainer.model import layer_names
from trainer.model.built import Built
from trainer.report import LayerSize, Memory
from trainer.setup import Setup

_VIEWS = {"Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "EnsureShape"}
_ALLOCATE_NOTHING = {"Placeholder", "ReadVariableOp", "Const"}
_READ_NO_VALUES = {"Shape", "ShapeN", "Size", "Rank"}


def estimate(setup: Setup, learner: Learner, stream: Stream, replicas: int | None = None) -> Memory:
    """`replicas` overrides the current replica count."""
    built, settings = setup.built, setup.settings
    replicas = replicas or built.hardware.replicas
    usual_rows = stream.batch_size if stream.length != 1 else None  # The next batch may be short, or one host's part.
    specs = tf.nest.map_structure(lambda leaf: _share_of(leaf, usual_rows, replicas), stream.peek())
    dense = [spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TensorSpec) and spec.shape.rank]
    trained = unique(weight for group in learner.optimizers.groups for weight in group.variables)
    slots = list(learner.optimizers.variables().values())
    will_be_sharded = settings.shard_optimizer and built.hardware.replicas == 1
    return Memory(
        weights=_bytes(built.weights),
        slots=_bytes(slots) // (replicas if will_be_sharded else 1),
        gradients=_bytes(trained) * (2 if settings.accumulate > 1 else 1),  # The accumulated sum, plus one batch's.
        batch=_bytes(dense),
        activations=_activations(setup, trained, specs),
        rows=dense[0].shape[0] if dense else None,
    )


def layer_sizes(built: Built) -> list[LayerSize]:
    return [
        LayerSize(name, _count(own), _count(weight for weight in own if weight.trainable))
        for name, own in layer_names.weights_by_layer(built.models).items()
    ]


def _share_of(leaf: Any, usual_rows: int | None, replicas: int) -> tf.TypeSpec:
    if not tf.is_tensor(leaf) or isinstance(leaf, tf.Tensor):
        rows = [math.ceil((usual_rows or size) / replicas) for size in leaf.shape[:1]]
        return tf.TensorSpec([*rows, *leaf.shape[1:]], leaf.dtype)
    return tf.type_spec_from_value(leaf)


def _activations(setup: Setup, trained: list[Any], specs: Any) -> int | None:
    """Peak bytes of activations, or None if `loss` cannot be traced for one replica, as eager code may not be."""

    def forward_and_backward(batch: Any) -> None:
        with tf.GradientTape() as tape:
            sums = setup.objective.sums(batch, True)
            totals = [term.total for name in setup.losses for term in sums.get(name, [])]
        if totals:  # A model with its own train_step has already run its backward pass.
            tape.gradient(totals, list(map(raw, trained)))

    try:
        graph = tf.function(forward_and_backward, autograph=False).get_concrete_function(specs).graph
    except Exception:
        return None
    shapes_of_weights = {tuple(weight.shape) for weight in trained}
    return _peak(graph.get_operations(), shapes_of_weights) + _kept_by_loops(graph, shapes_of_weights)


def _peak(ops: list[tf.Operation], shapes_of_weights: set[tuple]) -> int:
    """The most bytes alive at once, if the ops run in order and each tensor is freed after its last use."""
    buffers: dict[str, tf.Tensor] = {}  # Maps each tensor to the tensor that owns its memory.
    born, last_used = {}, {}
    for index, op in enumerate(ops):
        for tensor in op.inputs if op.type not in _READ_NO_VALUES else ():
            if tensor.name in buffers:
                last_used[buffers[tensor.name].name] = index
        for place, tensor in enumerate(op.outputs):
            if op.type in _VIEWS:
                if op.inputs[place].name in buffers:
                    buffers[tensor.name] = buffers[op.inputs[place].name]
            elif op.type not in _ALLOCATE_NOTHING and not _is_a_weights_gradient(tensor, shapes_of_weights):
                buffers[tensor.name] = tensor
                born[tensor.name] = last_used[tensor.name] = index
    changes = [0] * (len(ops) + 1)
    for name, index in born.items():
        size = _bytes([buffers[name]])
        changes[index] += size
        changes[last_used[name] + 1] -= size
    return max(itertools.accumulate(changes))


def _is_a_weights_gradient(tensor: tf.Tensor, shapes_of_weights: set[tuple]) -> bool:
    """Weight gradients are counted separately from activations."""
    return not tensor.consumers() and tensor.shape.rank is not None and tuple(tensor.shape) in shapes_of_weights


def _kept_by_loops(graph: tf.Graph, shapes_of_weights: set[tuple]) -> int:
    """Bytes that while loops, as in an RNN, stash from each iteration for the backward pass."""
    total = 0
    for op in graph.get_operations():
        if op.type == "EmptyTensorList":
            shape, limit = tf.get_static_value(op.inputs[0]), op.inputs[1]
            length = tf.get_static_value(limit.op.inputs[0] if limit.op.type == "Max" else limit)  # Keras adds a Max.
            if shape is None or length is None or not shape.ndim or tuple(shape) in shapes_of_weights:
                continue
            dtype = op.get_attr("element_dtype")
            total += max(int(np.max(length)), 0) * _bytes([tf.TensorSpec([max(size, 0) for size in shape], dtype)])
    return total


def _count(values: Iterable[Any]) -> int:
    return sum(tf.TensorShape(value.shape).num_elements() or 0 for value in values)


def _bytes(values: Iterable[Any]) -> int:
    """The size on one replica. Values of unknown size count as 0."""
    parts = [value.local[0] if isinstance(value, Partitioned) else raw(value) for value in values]
    return sum(_count([part]) * part.dtype.size for part in parts if part.dtype not in (tf.resource, tf.variant))
