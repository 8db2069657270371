"""Writes checkpoints: when they are due, and when a run ends with an error."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from trainer.backend import variables
from trainer.backend.workers import Team
from trainer.callback import Run
from trainer.checkpoints import format
from trainer.checkpoints.encoding import Frozen
from trainer.checkpoints.store import Checkpoints
from trainer.resuming.state import RunState

_SPARE_MOST_BYTES, _SPARE_SHARE_OF_TIME, _COPIED_BYTES_A_SECOND = 512 << 20, 0.02, 1e9


class Saver:
    def __init__(
        self,
        run: Run,
        state: RunState,
        checkpoints: Checkpoints | None,
        team: Team,
        unchanging: Callable[[], list[str]],
        flush_logs: Callable[[], None],
    ) -> None:
        """`checkpoints` is None where none are wanted. `unchanging` names the variables that no step writes."""
        self._run, self._state, self._checkpoints, self._team = run, state, checkpoints, team
        self._unchanging, self._flush_logs = unchanging, flush_logs
        # A weight may be meant to hold inf, as a mask does. One that is trained may not.
        self._healthy = [weight for weight in run.weights if weight.trainable or variables.is_finite(weight)]
        self._snapshot: dict[str, Any] | None = None
        self._spare: format.Saved | None = None
        self._next_spare_at = 0.0
        self.doing = "while training on data('train')"
        self.has_unsaved_work = False

    @property
    def newest(self) -> str | None:
        return self._checkpoints.newest if self._checkpoints else None

    def first_bad_weight(self) -> str | None:
        return next((weight.path for weight in self._healthy if not variables.is_finite(weight)), None)

    def save(self) -> None:
        """It may return while the files are still being written."""
        bad = self.first_bad_weight()
        if bad:
            raise FloatingPointError(
                f"A weight is not finite at step {self._run.step}: {bad}. Lower the rate, or set clip_norm."
            )
        if not self._checkpoints:
            self._write_history()
        elif self._team.is_chief:
            self._write(self._checkpoints, self._state.whole())
        self.has_unsaved_work = False

    def keep_spare(self) -> None:
        """Now and then holds the whole state in memory, for a step that may raise when it is half done."""
        began = time.monotonic()
        if not self._checkpoints or not self._team.is_chief or began < self._next_spare_at or self.first_bad_weight():
            return
        self._spare = self._state.whole()
        size = sum(value.shape.num_elements() * value.dtype.size for value in self._spare.variables.values())
        cost = time.monotonic() - began + size / _COPIED_BYTES_A_SECOND  # The next step copies what it writes.
        self._next_spare_at = began + cost / _SPARE_SHARE_OF_TIME
        if size > _SPARE_MOST_BYTES:
            self._spare, self._next_spare_at = None, math.inf

    def poll(self) -> None:
        if self._checkpoints:
            self._checkpoints.poll()

    def finish(self) -> None:
        """Returns when the last checkpoint is whole."""
        if self._checkpoints:
            self._checkpoints.wait()
            self._team.gather(None)  # No worker may leave, and so end the chief, in the middle of a save.

    def _write_history(self) -> None:
        """In place of a checkpoint, so that `History.load` has something to read."""
        history = self._run.history
        self._run.write_file(
            format.HISTORY_FILE, lambda path: format.write_history(path, history.history, history.steps)
        )

    @contextlib.contextmanager
    def redone_after_an_error(self, doing: str) -> Iterator[None]:
        """If the body raises, the state from before it is the one that is saved, so a resumed run does it again."""
        usual, self.doing = self.doing, doing
        if self._checkpoints and self._team.is_chief:
            self._snapshot = self._state.snapshot()
        yield
        self._snapshot, self.doing = None, usual

    def rescue(self, is_whole: bool) -> str:
        """Saves what can be saved after an error, and returns a sentence on where the run can go on from."""
        if not self._checkpoints:
            with contextlib.suppress(OSError):
                self._write_history()
            return "No weights were saved, as checkpoint_every is None."
        if not self._team.is_chief:
            return "The chief saves what it can."
        failure = ""
        try:
            if is_whole and self.has_unsaved_work and self._run.step and not self.first_bad_weight():
                self._write(self._checkpoints, self._state.whole(self._snapshot))
            elif self._spare is not None:
                self._write(self._checkpoints, self._spare)
            self._checkpoints.wait()
        except Exception as error:
            failure = f"Saving then failed too: {error} "
        if self.newest is None:
            return f"{failure}There is no checkpoint yet."
        return f"{failure}The last good checkpoint is {self.newest}, and the same script goes on from there."

    def _write(self, checkpoints: Checkpoints, saved: format.Saved) -> None:
        self._spare = None
        frozen = {name: Frozen(saved.variables[name]) for name in self._unchanging() if name in saved.variables}
        saved = attrs.evolve(saved, variables=saved.variables | frozen)
        kept = [step for steps in saved.loop.kept_checkpoints.values() for step in steps]
        self._flush_logs()
        checkpoints.save(saved.loop.step, format.to_disk(saved), kept)
