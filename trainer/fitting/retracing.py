"""Surrounds each hook: the input stands still, the checks watch, and a change of `trainable` reaches the step."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainer.checkpoints.directory import RunDirectory
from trainer.data import Stream
from trainer.fitting.learner import Learner
from trainer.fitting.progress import Progress
from trainer.resuming import comparison
from trainer.resuming.state import RunState
from trainer.setup import Setup


class Retracing:
    def __init__(
        self,
        setup: Setup,
        state: RunState,
        learner: Learner,
        stream: Stream,
        progress: Progress,
        directory: RunDirectory,
    ) -> None:
        self._setup, self._learner, self._stream, self._progress = setup, learner, stream, progress
        self._directory = directory
        self._flags = setup.built.trainable_flags()
        self._changed_flags = state.checkpoint.saved.trainable if state.checkpoint else None
        self.identity = self._find_identity()
        state.track("trainable", lambda: self._changed_flags)
        state.track("identity", lambda: self.identity)

    @contextlib.contextmanager
    def around(self, hook: str) -> Iterator[None]:
        self._directory.check_still_ours()  # The hook may write there.
        before = self._flags.get_state()
        optimizers = [member.optimizer for member in self._learner.optimizers.members]
        with self._stream.hold(), self._setup.checks.around_hook(hook, optimizers, self._learner.mode != "eager"):
            yield
        if self._flags.get_state() == before:
            return
        if hook == "on_start" and self._changed_flags is not None:  # It ran before, and later hooks have overruled it.
            self._flags.set_state(before)
        elif hook not in ("on_end", "on_close") and not self._progress.run.already_finished:
            self._learner.follow_trainable()
            self._changed_flags = self._flags.get_state()
            self.identity = self._find_identity()
            self._progress.run.optimizer = self._learner.optimizers.as_given()

    def _find_identity(self) -> dict[str, Any]:
        setup = self._setup
        return comparison.identity(setup.settings, setup.built, self._learner.optimizers, self._stream, setup.seed)
