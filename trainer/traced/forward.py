"""The compiled loops that train nothing: one that adds up `loss`, and one that collects outputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from trainer.backend import graphs
from trainer.backend.variables import sum_dtype
from trainer.model.built import Built
from trainer.traced import embeddings, inference_mode
from trainer.traced.blocks import Blocks, Body
from trainer.traced.first_trace import Trace
from trainer.traced.objective import Layout, Objective
from trainer.traced.replicas import Replicas, Share

_CACHED_LOOPS = 8


def evaluating(built: Built, objective: Objective, trace: Trace, layout: Layout, compile: str) -> Blocks:
    """The loop that returns a vector of sums for each batch."""
    layers = built.layers
    replicas = Replicas(built.hardware, layers, trace.written(list(built.variables().values())), trace.graph)

    def sums(share: Share) -> tf.Tensor:
        # A layer outside the models may augment on purpose, as for the two views of a contrastive loss.
        with inference_mode.by_default(only=layers):
            return replicas.if_counted(layout.vector(objective.sums(share.batch, False)), share)

    compiled = tf.function(sums, jit_compile=True, autograph=False)

    def body(shares: Share, line: tf.Tensor, xla: bool) -> tuple[list[tf.Tensor], bool]:
        with embeddings.checked(layers):
            each = replicas.each(lambda share: replicas.summed(compiled if xla else sums, share), shares)
        return [replicas.first(each)[None]], True

    record = tf.TensorSpec([1, layout.width], sum_dtype())
    return _blocks(
        built, replicas, trace, body, [record], compile, (tuple(layout.places.items()), _tensor_names(trace.sums))
    )


def predicting(built: Built, function: Callable[[Any], Any], trace: Trace, compile: str) -> Blocks:
    """The loop that returns each output of `function`, concatenated over the batches."""
    layers = built.layers
    replicas = Replicas(built.hardware, layers, graph=trace.graph)

    def call(batch: Any) -> Any:
        with inference_mode.by_default():
            return function(batch)

    compiled = tf.function(call, jit_compile=True, autograph=False)

    def body(shares: Share, line: tf.Tensor, xla: bool) -> tuple[list[tf.Tensor], bool]:
        with embeddings.checked(layers):
            each = replicas.each(lambda share: (compiled if xla else call)(share.batch), shares)
        return tf.nest.flatten(replicas.joined(each, shares)), True

    specs = []
    for output in tf.nest.flatten(trace.result):
        rank = output.shape.rank
        specs.append(tf.TensorSpec(None if rank is None else [None] * rank, output.dtype))
    return _blocks(built, replicas, trace, body, specs, compile, _tensor_names(trace.result))


def _tensor_names(results: Any) -> Hashable:
    """Part of the cache key: two functions may trace to the same graph but return different tensors of it."""
    return tuple(each.name for each in tf.nest.flatten(results) if tf.is_symbolic_tensor(each))


def _blocks(
    built: Built,
    replicas: Replicas,
    trace: Trace,
    body: Body,
    outputs: Sequence[tf.TensorSpec],
    compile: str,
    job: Hashable,
) -> Blocks:
    """Reuses a cached loop only if the code still traces to the same graph, so a changed attribute takes effect."""
    mode = "graph" if compile == "auto" else compile  # A forward pass seldom wins back the time that XLA takes.
    if trace.graph is None:
        return Blocks(built.hardware, replicas, body, outputs, mode)
    key = (job, mode, graphs.signature(trace.graph))
    blocks = built.traced.pop(key, None)
    if blocks is None:
        at_once = built.hardware.batches_at_once if graphs.only_reads(trace.graph) else 1
        blocks = Blocks(built.hardware, replicas, body, outputs, mode, at_once=at_once)
    blocks.body = body  # A new form of page must trace the current body: the cached one may read stale objects.
    built.traced[key] = blocks  # Reinserted, to keep the dict in LRU order.
    if len(built.traced) > _CACHED_LOOPS:
        del built.traced[next(iter(built.traced))]
    return blocks
