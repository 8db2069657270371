"""Warns of trainable weights that never change, from a missing or zero gradient or an update lost to rounding."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import keras
import numpy as np
import tensorflow as tf

from trainer.backend import internals, optimizer_internals
from trainer.backend.subclassing import is_stock
from trainer.backend.variables import read
from trainer.messages import warn
from trainer.model.built import Built
from trainer.model.optimizers import Group

_LEAST_STEPS = 8  # Behind zero-initialized layers, a weight gets its first gradient only after a few steps.
_PATIENCE = 1000  # A longer run gets its warning after this many steps, not at its end.
_MOST_NAMED = 4


@attrs.define(eq=False)
class _Suspect:
    """Weights that are judged together: all is well if any of them moves."""

    weights: list[keras.Variable]
    group: int
    checksum: str
    steps: int = 0
    """The number of steps that should have changed these weights."""


class UnmovedWeights:
    """Keeps a checksum of each weight until it changes, which for nearly all is in the first block of steps."""

    def __init__(self, built: Built) -> None:
        self._built = built
        self._suspects: dict[int, _Suspect] = {}  # By the position of the first weight in the model.
        self._cleared: set[int] = set()  # Keys of suspects that have moved or were already reported.
        self._restored: dict[int, tuple[str, int]] | None = {}
        self._rates: Any = np.inf
        self._waits_for_the_end = bool(built.scheduled)  # A Scheduled factor may switch a loss on late.

    def watch(self, groups: Sequence[Group]) -> None:
        """Call it before the first step, after loading any checkpoint, and again whenever `trainable` changes."""
        if self._restored is None or self._built.traits.takes_own_steps:
            return
        known = self._restored | {key: (each.checksum, each.steps) for key, each in self._suspects.items()}
        self._suspects, self._restored = {}, {}
        positions = {id(weight): position for position, weight in enumerate(self._built.weights)}
        for index, group in enumerate(groups):
            for weights in _units(self._built.layers, _trained_by(group)):
                key = positions[id(weights[0])]
                if key not in self._cleared:
                    self._suspects[key] = _Suspect(weights, index, *(known.get(key) or (_checksum(weights), 0)))

    def after_steps(self, rates: np.ndarray, norms: np.ndarray) -> None:
        """Both arrays are [steps, optimizers]. A norm is negative where that optimizer did not run.

        A step counts if it had a gradient and a rate, and the rate was not still warming up.
        """
        if not self._suspects or not len(rates):
            return
        is_rising = np.diff(rates, axis=0, prepend=self._rates) > 0
        self._rates = rates[-1:]
        counts = ((rates > 0) & ~is_rising & (norms > 0) & np.isfinite(norms)).sum(0).tolist()
        for key, suspect in list(self._suspects.items()):
            before, suspect.steps = suspect.steps, suspect.steps + counts[suspect.group]
            if suspect.steps.bit_length() > before.bit_length():  # Check whenever the step count passes a power of two.
                self._clear_if_moved(key)
        if not self._waits_for_the_end:
            self.warn(_PATIENCE)

    def warn(self, least_steps: int = _LEAST_STEPS) -> None:
        """Warns of weights unmoved for `least_steps`. Call it before `on_end` or the averages replace the weights."""
        due = [key for key, suspect in self._suspects.items() if suspect.steps >= least_steps]
        unmoved = [self._clear(key) for key in due if not self._clear_if_moved(key)]
        if not unmoved:
            return
        paths = [weight.path for suspect in unmoved for weight in suspect.weights]
        listed = ", ".join(paths[:_MOST_NAMED]) + (f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED))
        warn(
            f"These trainable weights have never moved in {min(each.steps for each in unmoved)} steps: {listed}. "
            "Either no gradient reaches them (look for an argmax, rounding, stop_gradient, a dead ReLU or an output "
            f"that the loss does not use), or the rate is too small to change a {unmoved[0].weights[0].dtype}. If "
            "they are meant to stay, set trainable = False on their layer."
        )

    def get_state(self) -> dict[str, Any] | None:
        if self._restored is None:
            return None
        suspects = [[key, suspect.checksum, suspect.steps] for key, suspect in self._suspects.items()]
        return {"cleared": sorted(self._cleared), "suspects": suspects}

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Call it before `watch`. None, from a checkpoint that lacks this state, turns the check off."""
        if state is None:
            self._restored = None
        else:
            self._cleared = set(state["cleared"])
            self._restored = {key: (checksum, steps) for key, checksum, steps in state["suspects"]}

    def _clear_if_moved(self, key: int) -> bool:
        has_moved = _checksum(self._suspects[key].weights) != self._suspects[key].checksum
        if has_moved:
            self._clear(key)
        return has_moved

    def _clear(self, key: int) -> _Suspect:
        self._cleared.add(key)
        return self._suspects.pop(key)


def _trained_by(group: Group) -> list[keras.Variable]:
    """The group's weights, except those that a MultiOptimizer gives a rate of 0."""
    weights = []
    for member in group.members:
        rate = optimizer_internals.own_rate(member.template)
        if len(group.members) == 1 or not isinstance(rate, keras.Variable) or rate.numpy():
            weights += member.variables
    return weights


def _units(layers: Sequence[keras.Layer], weights: list[keras.Variable]) -> Iterator[list[keras.Variable]]:
    """Groups weights to check together. Part of a stock layer may rightly not move, as a one-step LSTM's recurrence.

    Biases are left out: an attention key's has no gradient by symmetry, and one at 0 moves at any learning rate.
    """
    left = {id(weight): weight for weight in weights}
    for layer in layers:
        if not isinstance(layer, keras.Model) and all(map(is_stock, internals.all_layers(layer))):
            own = [left.pop(id(weight)) for weight in layer.weights if id(weight) in left]
            if unit := [weight for weight in own if "bias" not in weight.name]:
                yield unit
    yield from ([weight] for weight in left.values() if "bias" not in weight.name)


def _checksum(weights: list[keras.Variable]) -> str:
    with tf.device("CPU:0"):
        return "".join(tf.fingerprint(tf.reshape(read(weight), [1, -1])).numpy().tobytes().hex() for weight in weights)
