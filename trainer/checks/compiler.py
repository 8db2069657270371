"""Finds the inputs and ops that XLA cannot compile."""

from collections.abc import Iterator

import tensorflow as tf

from trainer.backend import graphs, internals
from trainer.data import Stream

_STRUCTURE = {"Placeholder", "_Arg", "_Retval"}


def input_problems(name: str, stream: Stream) -> Iterator[str]:
    for spec in tf.nest.flatten(stream.spec):
        if isinstance(spec, tf.SparseTensorSpec | tf.RaggedTensorSpec):
            kind = "sparse" if isinstance(spec, tf.SparseTensorSpec) else "ragged"
            yield f"{name} has a {kind} tensor, which XLA cannot take. Pad it to a dense one of fixed shape."
        elif spec.dtype == tf.string:
            yield f"{name} has a string tensor, which XLA cannot take. Turn text into numbers in the dataset."
        elif spec.shape.rank is None or not spec.shape[1:].is_fully_defined():
            yield f"{name} has the shape {spec.shape}, and each new size would recompile. Pad to a fixed shape."


def uneven_batches(stream: Stream, replicas: int) -> Iterator[str]:
    """On a TPU an uneven batch runs as slowly as the next size that divides, and takes twice as long to compile."""
    size = stream.batch_size
    if size and size % replicas:
        yield f"The batch size {size} does not divide by {replicas} replicas. Use {(size // replicas + 1) * replicas}."


def missing_kernels(graph: tf.Graph | None) -> Iterator[str]:
    """XLA for a CPU stands in for the TPU's compiler, with which it shares its front end."""
    ops = {op for op in graphs.op_types(graph) - _STRUCTURE if not internals.has_xla_kernel(op)}
    if ops:
        yield f"XLA cannot compile {graphs.named(ops, graph)}. Move that into the dataset, or use other ops."


def reason(message: str) -> str:
    """The cause, without the stack traces and the advice for compiler developers that TensorFlow wraps it in."""
    lines = (line for line in message.splitlines() if line and not line[0].isspace())
    noise = ("Detected at", "Stack trace", "File ", "tf2xla", "Function call stack")
    return next((line for line in lines if not line.startswith(noise)), message)[:400]
