"""Fixes the order of floating-point sums, so that a graph's results are bitwise reproducible.

TensorFlow's AddN starts from the first term that no other op is still reading, which depends on how its threads run.
Gradients and replicas are summed by AddN, and the graph optimizer turns `a + b + c` into it. XLA has no such race.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from trainer.backend import internals, patching

_ALREADY_REWRITTEN = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"  # Grappler skips ops with this attribute.


@contextlib.contextmanager
def in_written_order() -> Iterator[None]:
    """Makes the sums traced in this context add their terms in the order written."""
    with patching.wrapped(gen_math_ops, "add_v2", _add_two), patching.wrapped(gen_math_ops, "add_n", _add_many):
        yield


def patches_are_reached() -> bool:
    """Whether TensorFlow's public sums still call the two functions that are patched."""
    calls: list[Callable] = []

    def note(add: Callable, *arguments: Any, **options: Any) -> Any:
        calls.append(add)
        return add(*arguments, **options)

    with patching.wrapped(gen_math_ops, "add_v2", note), patching.wrapped(gen_math_ops, "add_n", note):
        tf.add_n([tf.ones(1) + 1, tf.ones(1)])
    return len(calls) == 2


def _is_tracing_a_graph() -> bool:
    return tf.inside_function() and not tf.executing_eagerly() and not internals.is_tracing_for_xla()


def _add_two(add: Callable, *arguments: Any, **options: Any) -> Any:
    total = add(*arguments, **options)
    if _is_tracing_a_graph() and tf.is_symbolic_tensor(total):
        total.op._set_attr(_ALREADY_REWRITTEN, tf.compat.v1.AttrValue(b=True))
    return total


def _add_many(add: Callable, inputs: Sequence[Any], name: str | None = None) -> Any:
    are_rounded = all(isinstance(term, tf.Tensor) and term.dtype.is_floating for term in inputs)
    if len(inputs) < 2 or not are_rounded or not _is_tracing_a_graph():
        return add(inputs, name=name)
    shape = functools.reduce(tf.TensorShape.merge_with, [term.shape for term in inputs])  # AddN does not broadcast.
    is_one_row = shape.rank == 2 and shape[0] == 1
    total = inputs[0]
    for term in inputs[1:]:
        # With oneDNN, Grappler mistakes a one-row AddV2 operand for a bias, and fuses it into a kernel that rejects it.
        # A two-term AddN is safe, as its order cannot change the result.
        total = _add_two(add, [total, term]) if is_one_row else gen_math_ops.add_v2(total, term)
    total.set_shape(shape)
    return total
