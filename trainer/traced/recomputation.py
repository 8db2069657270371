"""Gradient checkpointing: a layer's activations are dropped after the forward pass, and computed again later.

The second pass must repeat the first, so the variables that have changed in between (dropout's seeds, batch statistics)
are rewound for it, and its own effects are discarded.
"""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from trainer.backend import graphs, internals, patching, random_internals, seeds, tape_internals
from trainer.backend.variables import Backup, raw, unique
from trainer.model import inventory

_Layer = TypeVar("_Layer", bound=keras.Layer)
_serial_numbers = itertools.count()
_WRITES = [name for name in dir(tf.Variable) if name.startswith(("assign", "scatter_"))]


def recomputed(layer: _Layer) -> _Layer:
    """Returns the layer, whose activations are now computed again in the backward pass instead of being kept.

    That saves memory for one more forward pass. Gradients, dropout, statistics and saved files are unchanged.

    Example: `x = recomputed(TransformerBlock(width))(x)`
    """
    if not isinstance(layer, keras.Layer):
        raise TypeError(f"recomputed takes a Keras layer or model, as in recomputed(Block())(x); got {layer!r}.")
    call = layer.call
    if getattr(call, "is_recomputed", False):
        return layer
    # For unseeded random ops outside the Trainer. Seeding it from the global RNG would change later layers' weights.
    spare_seeds = keras.random.SeedGenerator(hash((random.getstate()[1], next(_serial_numbers))) % 2**31, "recomputed")
    calls = itertools.count()

    @functools.wraps(call)
    def recomputing(*arguments: Any, **options: Any) -> Any:
        layers = internals.all_layers(layer)
        if next(calls) == 0 and not all(each.built for each in layers[1:]):  # Its variables are yet to be made.
            return call(*arguments, **options)
        return _recompute(call, arguments, options, layers, spare_seeds)

    vars(recomputing)["is_recomputed"] = True
    vars(layer)["call"] = recomputing
    return layer


def in_place_of_remat(models: Sequence[keras.Model]) -> contextlib.AbstractContextManager:
    """Replaces Keras's and TensorFlow's recomputation, which draws different dropout masks in the second pass."""

    def recompute(function: Callable, arguments: tuple, options: dict) -> Any:
        owner = tape_internals.layer_behind(function)
        roots = models if owner is None else [owner]
        layers = unique(layer for root in roots for layer in internals.all_layers(root))
        return _recompute(function, arguments, options, layers)

    return tape_internals.in_place_of_recompute_grad(recompute)


def _recompute(function: Callable, arguments: tuple, options: dict, layers: list[Any], spare_seeds: Any = None) -> Any:
    if not tape_internals.is_recording():
        return function(*arguments, **options)
    return _Call(function, (arguments, options), layers, spare_seeds).forward()


