"""run.json: the run's seed, and which files in its directory it wrote. A run never touches the other files.

Where a name is taken by a file of the user's, the run's file gets a prefix: `trainer-best.keras`.
"""

import fnmatch
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import attrs

from trainer.backend import files
from trainer.checkpoints import bundles

FILE, SETTINGS, CONFIG = "run.json", "settings.json", "config.yaml"
_PREFIX, _MOST_PREFIXES = "trainer-", 20
_FORMAT = 3


@attrs.define
class Outputs:
    directory: str
    file: str
    """The record's own file name, which also gets a prefix if the user has a run.json."""
    seed: int | None = None
    names: list[str] = attrs.Factory(list)
    digests: dict[str, list[str]] = attrs.Factory(dict)
    """Old and new digest (a kill can leave either) of the settings and the config, to detect the user's edits."""

    @classmethod
    def read(cls, directory: str) -> "Outputs":
        """Loads the record, which is empty if no run has begun. A damaged record is treated as the user's file."""
        free = []
        for name in _choices(FILE):
            try:
                record = json.loads(files.read(os.path.join(directory, name)))
            except FileNotFoundError:
                free.append(name)
                if name == FILE:  # A prefixed record may outlast the user's run.json.
                    continue
                break
            except (ValueError, IsADirectoryError):
                continue
            if _is_a_record(record):
                names = record.get("outputs", []) + ([] if "format" in record else _unrecorded(directory, record))
                names = [each for each in dict.fromkeys(names) if name_within(directory, each) == each]
                return cls(directory, name, record["seed"], names, record.get("digests", {}))
        return cls(directory, free[0])

    def save(self) -> None:
        record = {"seed": self.seed, "outputs": self.names, "digests": self.digests, "format": _FORMAT}
        files.write(self._path(self.file), json.dumps(record, indent=2) + "\n")

    def find(self, name: str) -> str | None:
        """The name under which the run last wrote this file."""
        return next((choice for choice in reversed(_choices(name)) if choice in self.names), None)

    def place_for(self, name: str) -> str:
        """The name under which the run may write this file."""
        own, choices = self.find(name), _choices(name)
        if own is not None and not self._was_edited(own):
            return own
        for choice in choices[choices.index(own or name) :]:
            if not files.exists(self._path(choice)):
                return choice
        raise FileExistsError(f"{self._path(name)} is not this run's, so it cannot be replaced. Move it away.")

    def add(self, name: str, new_file: str) -> None:
        """Records that the run wrote `name`. Call it before `new_file` is moved there."""
        if name in self.names and not is_description(name):
            return
        if is_description(name):
            self.digests[name] = [_digest(path) for path in (self._path(name), new_file) if files.exists(path)]
        self.names = list(dict.fromkeys([*self.names, name]))
        self.save()

    def set_aside(self, splits: list[str]) -> str | None:
        """Moves an earlier run's results and curves to a new folder, and returns that. None if there were none."""
        present = [name for name in self.names if files.exists(self._path(name))]
        results = [name for name in present if not is_description(name)] + list(self._event_files(splits))
        aside = None
        if results:
            folders = (self._path(f"earlier-{number}") for number in itertools.count(1))
            aside = next(folder for folder in folders if not files.exists(folder))
            for name in results + [name for name in present if is_description(name) and not self._was_edited(name)]:
                if files.exists(self._path(name)):  # It may have been moved with its parent folder.
                    files.move(self._path(name), os.path.join(aside, name))
        self.names = [name for name in present if files.exists(self._path(name))]
        return aside

    def _event_files(self, splits: list[str]) -> Iterator[str]:
        for folder in dict.fromkeys(["", "train", "val", *splits]):
            for name in fnmatch.filter(files.entries(self._path(folder)), files.EVENTS):
                if name_within(self.directory, os.path.join(folder, name)):
                    yield os.path.join(folder, name)

    def _was_edited(self, name: str) -> bool:
        path = self._path(name)
        return name in self.digests and files.exists(path) and _digest(path) not in self.digests[name]

    def _path(self, name: str) -> str:
        return os.path.join(self.directory, name)


def name_within(directory: str, name: str) -> str | None:
    """The path relative to `directory`, or None if it leads outside, including through `..` or a symlink."""
    path = os.path.join(directory, name) if files.is_local(name) else name
    if files.is_local(path):
        folder, last = os.path.split(path.rstrip(os.sep))
        directory, path = os.path.realpath(directory), os.path.join(os.path.realpath(folder), last)
    inside, path = os.path.join(os.path.normpath(directory), ""), os.path.normpath(path)
    return path.removeprefix(inside) if path.startswith(inside) else None


def is_description(name: str) -> bool:
    """Whether it is the settings or the config, under any prefix."""
    return name.replace(_PREFIX, "") in (SETTINGS, CONFIG)


def _choices(name: str) -> list[str]:
    """The names that a file of the run may have, in order of preference."""
    folder, last = os.path.split(name)
    return [os.path.join(folder, _PREFIX * count + last) for count in range(_MOST_PREFIXES)]


def _digest(path: str) -> str:
    return bundles.digest(files.read(path))[:16]


def _is_a_record(record: Any) -> bool:
    if not isinstance(record, dict) or not {"seed"} <= record.keys() <= {"seed", "outputs", "digests", "format"}:
        return False
    names = record.get("outputs", [])
    return isinstance(record["seed"], int | None) and isinstance(names, list) and all(isinstance(n, str) for n in names)


def _unrecorded(directory: str, record: dict[str, Any]) -> list[str]:
    """What formats 1 and 2 wrote and did not list."""
    patterns = ["saved_model", "saved_model-*"]
    settings = os.path.join(directory, SETTINGS)
    if "outputs" not in record:
        patterns += ["history.csv", "best.keras", "best-*.keras", "diverged"]
    elif files.exists(settings):
        patterns = [SETTINGS, *(patterns if b"ExportSavedModel" in files.read(settings) else [])]
    return [name for pattern in patterns for name in fnmatch.filter(files.entries(directory), pattern)]
