"""The one record of a run's state: for each key of the format, where its value comes from and goes back to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.checkpoints import format


class Checkpoint(NamedTuple):
    path: str
    saved: format.Saved


class RunState:
    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        """The one that the run resumes from, until `forget_checkpoint`."""
        self.resumes = checkpoint is not None
        self._changing: dict[str, Callable[[], Any]] = {}
        self._steady: dict[str, Callable[[], Any]] = {}

    def track(
        self,
        key: str,
        get_state: Callable[[], Any],
        set_state: Callable[[Any], None] | None = None,
        *,
        steady: bool = False,
    ) -> None:
        """Puts a part into every checkpoint, and resumes it at once if the run has one.

        A `steady` part is one that neither hooks nor validation change, so a `snapshot` can do without it.
        """
        parts = self._steady if steady else self._changing
        parts[key] = get_state
        if self.checkpoint is not None and set_state is not None:
            set_state(getattr(self.checkpoint.saved, key))

    def forget_checkpoint(self) -> None:
        """It holds a copy of every variable."""
        self.checkpoint = None

    def snapshot(self) -> dict[str, Any]:
        """Cheap: a variable's value is copied only when it is next written."""
        return {key: get_state() for key, get_state in self._changing.items()}

    def whole(self, snapshot: dict[str, Any] | None = None) -> format.Saved:
        """As it is now, or as it was at a snapshot of this step."""
        steady = {key: get_state() for key, get_state in self._steady.items()}
        return format.Saved(**(snapshot or self.snapshot()), **steady)
