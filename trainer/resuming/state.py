"""A checkpoint that has been read, and how one is chosen: the newest, by its step, by a name, or by its folder."""

import os
from typing import NamedTuple

from trainer import arguments
from trainer.backend import files
from trainer.backend.workers import Team
from trainer.checkpoints import format, manifest
from trainer.checkpoints.shared import Shared
from trainer.checkpoints.store import Checkpoints
from trainer.messages import suggest


class Checkpoint(NamedTuple):
    path: str
    saved: format.Saved

    @classmethod
    def read(cls, run_dir: str, which: str | int | None = None, team: Team | None = None) -> "Checkpoint | None":
        """`which` is a step, or a name such as "best". None where the run has never saved."""
        return cls.of_store(Checkpoints(run_dir), _step(run_dir, which), team)

    @classmethod
    def of_store(cls, store: Checkpoints, step: int | None = None, team: Team | None = None) -> "Checkpoint | None":
        state = store.load(step)
        return None if state is None else cls(str(store.newest), _for_host(state, team))

    @classmethod
    def of_folder(cls, folder: str, team: Team | None = None) -> "Checkpoint":
        folder = files.absolute(folder).rstrip("/")
        try:
            return cls(folder, _for_host(manifest.read(folder, Shared(os.path.dirname(folder)), True), team))
        except manifest.Damaged as fault:
            raise OSError(
                f"{folder} cannot be read ({fault}). A checkpoint's folder needs checkpoints/shared/ beside it."
            ) from fault


def is_checkpoint_folder(path: str) -> bool:
    return files.exists(os.path.join(path, manifest.FILE))


def _for_host(state: dict, team: Team | None) -> format.Saved:
    return format.from_disk(state, team.rank, len(team.names)) if team else format.from_disk(state)


def is_a_name(which: str | int | None) -> bool:
    """Whether `which` is a name such as "best", and not a step."""
    return isinstance(which, str) and not which.strip().isdecimal()


def _step(run_dir: str, which: str | int | None) -> int | None:
    if which is None:
        return None
    if not isinstance(which, str):
        return arguments.to_count(which, "checkpoint")
    if not is_a_name(which):
        return int(which)
    state = Checkpoints(run_dir).load(tensors=False)
    if state is None:
        return None
    kept = {name.lower(): steps for name, steps in format.from_disk(state).loop.kept_checkpoints.items() if steps}
    if which.lower() in kept:
        return kept[which.lower()][0]
    hint = suggest(which, kept) if kept else "Train with callbacks.BestCheckpoint, or give a step."
    raise ValueError(f"The run in {run_dir} keeps no checkpoint under the name {which!r}. {hint}")
