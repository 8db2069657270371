"""Traces the user's code once before any step. This builds layers, but consumes no batch and changes no state."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import graphs, patching, seeds, sum_internals
from trainer.backend.variables import Backup, copies, raw
from trainer.data import Stream, advice
from trainer.model import inventory
from trainer.model.built import Built
from trainer.traced import gathering
from trainer.traced.objective import Objective, Sums
from trainer.traced.replicas import Replicas, Share

Watcher = Callable[[], contextlib.AbstractContextManager]
"""Makes a context that wraps each attempt at the trace, so that checks can observe the user's code."""


@attrs.define(eq=False)
class Trace:
    result: Any = None
    """What the code returned. Only shapes and types can be read from it."""
    batch: Any = None
    sums: Sums = attrs.Factory(dict)
    graph: tf.Graph | None = None
    """None under compile="eager"."""
    metrics: dict[str, keras.Metric] = attrs.Factory(dict)
    """The module's metrics that the code updated."""
    gathered: list[tf.Tensor] = attrs.Factory(list)
    """What the code got from the replica context's `all_gather`."""
    adds_penalties: bool = False
    """Whether `loss` adds all of a model's `losses` itself."""

    def written(self, variables: list[Any]) -> list[Any]:
        """Those of the variables that the code may change."""
        if self.graph is None:
            return [variable for variable in variables if not variable.trainable]
        written = copies(graphs.written_variables(self.graph))
        return [variable for variable in variables if id(raw(variable)) in written]


def of_loss(
    built: Built,
    objective: Objective,
    stream: Stream,
    training: bool,
    eager: bool,
    watcher: Watcher = contextlib.nullcontext,
) -> Trace:
    def loss(batch: Any) -> tuple[dict[str, Any], Sums]:
        values = objective.values(batch, training)
        return values, objective.reduce(values, batch, training)

    def can_be_traced(change: Callable[[Any], Any] = lambda batch: batch) -> bool:
        try:
            run(built, lambda batch: loss(change(batch)), stream, eager)
        except Exception:
            return False
        return True

    objective.narrowing.settle(stream.spec, can_be_traced)
    known_metrics = set(built.metrics)
    try:
        trace = run(built, loss, stream, eager, watcher)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
        for note in advice(stream, "The dataset"):
            if _is_about_lost_shapes(error, stream) or can_be_traced(_as_one_row):
                error.add_note(note)
        raise
    if set(built.metrics) != known_metrics:  # A layer made one as it was built.
        trace = run(built, loss, stream, eager, watcher)
    trace.result, trace.sums = trace.result
    trace.adds_penalties = bool(objective.penalties.added_by_hand)
    own = inventory.members(built.module, keras.Metric)
    for name in trace.result.keys() & trace.metrics.keys() - own.keys():
        trace.metrics = {f"model/{key}" if key == name else key: metric for key, metric in trace.metrics.items()}
    return trace


def _is_about_lost_shapes(error: Exception, stream: Stream) -> bool:
    is_lost = any(spec.shape.rank is None for spec in tf.nest.flatten(stream.spec))
    return is_lost and re.search("unknown|rank|None", str(error)) is not None


def _as_one_row(example: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: leaf[None], example)


def run(
    built: Built, function: Callable[[Any], Any], stream: Stream, eager: bool, watcher: Watcher = contextlib.nullcontext
) -> Trace:
    trace = Trace()
    replicas = Replicas(built.hardware, built.layers)

    def on_replica(share: Share) -> None:
        trace.batch = share.batch
        with gathering.noted(trace.gathered):
            trace.result = function(share.batch)

    def forward(batch: Any) -> None:
        in_order = sum_internals.in_written_order()  # Later traces reuse those of the user's own tf.functions.
        with seeds.lock, in_order, watcher(), _noting_updates(built.metrics, trace.metrics):
            replicas.each(on_replica, replicas.distribute(replicas.shares(batch)))

    def make_graph() -> tf.Graph:
        return tf.function(forward, autograph=False).get_concrete_function(stream.spec).graph

    if eager:
        batch = stream.peek()
        with built.hardware.scope(), _undone(built), tf.summary.record_if(False):
            forward(batch)
        return trace
    with built.hardware.scope():
        try:
            trace.graph = make_graph()
        except Exception as error:
            trace.graph = _with_autograph(built, make_graph, error)
    return trace


def _with_autograph(built: Built, make_graph: Callable[[], tf.Graph], first_error: Exception) -> tf.Graph:
    """Retries with AutoGraph, for code that branches or loops on tensors. On failure, raises the relevant error."""
    built.autograph = True
    try:
        return make_graph()
    except Exception as second_error:
        built.autograph = False
        branched = isinstance(first_error, tf.errors.OperatorNotAllowedInGraphError)
        error = second_error if branched else first_error
    raise _explained(error, built) from None


def _explained(error: Exception, built: Built) -> Exception:
    text = str(error)
    if "no attribute 'numpy'" in text or "to a numpy array" in text:
        return TypeError(
            "loss() is traced, so its tensors have no values yet for .numpy() or NumPy to read. Use tf or keras.ops "
            'functions, return what you want to see in the dict, or debug with Trainer(compile="eager").'
        ).with_traceback(error.__traceback__)
    is_mixed = any(layer.compute_dtype != layer.variable_dtype for layer in built.layers)
    if is_mixed and "float16" in text and "float32" in text:
        error.add_note('Under mixed precision a model\'s output is 16-bit. Give its last layer dtype="float32".')
    if "singleton tf.Variable" in text or "create variables on non-first call" in text:
        error.add_note("Make layers, metrics and variables in build(), and only use them in loss().")
    if "is out of scope" in text:
        error.add_note("A tensor from one call of loss() cannot be kept for the next. Assign it to a tf.Variable.")
    return error


@contextlib.contextmanager
def _undone(built: Built) -> Iterator[None]:
    """Rolls back what an eager call changed, including the variables that it created."""
    with contextlib.ExitStack() as stack:

        def remember(create: Callable, **options: Any) -> Any:
            variable = create(**options)
            stack.enter_context(Backup([variable]))
            return variable

        stack.enter_context(Backup(built.variables().values()))
        with tf.variable_creator_scope(remember):
            yield


@contextlib.contextmanager
def _noting_updates(metrics: dict[str, keras.Metric], updated: dict[str, keras.Metric]) -> Iterator[None]:
    def on_update(name: str, update: Callable, *arguments: Any, **options: Any) -> Any:
        updated[name] = metrics[name]
        return update(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for name, metric in metrics.items():
            stack.enter_context(patching.wrapped(metric, "update_state", functools.partial(on_update, name)))
        yield
