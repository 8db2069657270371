"""Errors for a module with missing or colliding names, or with variables that cannot be trained or mirrored."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer import scheduled
from trainer.backend import graphs
from trainer.backend.variables import copies, is_seed, raw, unique
from trainer.checks.watching import Seen
from trainer.data import Stream
from trainer.messages import nearest, warn
from trainer.model.built import Built
from trainer.traced import first_trace
from trainer.traced.objective import Objective
from trainer.traits import Traits

_RESERVED = ("learning_rate", "gradient_norm")


def check_losses(returned: Sequence[str], losses: Iterable[str]) -> None:
    for loss in losses:
        if loss not in returned:
            near = nearest(loss, returned)
            hint = f"It returned {list(returned)}." if near is None else f"Is it {near!r}?"
            raise ValueError(f'loss() returned no "{loss}", the value to minimise. Add that key to its dict. {hint}')


def check_names(
    returned: Sequence[str], metrics: Iterable[str], scheduled: Iterable[str], splits: Iterable[str]
) -> None:
    prefixes = ("val_", *(f"{split}_" for split in splits))
    for name in [*returned, *metrics, *scheduled]:
        if name.startswith(prefixes) or name.partition("/")[0] in _RESERVED:
            raise ValueError(f"The name {name!r} is taken by what the Trainer reports. Choose another.")
    for name in metrics:
        if name in returned:
            raise ValueError(f"The metric {name!r} is reported by itself. Only update it in loss(), and drop that key.")
    for name in scheduled:
        if name in returned:
            raise ValueError(f"The Scheduled value {name!r} is reported by itself. Drop that key from loss().")


def check_placement(built: Built, trace: first_trace.Trace) -> None:
    """Refuses variables made outside `build`, which are not mirrored to the replicas."""
    if built.hardware.strategy is None:
        return
    needed = [*built.weights, *(variable for metric in trace.metrics.values() for variable in metric.variables)]
    used = copies(graphs.variables(trace.graph))
    needed += [variable for variable in built.variables().values() if is_seed(variable) and id(raw(variable)) in used]
    check_mirrored(built, needed)


def check_mirrored(built: Built, variables: list[Any]) -> None:
    strategy = built.hardware.strategy
    for variable in variables:
        if strategy is not None and not strategy.extended.variable_created_in_scope(raw(variable)):
            raise ValueError(
                f"{getattr(variable, 'path', variable.name)} was made outside build(), so it is not on the "
                f"{built.hardware}. Make models, metrics, variables and seed generators inside build()."
            )


def check_recurrent_state(built: Built) -> None:
    for layer in built.layers:
        if isinstance(layer, keras.layers.RNN) and layer.stateful and built.hardware.replicas > 1:
            raise ValueError(
                f"{layer.name} is stateful, so it keeps a state for each row of a batch, which cannot be split over "
                f"the {built.hardware}. Use devices=1, or drop stateful=True and train on longer windows."
            )


def check_scheduled(built: Built, graph: tf.Graph | None) -> None:
    known = copies(each.variable for each in built.scheduled.values())
    for variable in graphs.variables(graph):
        if scheduled.VARIABLE_NAME in variable.name and id(variable) not in known:
            raise ValueError(
                "A Scheduled is in use that is no attribute of the module, so nothing would set it. "
                "Keep it as one in build(): self.beta = Scheduled(...)."
            )


def check_untrained_weights(
    built: Built, objective: Objective, stream: Stream, trace: first_trace.Trace, seen: Seen, losses: list[str]
) -> None:
    """Refuses trainable weights that the loss depends on but that no optimizer would train."""
    # A frozen layer's weights are still trainable to TensorFlow.
    held = [weight for layer in unique(seen.layers) for weight in layer.weights]
    held += built.variables().values()
    known = copies([*built.weights, *(variable for variable in held if not variable.trainable)])
    suspects = [
        variable for variable in graphs.variables(trace.graph) if variable.trainable and id(variable) not in known
    ]
    if trace.graph is not None and not suspects:
        return

    def reached(batch: Any) -> list[tf.Variable]:
        with tf.GradientTape() as tape:
            sums = objective.sums(batch, True)
        strays = [variable for variable in tape.watched_variables() if id(variable) not in known]
        gradients = tape.gradient([term.total for name in losses for term in sums[name]], strays)
        return [stray for stray, gradient in zip(strays, gradients, strict=True) if gradient is not None]

    strays = first_trace.run(built, reached, stream, eager=trace.graph is None).result
    if strays:
        listed = ", ".join(f"{variable.name.split(':')[0]} {variable.shape}" for variable in strays[:4])
        message = (
            f"loss() uses trainable weights that are not in what build() returned, so they would never be trained: "
            f"{listed}. Put them in the model, return a dict of models, or set trainable = False."
        )
        if not isinstance(built.module, Traits):
            raise ValueError(message)
        warn(message)  # Keras does not train them either, and scripts with a perceptual loss rely on that.
