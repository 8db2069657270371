"""Records what the first trace called, read and drew, for the checks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import internals, patching, seeds
from trainer.backend.subclassing import is_stock
from trainer.backend.variables import unique
from trainer.checks import python_state
from trainer.model.built import Built

PER_EXAMPLE_FORM = (
    'Return a value for each example, as keras.losses.mean_squared_error(y, prediction) and reduction="none" do, '
    "or Weighted(values, mask)."
)


@attrs.define(eq=False)
class Seen:
    calls: list[tuple[Any, Any, Any]] = attrs.Factory(list)
    """Each call of a model's layer: the layer, the `training` that it got, and its output."""
    layers: list[keras.Layer] = attrs.Factory(list)
    """Every layer that was called, also one that is in none of the models."""
    penalties: list[Any] = attrs.Factory(list)
    """Every term that a read of `model.losses` returned."""
    added: list[tuple[Any, Any]] = attrs.Factory(list)
    """Each `add_loss` term, with its layer."""
    assigned: list[tuple[str, Any]] = attrs.Factory(list)
    """Each value given to a variable of a metric, with the metric's name."""
    running: list[Any] = attrs.Factory(list)
    """The results that the code read from metrics."""
    probabilities: list[Any] = attrs.Factory(list)
    """The predictions passed to cross-entropies with from_logits=False."""
    zeroed: list[Any] = attrs.Factory(list)
    """The results of Keras loss objects with `ignore_class`. Unlike the loss functions' results, they have no mask."""
    attributes_read: set[str] = attrs.Factory(set)
    attributes_changed: list[str] = attrs.Factory(list)
    """Python attributes of the module and of the user's layers, as "owner.name"."""
    moved_python_random: bool = False
    """Whether Python's or NumPy's RNG advanced. New layers and input threads advance them too."""


class Watcher:
    """Wrap a trace in `with watcher():`. `seen` then describes that trace."""

    def __init__(self, built: Built) -> None:
        self._built = built
        self.seen = Seen()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self.seen = Seen()
        position, before = seeds.fingerprint(), self.running_values()
        with contextlib.ExitStack() as stack:
            for patch in (*self._on_classes(), *self._on_layers(), *self._on_metrics()):
                stack.enter_context(patch)
            yield
        self.seen.moved_python_random = seeds.fingerprint() != position
        after = self.running_values()
        self.seen.attributes_changed = [name for name, value in after.items() if before.get(name, value) != value]

    def running_values(self) -> dict[str, Any]:
        layers = [layer for layer in self._built.layers if not is_stock(layer)]
        return python_state.running_values({"module": self._built.module} | {layer.name: layer for layer in layers})

    def _on_classes(self) -> Iterator[contextlib.AbstractContextManager]:
        def on_call(call: Callable, layer: Any, *arguments: Any, **options: Any) -> Any:
            self.seen.layers.append(layer)
            return call(layer, *arguments, **options)

        def on_losses(losses: Callable, layer: Any) -> Any:
            penalties = losses(layer)
            self.seen.penalties += penalties
            return penalties

        def on_add_loss(add_loss: Callable, layer: Any, loss: Any) -> None:
            if id(layer) in own_layers:
                self.seen.added += [(layer, term) for term in tf.nest.flatten(loss)]
            add_loss(layer, loss)

        def on_loss_object(call: Callable, loss: Any, /, *arguments: Any, **options: Any) -> Any:
            values = call(loss, *arguments, **options)
            can_ignore = type(loss) is keras.losses.SparseCategoricalCrossentropy
            if can_ignore and values.shape.rank and loss.get_config().get("ignore_class") is not None:
                self.seen.zeroed.append(values)
            return values

        own_layers = set(map(id, self._built.layers))
        yield patching.wrapped(keras.Layer, "__call__", on_call)
        yield patching.wrapped(keras.Layer, "add_loss", on_add_loss)
        yield patching.wrapped(keras.Loss, "__call__", on_loss_object)
        yield internals.probabilities_noted(self.seen.probabilities)
        yield patching.wrapped(keras.Layer, "losses", on_losses)
        yield python_state.reads_noted(self._built.module, self.seen.attributes_read)
        if self._built.hardware.replicas > 1 and not self._built.traits.takes_own_steps:
            yield patching.wrapped(tf.nn, "compute_average_loss", _refuse_averaging)

    def _on_layers(self) -> Iterator[contextlib.AbstractContextManager]:
        def on_call(layer: Any, call: Callable, *arguments: Any, **options: Any) -> Any:
            output = call(*arguments, **options)
            self.seen.calls.append((layer, options.get("training"), output))
            return output

        for layer in self._built.layers:
            yield patching.wrapped(layer, "call", functools.partial(on_call, layer))

    def _on_metrics(self) -> Iterator[contextlib.AbstractContextManager]:
        def on_result(result: Callable) -> Any:
            found = result()
            self.seen.running += tf.nest.flatten(found)
            return found

        def on_assign(name: str, assign: Callable, value: Any) -> Any:
            self.seen.assigned.append((name, value))
            return assign(value)

        compiled = [metric for model in self._built.models.values() for metric in model.metrics]
        for metric in unique([*self._built.metrics.values(), *compiled]):
            yield patching.wrapped(metric, "result", on_result)
        for name, metric in self._built.metrics.items():
            for variable in metric.variables:
                yield patching.wrapped(variable, "assign", functools.partial(on_assign, name))


def _refuse_averaging(*arguments: Any, **options: Any) -> None:
    raise ValueError(f"The Trainer averages over replicas, so drop tf.nn.compute_average_loss. {PER_EXAMPLE_FORM}")
