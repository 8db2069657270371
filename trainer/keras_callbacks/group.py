"""The Keras callbacks of one run: calling a hook on all of them, and their state."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from trainer.backend.subclassing import overrides
from trainer.backend.variables import Backup
from trainer.callback import Run
from trainer.keras_callbacks import stock
from trainer.keras_callbacks.rates import RateLink
from trainer.keras_callbacks.view import View


class _Copied(dict):
    """A dict that is never mutated, so `deepcopy` can skip it."""

    def __deepcopy__(self, memo: Any) -> "_Copied":
        return self


class CallbackGroup:
    def __init__(self, wrappers: Sequence[stock.Wrapper], view: View, learner: Any) -> None:
        self._view, self._learner = view, learner
        self.rates = RateLink(learner, view.uses_own_optimizer)
        self.epoch = 0
        """The run's epoch that the hooks refer to, for per-epoch schedules."""
        self.batch_listeners: dict[str, list[Any]] = {}
        """For "train" and "test", the callbacks that have batch hooks."""
        self._wrappers: dict[str, stock.Wrapper] = {}
        ranks: collections.Counter[str] = collections.Counter()
        for each in wrappers:
            kind = type(each.callback).__name__
            self._wrappers[f"{kind}-{ranks[kind]}"] = each
            ranks[kind] += 1
        self._saved: dict[str, Any] = {}
        self._states: dict[int, Any] = {}

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [each.callback for each in self._wrappers.values()]

    @property
    def terminators(self) -> list[Any]:
        return [each.callback for each in self._wrappers.values() if isinstance(each, stock.TerminateOnNaN)]

    def get_state(self) -> dict[str, Any]:
        """Called around every hook, so each callback's state is cached until that callback runs again."""
        for each in self._wrappers.values():
            if id(each.callback) not in self._states:
                self._states[id(each.callback)] = each.get_state(self._view.saved_name)
        states = _Copied({key: self._states[id(each.callback)] for key, each in self._wrappers.items()})
        return {"rates": dict(self.rates.assigned), "given_rates": self.rates.given, "callbacks": states}

    def set_state(self, state: dict[str, Any]) -> None:
        """The callbacks get their states in `begin`."""
        self._saved = state["callbacks"]
        self.rates.resume(state["rates"], state.get("given_rates", {}))

    def begin(self, run: Run, params: dict[str, Any]) -> None:
        self._wrappers = {key: each for key, each in self._wrappers.items() if each.takes_part(run, self._learner)}
        for phase in ("train", "test"):
            self.batch_listeners[phase] = [
                each.callback for each in self._wrappers.values() if each.has_batch_hooks(phase)
            ]
        # A resumed run's checkpoint already holds what `on_train_begin` did to the model.
        unchanged = Backup(self._learner.variables().values() if self._saved else ())
        with unchanged, self._calling(run, keeps_rates=not self._saved):
            for each in self._wrappers.values():
                each.connect(self._view.model, params)
            for key, each in self._wrappers.items():
                if key in self._saved:
                    each.resume(self._saved[key], self._view.present_name)
                else:
                    each.begin()
        self._saved, self._states = {}, {}

    def call(self, run: Run, hook: str, *arguments: Any, but_not: Sequence[Any] = ()) -> None:
        listeners = [
            callback
            for callback in self.callbacks
            if overrides(callback, hook, keras.callbacks.Callback) and not any(callback is each for each in but_not)
        ]
        if listeners:
            with self.calling_any(run), self._view.with_last_metrics(hook == "on_epoch_end"):
                for callback in listeners:
                    getattr(callback, hook)(*arguments)

    @contextlib.contextmanager
    def calling_any(self, run: Run) -> Iterator[None]:
        """Around code that may change the model, the rates and any callback."""
        self._states = {}
        with self._calling(run), self._view.undoing_late_unfreezes():
            yield

    def call_for_batch(
        self, run: Run, phase: str, moment: str, batch: int, logs: dict[str, Any], but_not: Sequence[Any] = ()
    ) -> None:
        with self._calling(run):
            for callback in self.batch_listeners[phase]:
                if not any(callback is each for each in but_not):
                    self._states.pop(id(callback), None)
                    getattr(callback, f"on_{phase}_batch_{moment}")(batch, logs=logs)

    def has_batch_begin_hook(self) -> bool:
        return any(map(stock.begins_batches, self.batch_listeners["train"]))

    def close(self) -> None:
        for each in self._wrappers.values():
            each.close()

    @contextlib.contextmanager
    def _calling(self, run: Run, keeps_rates: bool = True) -> Iterator[None]:
        with self._view.with_optimizer(run), self.rates.around_hook(run, self.epoch, keeps_rates):
            yield
