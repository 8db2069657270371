"""Warnings based on a module's first trace. A second trace or a few eager rows confirm unclear cases."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import graphs, internals, seeds
from trainer.backend.variables import Backup
from trainer.checks import loss, models, scalars
from trainer.checks.watching import Seen, Watcher
from trainer.data import Stream
from trainer.model.built import Built
from trainer.traced import first_trace
from trainer.traced.first_trace import Trace
from trainer.traced.objective import Objective
from trainer.traced.shares import cut


def messages(
    built: Built, objective: Objective, stream: Stream, trace: Trace, seen: Seen, losses: list[str]
) -> Iterator[str]:
    """`losses` are the names that optimizers minimise."""
    for op in _broadcasts(built, objective, stream, trace)[:1]:
        yield (
            f"loss() combines shapes [batch, 1] and [batch]{graphs.users_line(op)}, which broadcasts to "
            "[batch, batch] and pairs every example with every other. Give both one shape, as with x[:, 0]."
        )
    if _takes_logits_for_probabilities(built, objective, stream, seen.probabilities):
        yield (
            "A cross-entropy in loss() wants probabilities, but gets what look like logits, which it clips to the "
            "range 0 to 1. Pass from_logits=True, or end the model with a softmax or a sigmoid."
        )
    if not built.traits.loss_has_penalties:
        yield from loss.penalties(trace, seen, losses)
    yield from loss.unmasked_padding(trace, seen, list(built.models.values()), losses)
    yield from loss.never_training(seen, list(built.models.values()))
    yield from loss.running_results(trace, seen, losses)
    if trace.graph is not None and seen.moved_python_random and _traces_differ(built, objective, stream):
        yield (
            "loss() draws from np.random or random, which happens once, when it is traced, so every step gets the "
            "same numbers. Use tf.random or keras.random."
        )
    if trace.graph is not None and seen.attributes_changed:
        watcher = Watcher(built)
        with seeds.preserved():  # Trace again: an attribute set only once, like a cache, is harmless.
            first_trace.of_loss(built, objective, stream, True, False, watcher)
        for name in watcher.seen.attributes_changed:
            yield (
                f"loss() changes {name}, but Python code runs only when it is traced, and not at each step. Keep "
                "it in a tf.Variable made in build(), use a Scheduled for the step, or return it to be reported."
            )
    yield from models.unused_precision(built)
    yield from models.late_regularizers(built)
    if built.hardware.replicas > 1:
        yield from loss.overwritten_metrics(seen)


def _broadcasts(built: Built, objective: Objective, stream: Stream, trace: Trace) -> list[tf.Operation]:
    """Confirms suspect broadcasts on a doubled batch, as another axis may match the batch size by chance."""
    if not (ops := loss.broadcasts(trace)):
        return []

    def with_twice_the_rows(batch: Any) -> Any:
        batch = scalars.joined(batch, batch)
        objective.values(batch, True)
        return batch

    try:
        with seeds.preserved():
            again = first_trace.run(built, with_twice_the_rows, stream, eager=False)
    except (TypeError, ValueError):  # The model has a fixed batch size.
        return ops
    return loss.broadcasts(Trace(batch=again.result, graph=again.graph))


def _takes_logits_for_probabilities(built: Built, objective: Objective, stream: Stream, given: list[Any]) -> bool:
    if any(map(loss.are_logits, given)):
        return True
    if all(not tf.is_symbolic_tensor(each) or loss.maker_of(each) in ("Sigmoid", "Softmax") for each in given):
        return False
    given, batch = [], cut(stream.peek(), 0, 8)
    with (
        contextlib.suppress(ValueError, tf.errors.InvalidArgumentError),  # The model has a fixed batch size.
        seeds.preserved(),
        Backup(built.variables().values()),
        internals.probabilities_noted(given),
    ):
        objective.values(batch, True)
    return any(loss.are_logits(each) for each in given if not tf.is_symbolic_tensor(each))


def _traces_differ(built: Built, objective: Objective, stream: Stream) -> bool:
    with seeds.preserved():
        traces = [first_trace.of_loss(built, objective, stream, True, False) for _ in range(2)]
    first, second = (graphs.signature(trace.graph)[0] for trace in traces)
    return first != second
