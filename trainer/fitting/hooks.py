"""Calls the callbacks, and syncs their decisions across workers."""

import contextlib
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.backend import seeds
from trainer.backend.subclassing import overrides
from trainer.callback import Callback, LoopCallback, hook_name
from trainer.fitting import callback_states
from trainer.fitting.parts import Parts
from trainer.fitting.reporter import Reporter
from trainer.fitting.saver import Saver
from trainer.traced import inference_mode


class Hooks:
    def __init__(self, parts: Parts, reporter: Reporter, saver: Saver) -> None:
        self._parts, self._reporter, self._saver = parts, reporter, saver
        self._progress, self._run, self._callbacks = parts.progress, parts.run, parts.run.callbacks
        self._keys = dict(zip(map(id, self._callbacks), callback_states.keys(self._callbacks), strict=True))
        self._flags = parts.setup.built.trainable_flags()
        self._layers = parts.setup.built.layers
        self._flags_at_start = {key: value for key, value in (parts.trainable or {}).items() if "at_start" in key}
        """The `trainable` flags as `on_start` last left them. They are saved beside the current flags."""
        self._flags_set_by: set[str] = set((parts.trainable or {}).get("set_by", ()))
        self._started: list[Callback] = []
        self._agreed_scale = self._run.rate_scale

    def following_steps(self) -> list[Callback]:
        """The callbacks that override `on_step`. A block must end when one of them is due."""
        return [callback for callback in self._callbacks if overrides(callback, "on_step", Callback)]

    def due_after_step(self) -> list[Callback]:
        return [each for each in self.following_steps() if each.every and self._run.step % each.every == 0]

    def call(self, hook: str, callbacks: Sequence[Callback] | None = None) -> None:
        callbacks = self._callbacks if callbacks is None else callbacks
        if not callbacks:
            return
        is_idle = hook != "on_start" and not any(overrides(callback, hook, Callback) for callback in callbacks)
        with self._parts.stopwatch.measuring("hooks"), contextlib.nullcontext() if is_idle else self._around(hook):
            self._call_each(hook, callbacks, self._run.step)
        self._agree()

    def log_points(self) -> None:
        """Sends pending points to `on_log`, then to TensorBoard, so a retry after an error logs none there twice."""
        progress = self._progress
        listeners = [callback for callback in self._callbacks if overrides(callback, "on_log", Callback)]
        if listeners and progress.points:
            redone = self._saver.redone_after_an_error("in a callback's on_log")
            with self._parts.stopwatch.measuring("hooks"), redone, self._around("on_log"):
                for step, values in list(progress.points):
                    self._call_each("on_log", listeners, step, step, dict(values))
            self._agree()
        for step, values in progress.points:
            self._reporter.point(step, values)
        progress.points = []

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Calls every `on_close` on exit. One that raises neither skips the others nor hides an earlier error."""
        try:
            yield
        except BaseException as error:
            for failure in self._close(error):
                error.add_note(f"A callback's on_close then raised {failure!r}.")
            raise
        failures = self._close(None)
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def _around(self, hook: str) -> Iterator[None]:
        """Pauses the input, and afterwards retraces the step if a hook has changed `trainable`."""
        if hook == "on_end":  # No step follows it.
            yield
            return
        parts = self._parts
        parts.directory.check_still_ours()  # The hook may write there.
        before = self._flags.get_state()
        with parts.feed.stream.hold():
            yield
        after = self._flags.get_state()
        if hook == "on_start":
            if parts.trainable is not None and self._only_repeats_a_start(before, after):
                self._flags.set_state(before)  # Later hooks have since changed these flags, and they win.
                return
            self._flags_at_start = {f"{kind}_at_start": frozen for kind, frozen in after.items()}
        if after != before and not self._run.already_finished:
            parts.follow_trainable()
            parts.trainable = after | self._flags_at_start | {"set_by": sorted(self._flags_set_by)}

    def _only_repeats_a_start(self, before: dict[str, list[int]], after: dict[str, list[int]]) -> bool:
        """Whether `on_start` only set flags to the values it gave them at an earlier start, as on a plain resume."""
        for kind, frozen in after.items():
            changed = set(frozen) ^ set(before[kind])
            new = set(frozen) ^ set(self._flags_at_start.get(f"{kind}_at_start", frozen))
            if changed & new:
                return False
        return True

    def _call_each(self, hook: str, callbacks: Sequence[Callback], step: int, *arguments: Any) -> None:
        """`step` is the step that the hook reports on, which for `on_log` may be before `run.step`."""
        run = self._run
        for callback in callbacks:
            if hook == "on_start":
                self._started.append(callback)
            if not overrides(callback, hook, Callback):
                self._take_logged(hook, step)  # Another worker's callback may have added to the row.
                continue
            name, was_running, scale, began = type(callback).__name__, not run.stopped, run.rate_scale, time.monotonic()
            flags = self._flags.get_state()
            with self._checks(hook, callback), self._calling(hook, callback, step):
                getattr(callback, hook)(run, *arguments)
            if self._flags.get_state() != flags:
                self._flags_set_by.add(hook_name(callback, hook))
            self._parts.stopwatch.by_callback[f"{name}.{hook}"] += time.monotonic() - began
            self._progress.note_rate_change(name, scale)
            self._take_logged(hook, step)
            if was_running and run.stopped:
                self._reporter.console.say(f"{name} stopped the run after step {run.step}.")

    def _checks(self, hook: str, callback: Callback) -> contextlib.AbstractContextManager:
        """The checks that catch a hook making changes that the traced step would never see."""
        if hook == "on_end" or isinstance(callback, LoopCallback):
            return contextlib.nullcontext()
        learner = self._parts.learner
        optimizers = [member.optimizer for member in learner.optimizers.members]
        return self._parts.setup.checks.around_hook(hook, optimizers, learner.mode != "eager")

    @contextlib.contextmanager
    def _calling(self, hook: str, callback: Callback, step: int) -> Iterator[None]:
        """Seeds the global RNGs, so that a hook is reproducible after a resume, and defaults to `training=False`."""
        step = 0 if hook == "on_start" else step  # An uninterrupted run calls `on_start` only at step 0.
        keys = self._parts.setup.seed, step, zlib.crc32(f"{self._keys[id(callback)]}.{hook}".encode())
        layers = () if isinstance(callback, LoopCallback) else self._layers  # Keras's callbacks run as under Keras.
        with (
            seeds.temporarily_seeded(*keys),
            inference_mode.by_default(only=layers) if layers else contextlib.nullcontext(),
        ):
            yield

    def _agree(self) -> None:
        """Syncs stopping, the rate scale and kept checkpoints, as a callback may have acted on one worker only."""
        run, progress = self._run, self._progress
        answers = self._parts.team.gather(
            [run.stopped, [run.rate_scale, progress.rate_factors], run.kept_checkpoints], "a hook"
        )
        run.stopped = any(stopped for stopped, _, _ in answers)
        changed = [scaling for _, scaling, _ in answers if scaling[0] != self._agreed_scale]
        run.rate_scale, progress.rate_factors = changed[0] if changed else answers[0][1]
        run.kept_checkpoints = answers[0][2]
        self._agreed_scale = run.rate_scale

    def _take_logged(self, hook: str, step: int) -> None:
        run = self._run
        logged, run.logged = run.logged, {}
        if hook == "on_validation":  # Later callbacks may act on these values, so every worker needs them now.
            for theirs in reversed(self._parts.team.gather(logged, "a callback's on_validation")):
                logged = logged | theirs
            self._add_to_row(logged)
        if logged:
            self._progress.points.append((step, logged))

    def _add_to_row(self, values: dict[str, float]) -> None:
        run = self._run
        for name in values:
            if name in run.names:
                raise ValueError(f"run.log({name!r}) would replace a value that the Trainer reports. Use another name.")
        run.metrics |= values
        run.history.update_last_row(values)

    def _close(self, error: BaseException | None) -> list[Exception]:
        failures = []
        for callback in self._started:
            try:
                with self._calling("on_close", callback, self._run.step):
                    callback.on_close(self._run, error)
            except Exception as failure:
                failures.append(failure)
        return failures