class _Call:
    """One call of a recomputed function, which a tape sees as one op."""

    def __init__(self, function: Callable, given: tuple, layers: list[Any], spare_seeds: Any) -> None:
        self._function, self._given, self._layers = function, given, layers
        self._leaves = tf.nest.flatten(given, expand_composites=True)
        self._inputs = unique(leaf for leaf in self._leaves if isinstance(leaf, tf.Tensor))
        self._masks = [internals.mask_of(tensor) for tensor in self._inputs]  # Attention strips its inputs' masks.
        self._held = self._held_tensors()
        self._state = tape_internals.call_state()
        generator = self._state["global_seed_generator"] = self._state["global_seed_generator"] or spare_seeds
        self._same_draws = seeds.bookmark() if tf.executing_eagerly() else contextlib.nullcontext
        self._snapshots: dict[int, _Snapshot] = {}
        self._take_snapshots([layers, generator])
        self._run_again = patching.carried(self._run)

    def forward(self) -> Any:
        with self._noting_outside_state():
            (outputs, results), self._weights = tape_internals.unrecorded(lambda: self._run(self._given, is_first=True))
        sources = _floats(unique([*self._inputs, *self._held.values()]))
        # The tape needs each new tensor once. It already knows one that is only passed through.
        places = {id(tensor): place for place, tensor in enumerate(results)}
        for source in sources:
            places.pop(id(source), None)
        self._places = list(places.values())
        readings = [tf.convert_to_tensor(weight) for weight in self._weights]
        tape_internals.record_operation([results[place] for place in self._places], sources + readings, self._backward)
        return outputs

    def _take_snapshots(self, holder: Any) -> None:
        with tape_internals.without_autocast():
            variables = map(raw, inventory.variables_under(holder, set()))
            new = [each for each in variables if id(each) not in self._snapshots]
            self._snapshots |= tape_internals.unrecorded(lambda: {id(each): _Snapshot(each) for each in new})[0]

    @contextlib.contextmanager
    def _noting_outside_state(self) -> Iterator[None]:
        """Snapshots other state before its first write: via a closure, a layer may use any RNG or variable."""
        outermost = tf.init_scope if tf.executing_eagerly() else tf.compat.v1.get_default_graph().as_default

        def noting(write: Callable, holder: Any, *arguments: Any, **options: Any) -> Any:
            with outermost():  # The write may be in a branch or a loop.
                self._take_snapshots(holder)
            return write(holder, *arguments, **options)

        kinds = {type(each.variable) for each in self._snapshots.values()}  # Plain ones, or the strategy's.
        writes = [(keras.Variable, "assign"), (tf.random.Generator, "skip"), *itertools.product(kinds, _WRITES)]
        with contextlib.ExitStack() as stack:
            for owner, name in writes:
                stack.enter_context(patching.wrapped(owner, name, noting))
            yield

    def _backward(self, *upstream: Any) -> list[Any]:
        gradients = [None if each is None else tf.convert_to_tensor(each) for each in upstream]
        copies = dict(zip(map(id, self._inputs), _after(gradients, self._inputs), strict=True))
        for copy, mask in zip(copies.values(), self._masks, strict=True):
            if mask is not None:
                tape_internals.set_mask(copy, mask)
        leaves = [copies.get(id(leaf), leaf) for leaf in self._leaves]
        given = tf.nest.pack_sequence_as(self._given, leaves, expand_composites=True)
        held = [tensor for tensor in self._held.values() if id(tensor) not in copies]
        sources = _floats(unique([*copies.values(), *held]))
        with self._rewound(copies), self._same_draws():
            with tf.GradientTape() as tape:
                tape.watch(sources)
                _, results = self._run_again(given, is_first=False)
            return tape.gradient([results[place] for place in self._places], sources + self._weights, gradients)

    def _run(self, given: tuple, is_first: bool) -> tuple[Any, list[tf.Tensor]]:
        """Returns the outputs, and every tensor that a loss may depend on: outputs, `add_loss` terms, attributes."""
        added = []

        def add_loss(add: Callable, layer: Any, loss: Any) -> None:
            added.append(loss)
            if is_first:
                add(layer, loss)

        before = self._held_tensors()
        with (
            tape_internals.under_call_state(self._state),
            random_internals.stateless_ops(),
            patching.wrapped(keras.Layer, "add_loss", add_loss),
        ):
            outputs = self._function(*given[0], **given[1])
        kept = [tensor for key, tensor in self._held_tensors().items() if tensor is not before.get(key)]
        results = _floats(tf.nest.flatten([outputs, added, kept], expand_composites=True))
        return outputs, results + [logits for tensor in results for logits in tape_internals.logits_of(tensor)]

    def _held_tensors(self) -> dict[tuple[int, str], tf.Tensor]:
        """The attributes of the layers that are tensors, by the layer's position and their name."""
        return {
            (index, name): value
            for index, layer in enumerate(self._layers)
            for name, value in sorted(vars(layer).items())
            if isinstance(value, tf.Tensor)
        }

    @contextlib.contextmanager
    def _rewound(self, copies: dict[int, tf.Tensor]) -> Iterator[None]:
        changed = [snapshot for snapshot in self._snapshots.values() if snapshot.may_have_changed()]
        present, held = Backup(snapshot.variable for snapshot in changed), self._held_tensors()
        for snapshot in changed:
            snapshot.variable.assign(snapshot.value)
        self._hold({key: copies.get(id(tensor), tensor) for key, tensor in self._held.items()})
        try:
            yield
        finally:
            self._hold(held)
            present.restore()

    def _hold(self, tensors: dict[tuple[int, str], tf.Tensor]) -> None:
        for (index, name), tensor in tensors.items():
            vars(self._layers[index])[name] = tensor


class _Snapshot:
    """A variable's value before the first pass. In a graph, the read is pruned if it is never used."""

    def __init__(self, variable: tf.Variable) -> None:
        self.variable, self.value = variable, tf.convert_to_tensor(variable)
        self._handle = graphs.handle_behind(self.value) if tf.is_symbolic_tensor(self.value) else None
        self._earlier_ops = set() if self._handle is None else set(self._handle.consumers())

    def may_have_changed(self) -> bool:
        if self._handle is not None:
            return graphs.may_write(self._handle, but_not=self._earlier_ops)
        now = tf.convert_to_tensor(self.variable)
        return now.shape != self.value.shape or not tf.reduce_all(now == self.value)


def _floats(values: Sequence[Any]) -> list[tf.Tensor]:
    tensors = [each for each in values if isinstance(each, tf.Tensor)]
    return [each for each in tensors if each.dtype.is_floating or each.dtype.is_complex]


def _after(gradients: list[Any], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Copies that depend on the gradients, so that the recomputation is not merged with the forward pass or run early.

    XLA ignores control dependencies, so each float tensor gets a zero added that cannot be constant-folded.
    """
    if tf.executing_eagerly():
        return [tf.identity(tensor) for tensor in tensors]
    first = next(gradient for gradient in gradients if gradient is not None)
    sample = tf.reduce_sum(tf.math.real(tf.reshape(first, [-1])[:1]))
    zero = tf.stop_gradient(tf.where(tf.math.is_nan(sample), sample, tf.zeros_like(sample)))
    return [each + tf.cast(zero, each.dtype) if each.dtype.is_floating else tf.identity(each) for each in tensors]
