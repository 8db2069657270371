"""Calls the callbacks, and has every worker follow what they decide."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trainer.backend.workers import Team
from trainer.callback import Callback, Run
from trainer.checkpoints import encoding
from trainer.fitting.progress import Progress
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver
from trainer.messages import warn


class Hooks:
    def __init__(
        self,
        progress: Progress,
        team: Team,
        reporter: Reporter,
        saver: Saver,
        around: Callable[[str], contextlib.AbstractContextManager],
    ) -> None:
        """`around` gives a context for each hook after which the step may run again."""
        self._progress, self._run, self._callbacks = progress, progress.run, progress.run.callbacks
        self._team, self._reporter, self._saver, self._around = team, reporter, saver, around
        self._started: list[Callback] = []
        self._agreed_scale = self._run.rate_scale

    def due_after_step(self) -> list[Callback]:
        return [callback for callback in self._callbacks if callback.every and self._run.step % callback.every == 0]

    def call(self, hook: str, callbacks: Sequence[Callback] | None = None) -> None:
        callbacks = self._callbacks if callbacks is None else callbacks
        if not callbacks:
            return
        with contextlib.nullcontext() if hook == "on_end" else self._around(hook):
            self._call_each(hook, callbacks)
        self._agree()

    def _call_each(self, hook: str, callbacks: Sequence[Callback], *arguments: Any) -> None:
        run = self._run
        for callback in callbacks:
            was_running = not run.stopped
            if hook == "on_start":
                self._started.append(callback)
            getattr(callback, hook)(run, *arguments)
            self._take_logged(hook)
            if was_running and run.stopped:
                self._reporter.console.say(f"{type(callback).__name__} stopped the run after step {run.step}.")

    def _agree(self) -> None:
        """A callback may act on one worker alone, and all must follow."""
        run = self._run
        answers = self._team.gather([run.stopped, run.rate_scale, run.kept_checkpoints])
        run.stopped = any(stopped for stopped, _, _ in answers)
        run.rate_scale = next((new for _, new, _ in answers if new != self._agreed_scale), self._agreed_scale)
        run.kept_checkpoints = answers[0][2]
        self._agreed_scale = run.rate_scale

    def log_points(self) -> None:
        """Hands on the points that wait. TensorBoard comes last, so that an error in `on_log` doubles none there."""
        progress = self._progress
        listeners = [callback for callback in self._callbacks if _overrides(callback, "on_log")]
        if listeners and progress.points:
            with self._saver.redone_after_an_error("in a callback's on_log"), self._around("on_log"):
                for step, values in list(progress.points):
                    self._call_each("on_log", listeners, step, dict(values))
            self._agree()
        for step, values in progress.points:
            self._reporter.point(step, values)
        progress.points = []

    def _take_logged(self, hook: str) -> None:
        run = self._run
        logged, run.logged = run.logged, {}
        if hook == "on_validation":  # Later callbacks may decide by these, so every worker needs them now.
            for theirs in reversed(self._team.gather(logged)):
                logged = logged | theirs
            self._add_to_row(logged)
        if logged:
            self._progress.points.append((run.step, logged))

    def _add_to_row(self, values: dict[str, float]) -> None:
        run = self._run
        for name in values:
            if name in run.names:
                raise ValueError(f"run.log({name!r}) would replace a value that the Trainer reports. Use another name.")
        run.metrics |= values
        run.history.update_last_row(values)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Calls `on_close` on leaving. One that raises stops no other, and hides no earlier error."""
        try:
            yield
        except BaseException as error:
            for failure in self._close(error):
                error.add_note(f"A callback's on_close then raised {failure!r}.")
            raise
        failures = self._close(None)
        if failures:
            raise failures[0]

    def _close(self, error: BaseException | None) -> list[Exception]:
        failures = []
        for callback in self._started:
            try:
                callback.on_close(self._run, error)
            except Exception as failure:
                failures.append(failure)
        return failures


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


class CallbackStates:
    """Each is kept by its class and its rank within that, so adding a callback of another class moves no state."""

    def __init__(self, run: Run) -> None:
        counts: collections.Counter[str] = collections.Counter()
        self._by_key: dict[str, Callback] = {}
        for callback in run.callbacks:
            name = type(callback).__name__
            self._by_key[f"{name}-{counts[name]}"] = callback
            counts[name] += 1

    def check(self) -> None:
        """Raises now what the first save would raise minutes from now."""
        for callback in self._by_key.values():
            encoding.check(callback.get_state(), f"{type(callback).__name__}.get_state()")

    def get_state(self) -> dict[str, Any]:
        return {key: copy.deepcopy(callback.get_state()) for key, callback in self._by_key.items()}

    def set_state(self, saved: dict[str, Any]) -> None:
        waiting = dict(self._by_key)
        for key, state in saved.items():
            if not state:
                continue
            owner = self._owner(key, state, waiting)
            if owner is None:
                warn(f"The checkpoint has state for the callback {key}, which this run lacks. Later ones drop it.")
            else:
                waiting.pop(owner).set_state(state)

    def _owner(self, key: str, state: dict[str, Any], waiting: dict[str, Callback]) -> str | None:
        """The one of the same rank, unless the state fits only another of the class, as when one was put in front."""
        kind = key.rpartition("-")[0]
        of_kind = [other for other in waiting if other.rpartition("-")[0] == kind]
        if key in of_kind and (len(of_kind) == 1 or waiting[key].fits_state(state)):
            return key
        for other in of_kind:
            if type(waiting[other]).fits_state is not Callback.fits_state and waiting[other].fits_state(state):
                return other
        return key if key in of_kind else None
