"""A run's directory: its name, and the one way in which a run writes a file there."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from trainer.backend import files
from trainer.backend.lock import locked
from trainer.checkpoints.format import HISTORY_FILE
from trainer.checkpoints.outputs import SETTINGS, Outputs, is_description, name_within
from trainer.masking import masked
from trainer.messages import warn

_UNSAVED = ".no-checkpoint-yet"  # Tells a run that was killed early from one whose checkpoints were deleted.


def new(name: str) -> str:
    """Creates the next free runs/<name>-<n>, safely against concurrent processes."""
    with files.writing("runs"):
        os.makedirs("runs", exist_ok=True)
        endings = [entry.removeprefix(f"{name}-") for entry in os.listdir("runs")]
        last = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        for number in itertools.count(last + 1):
            path = os.path.join("runs", f"{name}-{number}")
            with contextlib.suppress(FileExistsError):
                os.mkdir(path)
                break
    return path


def remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)


def stored_seed(path: str) -> int | None:
    return Outputs.read(path).seed


def own_file(path: str, name: str) -> str:
    """The path of one of the run's files. It has another name if a file of the user's already had this one."""
    return os.path.join(path, Outputs.read(path).find(name) or name)


def was_written_by_its_run(file: str) -> bool:
    folder, name = os.path.split(file)
    return name in Outputs.read(folder or ".").names


def read_settings(path: str) -> dict[str, Any]:
    file = own_file(path, SETTINGS)
    try:
        settings = json.loads(files.read(file))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        warn(f"{file} is not valid JSON ({error}), so the run's settings are unknown.")
        return {}
    return masked(settings) if isinstance(settings, dict) else {}


def mark_saved(path: str) -> None:
    """Removes the no-checkpoint-yet marker, so that the run's outputs are kept even if its checkpoints go."""
    files.remove(os.path.join(path, _UNSAVED))


def check_identity(path: str, identity: tuple[int, int] | None) -> None:
    if identity is not None and files.identity(path) != identity:
        raise OSError(
            f"The run's directory {path} was deleted or replaced while the run was using it. The run stops, so that "
            "it overwrites no other. If the directory was moved, resume with the new path as run_dir."
        )


class RunDirectory:
    """A context that locks the run's directory. Only the chief writes to it."""

    def __init__(self, path: str, is_chief: bool) -> None:
        self.path = files.absolute(path)
        self._given_path = path
        self._is_chief = is_chief
        self._lock = contextlib.ExitStack()
        self._identity: tuple[int, int] | None = None
        self._has_begun = False  # Stays False for a run that is already finished.

    def __enter__(self) -> Self:
        if self._is_chief:
            with files.writing(self._given_path):
                files.make_folder(self.path)
            self._lock.enter_context(locked(self.path))
            self._identity = files.identity(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def begin(self, seed: int, resumed: bool, saves: bool) -> bool:
        """Makes the run's first writes, setting aside an earlier run's outputs. Call it after all checks pass.

        Returns whether the run starts again because it ended before its first checkpoint.
        """
        if not self._is_chief:
            return False
        self.check_still_ours()
        outputs, marker = self._outputs, os.path.join(self.path, _UNSAVED)
        killed_early = files.exists(marker)
        starts_again = killed_early and saves and outputs.seed == seed

        aside = None
        with files.writing(self._given_path):
            if not resumed and not starts_again:
                settings = read_settings(self.path) if outputs.find(SETTINGS) else {}
                aside = outputs.set_aside(settings.get("trainer", {}).get("validate_on", []))
            if saves and not resumed:
                files.touch(marker)
            else:
                files.remove(marker)
            outputs.seed = seed
            outputs.save()
        self._has_begun = True
        if aside and not killed_early:
            warn(
                f"{self._given_path} holds the curves or files of a run with no checkpoints, so this run starts anew. "
                f"They are now in {aside}."
            )
        return starts_again and not resumed

    def path_of(self, name: str) -> str:
        """Where `write` has put a file, or else the plain path."""
        inside = name_within(self.path, name)
        outputs = self._outputs if self._is_chief else Outputs.read(self.path)
        return self._joined((inside and outputs.find(inside)) or name)

    def write(self, name: str, write: Callable[[str], object]) -> None:
        """Has `write` make a file or a folder at a scratch path, and puts that in place.

        Inside the run's directory it replaces only the run's own files. A path outside it is used as given.
        """
        if not self._is_chief:
            return
        self.check_still_ours()
        inside = name_within(self.path, name)
        if inside is None:
            with files.replacing(self._joined(name)) as scratch:
                write(scratch)
            return
        own = self._outputs.find(inside)
        is_internal = is_description(inside) or inside == HISTORY_FILE  # Renaming these needs no warning.
        if not self._has_begun and not self._is_writable():
            if own is None and not is_internal:
                warn(f"{self._given_path} is read-only, so {name} is not written. Give a path outside it.")
            return
        place = self._outputs.place_for(inside)
        if place not in (inside, own) and not is_internal:
            taken, free = (os.path.join(self._given_path, each) for each in (inside, place))
            warn(f"{taken} was not written by this run, so it stays as it is. The run writes {free} instead.")
        with files.replacing(self._joined(place)) as scratch:
            write(scratch)
            self._outputs.add(place, scratch)

    def write_settings(self, settings: dict[str, Any]) -> None:
        self.check_still_ours()
        with files.writing(self._given_path):
            self.write(SETTINGS, lambda path: Path(path).write_text(json.dumps(settings, indent=2) + "\n"))

    def mark_finished(self) -> None:
        if self._is_chief:
            self.check_still_ours()
            mark_saved(self.path)

    def check_still_ours(self) -> None:
        check_identity(self.path, self._identity)

    @functools.cached_property
    def _outputs(self) -> Outputs:
        return Outputs.read(self.path)

    def _joined(self, name: str) -> str:
        return os.path.join(self.path, name) if files.is_local(name) else name

    def _is_writable(self) -> bool:
        probe = os.path.join(self.path, f"{files.PARTIAL}probe")
        try:
            files.touch(probe)
        except OSError:
            return False
        files.remove(probe)
        return True
