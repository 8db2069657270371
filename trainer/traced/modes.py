"""The rule behind compile="auto". It looks at ops and devices, never at timings, so that runs are reproducible."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.backend import graphs
from trainer.backend.hardware import Hardware

# XLA has kernels for these, but drops their effect, ignores their seed, or gives shapes that depend on values.
_CHANGED_BY_XLA = graphs.UNSAVED_RANDOM | {"Assert", "CheckNumerics", "PrintV2", "Where", "Unique", "UniqueV2"}
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv")
_SLOW_BESIDE_CONVOLUTIONS = ("Conv3D", "DepthwiseConv", "MaxPool")
_MOST_CHANNELS = 64  # With more, TensorFlow's own kernels win.


def prefers_xla(hardware: Hardware, traces: Sequence[tf.Graph | None], has_branches: bool) -> bool:
    if hardware.strategy is not None:
        return False
    for graph in traces:
        if graphs.op_types(graph) & (_CHANGED_BY_XLA | graphs.PYTHON):
            return False
        if not may_loop_under_xla(hardware, [graph]) and (has_branches or not _convolutions_gain(graph)):
            return False
    return True


def may_loop_under_xla(hardware: Hardware, traces: Sequence[tf.Graph | None]) -> bool:
    """XLA for a CPU makes a convolution's gradient up to twenty times slower inside a loop or a branch."""
    if not hardware.convolves_slowly_under_xla:
        return True
    return not any(op.startswith(_CONVOLUTIONS) for graph in traces for op in graphs.op_types(graph))


def _convolutions_gain(graph: tf.Graph) -> bool:
    """Whether XLA, compiling one step at a time, beats TensorFlow's CPU kernels on this graph's convolutions."""
    if any(op.startswith(_SLOW_BESIDE_CONVOLUTIONS) for op in graphs.op_types(graph)):
        return False
    if any(op.startswith(_CONVOLUTIONS) for op in graphs.nested_op_types(graph)):
        return False
    kernels = [op.inputs[1].shape for op in graph.get_operations() if op.type in ("Conv2D", "Conv2DBackpropInput")]
    return all(kernel.is_fully_defined() and max(kernel[2:]) <= _MOST_CHANNELS for kernel in kernels)
