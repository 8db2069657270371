"""A run's checkpoints: written atomically in the background, and verified when read."""

import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trainer.backend import files
from trainer.backend.workers import Team
from trainer.checkpoints import encoding, manifest
from trainer.checkpoints.bundles import Damaged
from trainer.checkpoints.directory import check_identity, mark_saved
from trainer.checkpoints.folders import Folders, step_of
from trainer.checkpoints.shared import Shared
from trainer.messages import warn

_INTACT = "The older checkpoints are intact. "


class Checkpoints:
    def __init__(self, directory: str, keep: int = 3) -> None:
        self._directory = files.absolute(directory)
        self._identity = files.identity(self._directory)
        self._root = os.path.join(self._directory, "checkpoints")
        self._keep = keep
        self._folders = Folders(self._root)
        self._shared = Shared(self._root)
        self._write_error: BaseException | None = None
        self._write_done = threading.Event()  # Unlike Thread.join, this wait can be retried after Ctrl-C.
        self._write_done.set()
        self._damaged: list[str] = []
        self._unwritten: set[int] = set()  # The steps whose saves have started but not succeeded.
        self._needs: dict[str, list[str]] = {}  # The shared files of each folder, so that its manifest is read once.
        self.newest: str | None = None
        """The path of the last complete checkpoint that was read or written."""

    def load(self, step: int | None = None, tensors: bool = True) -> dict[str, Any] | None:
        """The state at a step, or else the newest that can be read. None where none was ever saved.

        Without `tensors` it is quick, and gives None for each tensor and NumPy value.
        """
        self.wait()
        faults: dict[str, str] = {}
        while untried := [name for name in self._candidates(step) if name not in faults]:
            name = untried[-1]
            path = self._folders.path(name)
            try:
                state = manifest.read(path, self._shared, tensors)
            except Damaged as fault:
                if name in self._folders.names():  # Otherwise a live run has just pruned it.
                    faults[name] = f"{path} is damaged ({fault})"
                continue
            if faults:
                warn(f"{'; '.join(faults.values())}. Going back to {name}.")
            if step is None:
                self._damaged = list(faults)
            if step is None or self.newest is None:
                self.newest = path
            return state
        if faults:
            raise OSError(
                f"No checkpoint can be read: {'; '.join(faults.values())}. Nothing was changed. "
                "Put back a copy, or use a new run_dir to start again."
            )
        return None

    def room(self) -> float:
        """Bytes available to this run's checkpoints: free space plus their current size. Raises if not writable."""
        with files.writing(self._root):
            probe = self._folders.path(files.PARTIAL)
            files.touch(probe)
            files.remove(probe)
        if not files.is_local(self._root):
            return math.inf
        taken = sum(path.stat().st_size for path in Path(self._root).rglob("*") if path.is_file())
        return shutil.disk_usage(self._root).free + taken

    def save(self, step: int, state: dict[str, Any], kept: Iterable[int] = ()) -> None:
        """Snapshots the state and starts writing it. Steps in `kept` are never pruned, nor counted towards `keep`."""
        snapshot, spared = self._snapshot(step, state, kept)
        self._in_background(lambda: self._write(self._begin(step), snapshot, spared, []))

    def save_together(
        self, team: Team, step: int, state: dict[str, Any], own: dict[str, Any], kept: Iterable[int] = ()
    ) -> None:
        """Every host calls it, and writes its `own` part. The chief commits the manifest once all have."""
        name = None
        if team.is_chief:
            snapshot, spared = self._snapshot(step, state, kept)
            name = self._begin(step)
        folder = self._folders.path(team.gather(name, "the start of a save")[0])
        with files.writing(self._root, _INTACT):
            part = manifest.write_part(folder, team.rank, encoding.encode(own))
        parts = team.gather(part, "the end of a save")
        if name:
            self._in_background(lambda: self._write(name, snapshot, spared, parts))

    def poll(self) -> None:
        """Raises the error of a failed background write, once. Never blocks."""
        if (error := self._write_error) is not None:
            self._write_error = None
            raise error

    def wait(self) -> None:
        """Blocks until the last save is complete, or raises its error."""
        self._write_done.wait()
        self.poll()

    def _in_background(self, write: Callable[[], None]) -> None:
        """The thread is no daemon, so Python does not exit in the middle of a write."""
        pending, done = [write], threading.Event()

        def run() -> None:
            try:
                pending.pop()()  # Popped, so that the snapshot is freed before `wait` returns.
            except BaseException as error:
                self._write_error = error
            finally:
                done.set()

        threading.Thread(target=run, name="save checkpoint", daemon=False).start()
        self._write_done = done

    def _candidates(self, step: int | None) -> list[str]:
        names = self._folders.names()
        if step is None or not names:
            return names
        steps = sorted(set(map(step_of, names)))
        if step not in steps:
            raise ValueError(
                f"{self._directory} has no checkpoint at step {step}. It keeps the steps {', '.join(map(str, steps))}."
            )
        return [name for name in names if step_of(name) == step]

    def _snapshot(self, step: int, state: dict[str, Any], kept: Iterable[int]) -> tuple[encoding.Snapshot, set[int]]:
        self.wait()  # First, so that there is never more than one snapshot in memory.
        spared = set(kept)
        lost = (spared & self._unwritten) - {step}
        if lost:  # Only a resume from an older checkpoint can save that step again.
            raise OSError(
                f"Cannot save step {step}: it must keep step {min(lost)}, whose checkpoint failed to write. "
                "Check the disk and rerun."
            )
        snapshot = encoding.encode(state)
        self._unwritten.add(step)
        return snapshot, spared

    def _begin(self, step: int) -> str:
        check_identity(self._directory, self._identity)
        with files.writing(self._root, _INTACT):
            self._folders.clear_debris()
            while self._damaged:
                self._folders.set_aside(self._damaged[-1])
                self._damaged.pop()
            name = self._folders.begin(step)
        self._needs.pop(name, None)
        return name

    def _write(self, name: str, snapshot: encoding.Snapshot, spared: set[int], parts: list[dict[str, Any]]) -> None:
        with files.writing(self._root, _INTACT), self._folders.finishing(name) as folder:
            manifest.write(folder, snapshot, self._shared, parts)
            check_identity(self._directory, self._identity)
        self.newest = folder
        self._unwritten.discard(step_of(name))
        with files.writing(self._root, f"{name} is whole, but older checkpoints could not be removed. "):
            mark_saved(self._directory)
            self._prune(name, spared)
            self._prune_shared()

    def _prune(self, newest: str, spared: set[int]) -> None:
        names = [name for name in self._folders.names() if step_of(name) <= step_of(newest)]
        last_of_step = {step_of(name): name for name in names}
        recent = [step for step in last_of_step if step not in spared][-self._keep :]
        staying = {name for step, name in last_of_step.items() if step in spared or step in recent}
        for name in names:
            if name not in staying:
                self._folders.remove(name)

    def _prune_shared(self) -> None:
        """Removes shared files that no folder needs. Damaged, copied and renamed checkpoints count too."""
        stored = self._shared.stored()
        if not stored:
            return
        self._needs = {
            name: self._needs.get(name) or manifest.shared_files(self._folders.path(name))
            for name in files.entries(self._root)
        }
        for file in set(stored).difference(*self._needs.values()):
            self._shared.remove(file)
