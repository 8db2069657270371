"""Writes checkpoints: when they are due, when a run ends with an error, and with what `on_end` changed."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import tensorflow as tf

from trainer.backend import variables
from trainer.checkpoints import format
from trainer.checkpoints.encoding import Frozen
from trainer.checkpoints.store import Checkpoints
from trainer.fitting.parts import Parts

_SPARE_MOST_BYTES, _SPARE_SHARE_OF_TIME, _COPIED_BYTES_A_SECOND = 512 << 20, 0.02, 1e9


class Saver:
    def __init__(self, parts: Parts, checkpoints: Checkpoints | None, flush_logs: Callable[[], None]) -> None:
        """`checkpoints` is None where none are wanted."""
        self._parts, self._run, self._team = parts, parts.run, parts.team
        self._checkpoints, self._flush_logs = checkpoints, flush_logs
        self._needs_all_hosts = parts.state_is_on_several_hosts
        self._writes = checkpoints is not None and (self._team.is_chief or self._needs_all_hosts)
        # A non-trainable weight may hold inf on purpose, as a mask does.
        self._healthy = [weight for weight in self._run.weights if weight.trainable or variables.is_finite(weight)]
        self._snapshot: dict[str, Any] | None = None
        self._spare: format.Saved | None = None
        self._next_spare_at = math.inf if self._needs_all_hosts or not self._writes else 0.0
        self.doing = "while training on data('train')"
        self.has_unsaved_work = False

    def first_bad_weight(self) -> str | None:
        return next((weight.path for weight in self._healthy if not variables.is_finite(weight)), None)

    def save(self) -> None:
        """Every worker calls it. It may return while the files are still being written."""
        with self._parts.stopwatch.measuring("checkpoints"):
            if bad := self.first_bad_weight():
                if self._run.stopped and self._parts.progress.loop_callback.stops_at_bad_step(self._run, math.nan):
                    return
                raise FloatingPointError(
                    f"A weight is not finite at step {self._run.step}: {bad}. Lower the rate, or set clip_norm."
                )
            if not self._checkpoints:
                self._write_history()
            elif self._writes:
                self._write(self._parts.state())
        self.has_unsaved_work = False

    def keep_spare(self) -> None:
        """Periodically copies the state in memory, to be saved if a later step raises half-way."""
        began = time.monotonic()
        if began < self._next_spare_at or self.first_bad_weight():
            return
        self._spare = self._parts.state()
        size = self._parts.variable_bytes()
        cost = time.monotonic() - began + size / _COPIED_BYTES_A_SECOND  # Plus the next step's copy-on-write.
        self._next_spare_at = began + cost / _SPARE_SHARE_OF_TIME
        if size > _SPARE_MOST_BYTES:
            self._spare, self._next_spare_at = None, math.inf

    def poll(self) -> None:
        if self._checkpoints:
            self._checkpoints.poll()

    def finish(self) -> None:
        """Blocks until the last checkpoint is fully written."""
        if self._checkpoints:
            with self._parts.stopwatch.measuring("checkpoints"):
                self._checkpoints.wait()
                self._team.gather(None, "the last checkpoint")  # A worker's exit would kill the chief mid-save.

    @contextlib.contextmanager
    def redone_after_an_error(self, doing: str) -> Iterator[None]:
        """If the body raises, `rescue` saves the state from before it, so that a resumed run repeats the body."""
        usual, self.doing = self.doing, doing
        if self._writes:
            self._snapshot = self._parts.snapshot()
        yield
        self._snapshot, self.doing = None, usual

    @contextlib.contextmanager
    def keeping_the_final_model(self) -> Iterator[None]:
        """Swaps in the averaged weights for `on_end`, and adds what that hook changes to the last checkpoint."""
        parts, named = self._parts, self._parts.setup.built.variables()
        snapshot = parts.snapshot() if self._writes and self._run.callbacks else None
        parts.learner.take_averages()
        parts.learner.share_state(is_final=True)
        before = {name: variables.read(variable) for name, variable in named.items()} if self._run.callbacks else {}
        yield
        final = {name: variables.read(named[name]) for name, old in before.items() if not holds(named[name], old)}
        final = {name: value for name, value in final.items() if not variables.is_seed(named[name])}
        if not final:  # A finished run may be opened without the callback that chose its weights.
            for name in parts.final.keys() & named.keys():
                named[name].assign(parts.final[name])
        is_stored = final.keys() == parts.final.keys() and all(holds(named[n], parts.final[n]) for n in final)
        needs_saving = bool(final) and not is_stored and not self.first_bad_weight()
        if self._checkpoints and self._team.gather(needs_saving, "the final model")[0]:
            with contextlib.suppress(*[OSError] if self._run.already_finished else []):  # It may be read-only.
                if self._writes:
                    self._write(attrs.evolve(parts.state(snapshot), final=final))
                self.finish()

    def rescue(self, is_whole: bool, is_on_all_hosts: bool) -> str:
        """Saves what it can after an error, and returns a sentence that says where the run can resume."""
        if not self._checkpoints:
            with contextlib.suppress(OSError):
                self._write_history()
            return "No weights were saved, as checkpoint_every is None."
        can_save = self._writes and (is_on_all_hosts or not self._needs_all_hosts)
        failure = ""
        try:
            if can_save and is_whole and self.has_unsaved_work and self._run.step and not self.first_bad_weight():
                self._write(self._parts.state(self._snapshot))
            elif self._spare is not None:
                self._write(self._spare)
            self._checkpoints.wait()
        except Exception as error:
            failure = f"Saving then failed too: {error} "
        if not self._team.is_chief:
            return "The chief saves what it can."
        newest = self._checkpoints.newest
        if newest is None:
            return f"{failure}There is no checkpoint yet."
        return f"{failure}The last good checkpoint is {newest}, and the same script goes on from there."

    def _write(self, saved: format.Saved) -> None:
        assert self._checkpoints is not None
        self._spare = None
        unchanging = [name for name in self._parts.learner.names_of_unchanging_weights() if name in saved.variables]
        saved = attrs.evolve(saved, variables=saved.variables | {n: Frozen(saved.variables[n]) for n in unchanging})
        kept = [step for steps in saved.loop.kept_checkpoints.values() for step in steps]
        self._flush_logs()
        if self._needs_all_hosts:
            self._checkpoints.save_together(self._team, saved.loop.step, *format.to_disk_by_host(saved), kept)
        else:
            self._checkpoints.save(saved.loop.step, format.to_disk(saved), kept)

    def _write_history(self) -> None:
        """Writes the history when checkpoints are off, so that `History.load` still works."""
        history, timing = self._run.history, self._parts.stopwatch.totals()
        fields = {"history": history.history, "steps": history.steps, "epoch": history.epoch, "timing": timing}
        self._run.write_file(format.HISTORY_FILE, lambda path: format.write_history(path, fields))


def holds(variable: Any, value: tf.Tensor) -> bool:
    now = variables.read(variable)
    return now.shape == value.shape and bool(tf.reduce_all((now == value) | ((now != now) & (value != value))))
