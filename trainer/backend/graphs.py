"""Questions about the ops in a traced graph."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Container, Hashable, Iterable

import keras
import tensorflow as tf

from trainer.backend import internals
from trainer.backend.variables import unique

# Random ops whose RNG state lives inside the kernel, and so cannot be checkpointed.
UNSAVED_RANDOM = frozenset(
    {
        "Multinomial",
        "ParameterizedTruncatedNormal",
        "RandomCrop",
        "RandomGamma",
        "RandomPoisson",
        "RandomPoissonV2",
        "RandomShuffle",
        "RandomStandardNormal",
        "RandomUniform",
        "RandomUniformInt",
        "SampleDistortedBoundingBox",
        "SampleDistortedBoundingBoxV2",
        "TruncatedNormal",
        "FixedUnigramCandidateSampler",
        "LearnedUnigramCandidateSampler",
        "LogUniformCandidateSampler",
        "UniformCandidateSampler",
    }
)
PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# TensorFlow marks these stateful, but they only read, or call functions whose ops are checked separately.
_HARMLESS = frozenset({"ReadVariableOp", "ResourceGather", "StatefulPartitionedCall", "If", "While"})
_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"})
_FORWARDS = frozenset({"Identity", "TPUReplicatedInput"})
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARIES = (
    _PACKAGE,
    *(os.path.dirname(library.__file__) + os.sep for library in (tf, keras)),
    *(module.__file__ for module in (contextlib, threading)),
)
"""Path prefixes of library code. They are full paths, as a user's folder could also be named "keras"."""


def op_types(graph: tf.Graph | None) -> set[str]:
    """The types of op in a graph and in the functions that it calls."""
    if graph is None:
        return set()
    return {op.type for op in graph.get_operations()} | nested_op_types(graph)


def nested_op_types(graph: tf.Graph) -> set[str]:
    """The types of op in the graph's functions alone, such as the bodies of its loops."""
    return {node.op for function in graph.as_graph_def().library.function for node in function.node_def}


def only_reads(graph: tf.Graph) -> bool:
    """Whether the graph has no side effects, so that concurrent runs cannot affect each other."""
    return not any(kind in PYTHON or graph.op_def_for_type(kind).is_stateful for kind in op_types(graph) - _HARMLESS)


def variables(graph: tf.Graph | None) -> list[tf.Variable]:
    """The variables in order of first use. `graph.variables` is unordered, and lists a replica's copies."""
    if graph is None:
        return []
    return unique(variable for variable, _ in _captured(graph))


def written_variables(graph: tf.Graph) -> list[tf.Variable]:
    """The variables that the graph may write."""
    return unique(variable for variable, handle in _captured(graph) if may_write(handle))


def _captured(graph: tf.Graph) -> list[tuple[tf.Variable, tf.Tensor]]:
    """Each variable with its handle inside the graph. A mirrored one comes once for each copy."""
    by_handle: dict[int, tf.Variable] = {}
    for used in graph.variables:
        variable = internals.whole_variable(used)
        by_handle |= {id(handle): variable for handle in internals.handles(variable)}
    return [(by_handle[id(outer)], inner) for outer, inner in graph.captures if id(outer) in by_handle]


def handle_behind(reading: tf.Tensor) -> tf.Tensor:
    """The resource handle that a tensor was read from."""
    while reading.dtype != tf.resource:
        reading = reading.op.inputs[0]
    return reading


def may_write(handle: tf.Tensor, but_not: Container[tf.Operation] = ()) -> bool:
    for op in handle.consumers():
        if op in but_not:
            continue
        places = {index for index, tensor in enumerate(op.inputs) if tensor is handle}
        if op.type in _FORWARDS:
            if may_write(op.outputs[0]):
                return True
        elif op.type not in _READS and not places <= set(internals.read_only_inputs(op)):
            return True
    return False


def ancestors(tensors: Iterable[tf.Tensor], stop: Container[str] = ()) -> dict[int, tf.Tensor]:
    """The tensors and all that they are computed from, by id. It does not look past an op of a type in `stop`."""
    found, pending = {}, list(tensors)
    while pending:
        tensor = pending.pop()
        if id(tensor) not in found:
            found[id(tensor)] = tensor
            if tensor.op.type not in stop:
                pending += tensor.op.inputs
    return found


def users_line(op: tf.Operation) -> str:
    """Where the user's code made an op, as " at file:line", or "" where TensorFlow kept no record."""
    found = ""
    inside_loss = False
    for frame in op.traceback or ():
        inside_loss |= frame.filename.startswith(_PACKAGE)
        if inside_loss and not frame.filename.startswith(LIBRARIES):
            found = f" at {frame.filename}:{frame.lineno}"
    return found


def named(types: set[str], graph: tf.Graph) -> str:
    """Lists the op types for a message, each with the user's line that made it."""
    first = {op.type: op for op in reversed(graph.get_operations())}
    return ", ".join(kind + (users_line(first[kind]) if kind in first else "") for kind in sorted(types))


def signature(graph: tf.Graph) -> tuple[bytes, Hashable]:
    """A fingerprint, equal for two traces only if they compute the same thing from the same variables."""
    definition = graph.as_graph_def()
    # Inner functions' names hold a process-wide counter, so replace each name with its rank.
    functions = sorted(definition.library.function, key=lambda f: (len(f.signature.name), f.signature.name))
    text = b"".join(part.SerializeToString(deterministic=True) for part in [*definition.node, *functions])
    for rank, function in reversed(list(enumerate(functions))):
        text = text.replace(function.signature.name.encode(), b"<%d>" % rank)
    return hashlib.sha256(text).digest(), tuple(tensor.ref() for tensor in graph.external_captures)
