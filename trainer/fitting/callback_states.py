"""Which callback gets which state from a checkpoint."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

from trainer.callback import Callback
from trainer.checkpoints import encoding
from trainer.messages import warn

State = dict[str, Any]


def keys(callbacks: Sequence[Callback]) -> list[str]:
    """Each one's class and its rank within that, so that adding a callback of another class changes no key."""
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
        """Raises now what the first save would raise minutes from now."""
        for callback in self._by_key.values():
            encoding.check(callback.get_state(), f"{type(callback).__name__}.get_state()")

    def get_state(self) -> tuple[dict[str, State], list[tuple[str, State]]]:
        """Those of the run's callbacks, and those of callbacks that it once had."""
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
    """The one of the same rank if the state fits it, or else another of the class that says that it does."""
    kind = key.rpartition("-")[0]
    of_kind = [other for other in waiting if other.rpartition("-")[0] == kind]
    if key in of_kind and waiting[key].fits_state(state):
        return key
    for other in of_kind:
        if type(waiting[other]).fits_state is not Callback.fits_state and waiting[other].fits_state(state):
            return other
    return None
