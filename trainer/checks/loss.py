"""Likely mistakes in the training loss, which may still be intended. Each generator yields warnings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import graphs, internals
from trainer.backend.subclassing import is_stock
from trainer.checks.watching import Seen
from trainer.traced.first_trace import Trace
from trainer.traced.values import is_selection, tensors_of
from trainer.weighted import Weighted, terms_of

_ELEMENTWISE = {"AddV2", "Equal", "Mul", "NotEqual", "RealDiv", "SquaredDifference", "Sub"}
_PASS_VALUES_ON = {"Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice", "Transpose"}
_ADDS = {"Add", "AddV2", "Sub"}
_POOLS = {"GatherNd", "GatherV2", "Max", "Mean", "StridedSlice", "Sum"}
_NOISE_LAYERS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.GaussianNoise)


def broadcasts(trace: Trace) -> list[tf.Operation]:
    """The ops that combine [rows, 1] with [rows], except those that pair a tensor with itself, as for distances."""
    size = next((leaf.shape[0] for leaf in tf.nest.flatten(trace.batch) if leaf.shape.rank), 1)
    if trace.graph is None or size == 1:
        return []
    return [
        op
        for op in trace.graph.get_operations()
        if op.type in _ELEMENTWISE
        and {tuple(x.shape) for x in op.inputs if x.shape.rank} == {(size, 1), (size,)}
        and _before_reshaping(op.inputs[0]) is not _before_reshaping(op.inputs[1])
    ]


def _before_reshaping(tensor: tf.Tensor) -> tf.Tensor:
    def adds_an_axis(op: tf.Operation) -> bool:
        return op.type == "StridedSlice" and op.get_attr("new_axis_mask") and not op.get_attr("shrink_axis_mask")

    while tensor.op.type in ("ExpandDims", "Reshape") or adds_an_axis(tensor.op):
        tensor = tensor.op.inputs[0]
    return tensor


def are_logits(tensor: tf.Tensor) -> bool:
    """Whether a symbolic tensor comes from a layer with no activation, or an eager one has values outside [0, 1]."""
    if tf.is_symbolic_tensor(tensor):
        return maker_of(tensor) == "BiasAdd"
    return bool(tf.reduce_any(tf.abs(tf.cast(tensor, tf.float32) - 0.5) > 0.51))


def maker_of(tensor: tf.Tensor) -> str:
    """The type of the op that computed the tensor's values, looking through casts and reshapes."""
    while tensor.op.type in _PASS_VALUES_ON:
        tensor = tensor.op.inputs[0]
    return tensor.op.type


def penalties(trace: Trace, seen: Seen, losses: Sequence[str]) -> Iterator[str]:
    kept = set(map(id, seen.penalties))
    if kept and not trace.adds_penalties and kept & _sources(trace.result[name] for name in losses):
        yield (
            "loss() adds a part of model.losses, and the Trainer adds them all, so that part counts twice. Add all of "
            "model.losses in loss(), or none."
        )
    traced = [getattr(term, "graph", None) for term in seen.penalties]
    for layer, term in seen.added:
        # Keras also calls a layer to build it, in a graph of its own.
        if id(term) not in kept and getattr(term, "graph", None) in traced:
            yield (
                f"{layer.name} has an add_loss term or an activity regularizer, but Keras forgets those at the model's "
                "next call, so only the last call in loss() counts. Join the inputs into one call, or add the term "
                "yourself."
            )
            return


def unmasked_padding(trace: Trace, seen: Seen, models: list[Any], losses: Sequence[str]) -> Iterator[str]:
    values = [term.value for name in losses for term in terms_of(trace.result[name])]
    if any(isinstance(value, Weighted) or is_selection(value) for value in values):
        return
    if any(each.shape == value.shape and id(each) in _sources([value]) for each in seen.zeroed for value in values):
        yield (
            "A Keras loss object gives 0 for the labels of its ignore_class, and those zeros count in the mean. Return "
            "Weighted(losses, labels != ignore_class)."
        )
    elif not all(_is_pooled(output, values) for output in _padded_outputs(models, seen)):
        yield (
            "The model's output has steps that a Keras mask hides, but the loss is not Weighted, so padding counts in "
            "its mean or batches are weighed wrongly. Return Weighted(losses, mask)."
        )


