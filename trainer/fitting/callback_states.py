"""Matches the callback states in a checkpoint to the run's callbacks."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

from trainer.callback import Callback
from trainer.checkpoints import encoding
from trainer.messages import warn

State = dict[str, Any]


def keys(callbacks: Sequence[Callback]) -> list[str]:
    """A "Class-index" key for each callback. Indices count per class, so adding another class changes no key."""
    counts: collections.Counter[str] = collections.Counter()
    found = []
    for callback in callbacks:
        name = type(callback).__name__
        found.append(f"{name}-{counts[name]}")
        counts[name] += 1
    return found


class CallbackStates:
    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._by_key = dict(zip(keys(callbacks), callbacks, strict=True))
        self._absent: list[tuple[str, State]] = []

    def check(self) -> None:
        """Fails early if a callback's state cannot be saved."""
        for callback in self._by_key.values():
            encoding.check(callback.get_state(), f"{type(callback).__name__}.get_state()")

    def get_state(self) -> tuple[dict[str, State], list[tuple[str, State]]]:
        """The states of the run's callbacks, and the saved states that no current callback claimed."""
        return {key: copy.deepcopy(callback.get_state()) for key, callback in self._by_key.items()}, self._absent

    def set_state(self, present: dict[str, State], absent: list[tuple[str, State]]) -> None:
        waiting = dict(self._by_key)
        for key, state in present.items():
            if state and not self._hand_over(key, state, waiting):
                warn(f"The checkpoint has state for the callback {key}, which this run lacks. It is kept, unused.")
        for key, state in absent:
            self._hand_over(key, state, waiting)

    def _hand_over(self, key: str, state: State, waiting: dict[str, Callback]) -> bool:
        owner = _owner(key, state, waiting)
        if owner is None:
            self._absent.append((key, state))
        else:
            waiting.pop(owner).set_state(state)
        return owner is not None


def _owner(key: str, state: State, waiting: dict[str, Callback]) -> str | None:
    """The key of the callback that gets `state`: `key` if it fits, else one of its class whose `fits_state` agrees."""
    kind = key.rpartition("-")[0]
    of_kind = [other for other in waiting if other.rpartition("-")[0] == kind]
    if key in of_kind and waiting[key].fits_state(state):
        return key
    for other in of_kind:
        if type(waiting[other]).fits_state is not Callback.fits_state and waiting[other].fits_state(state):
            return other
    return None