def never_training(seen: Seen, models: list[Any]) -> Iterator[str]:
    told: dict[int, list[Any]] = {}
    for layer, training, _ in seen.calls:
        told.setdefault(id(layer), []).append(training)
    names = []
    for model in models:
        for layer in internals.all_layers(model):
            values = told.get(id(layer), [])
            # An explicit False is deliberate, unless it is just the default of a model called without `training`.
            by_default = None in values or None in told.get(id(model), [])
            if model.trainable and _depends_on_training(layer) and values and True not in values and by_default:
                names.append(layer.name)
    if names:
        yield (
            f"{', '.join(names)} never got training=True, so it does in training what it does in inference. "
            "Call self.model(inputs, training=training) in loss(), and give the model's call a training argument."
        )


def running_results(trace: Trace, seen: Seen, losses: Sequence[str]) -> Iterator[str]:
    running = set(map(id, seen.running))
    for name, value in trace.result.items():
        if running and name not in losses and running & _sources([value]):
            yield (
                f"loss() returns a metric's running result as {name!r}, and a mean of those is not the metric. "
                "Keep the metric as an attribute of the module, and only call update_state: it is reported by itself."
            )


def compares_examples(trace: Trace, losses: Sequence[str]) -> bool:
    """Whether a loss is computed from the other replicas' rows too."""
    if trace.graph is None or not trace.gathered:
        return bool(trace.gathered)
    return not _sources(trace.result[name] for name in losses).isdisjoint(map(id, trace.gathered))


def overwritten_metrics(seen: Seen) -> Iterator[str]:
    for name, value in seen.assigned:
        if tf.is_symbolic_tensor(value) and value.op.type not in _ADDS:
            yield (
                f"The metric {name!r} overwrites a variable, but replicas add up their changes to it, so its result "
                "will be wrong. Have it only assign_add, and work the rest out in result()."
            )
            return


def unsaved_randomness(graph: tf.Graph | None, owner: str) -> Iterator[str]:
    ops = graphs.op_types(graph) & graphs.UNSAVED_RANDOM
    if ops:
        yield (
            f"{owner} draws random numbers that no checkpoint holds ({graphs.named(ops, graph)}), as candidate "
            "samplers, raw ops and draws inside tf.vectorized_map or a SavedModel do. Draw with tf.random or "
            "keras.random in your own code, and pass the numbers in"
        )


def _sources(values: Iterable[Any]) -> set[int]:
    tensors = [tensor for value in values for tensor in tensors_of(value)]
    return {*map(id, tensors), *graphs.ancestors(filter(tf.is_symbolic_tensor, tensors))}


def _padded_outputs(models: list[Any], seen: Seen) -> Iterator[Any]:
    """The models' outputs that are masked, or have the time axis of a mask that a layer, such as an RNN, dropped."""
    every_output = tf.nest.flatten([output for _, _, output in seen.calls])
    masked = [tensor for tensor in every_output if internals.mask_of(tensor) is not None]
    steps = {tuple(tensor.shape[:2]) for tensor in masked if tensor.shape.rank == 3}
    for output in tf.nest.flatten([output for layer, _, output in seen.calls if layer in models]):
        has_steps = isinstance(output, tf.Tensor) and output.shape.rank == 3 and tuple(output.shape[:2]) in steps
        if has_steps or internals.mask_of(output) is not None:
            yield output


def _is_pooled(output: Any, values: list[Any]) -> bool:
    """Whether the loss drops the output's time axis and keeps its features, as in taking the first token."""
    if not tf.is_symbolic_tensor(output) or output.shape.rank != 3:
        return False
    before, (_, steps, width) = graphs.ancestors([output]), output.shape
    after = graphs.ancestors(filter(tf.is_symbolic_tensor, values))
    for op in (tensor.op for key, tensor in after.items() if key not in before):
        reads_steps = op.type in _POOLS and op.inputs[0].shape[1:] == [steps, width]
        takes_a_step = op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") == 0b10
        if reads_steps and (takes_a_step or (steps != width and op.outputs[0].shape[1:] == [width])):
            return True
    return False


def _depends_on_training(layer: Any) -> bool:
    if not is_stock(type(layer).call):  # A subclass may treat `training` differently.
        return False
    if isinstance(layer, _NOISE_LAYERS):
        return getattr(layer, "rate", 1) > 0
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.trainable
    return isinstance(layer, keras.layers.RNN) and getattr(layer.cell, "dropout", 0) > 0
