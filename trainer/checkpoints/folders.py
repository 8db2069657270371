"""The folders in checkpoints/: their names, and how one is added or removed atomically without a rename.

While a folder is being written or removed, a marker file sits beside it, and readers ignore the folder.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from trainer.backend import files
from trainer.checkpoints import manifest

_NAME = re.compile(r"step-\d{9,}(-\d+)?")
_MARKER = ".unfinished"


def step_of(name: str) -> int:
    return _order(name)[0]


def _order(name: str) -> tuple[int, int]:
    step, _, repeat = name.removeprefix("step-").partition("-")
    return int(step), int(repeat or 0)


class Folders:
    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def names(self) -> list[str]:
        """The names of the finished checkpoints, oldest first."""
        entries = set(files.entries(self.root))
        names = [name for name in entries if _NAME.fullmatch(name) and name + _MARKER not in entries]
        if not files.is_local(self.root):
            # In a bucket, a folder with no manifest is what a killed save left.
            names = [name for name in names if self._has_manifest(name)]
        return sorted(names, key=_order)

    def begin(self, step: int) -> str:
        """Reserves a new folder's name. Readers ignore the folder until `finishing` has exited.

        A second save at the same step gets its own name, so that the first stays intact until the second is complete.
        """
        repeats = [_order(name)[1] for name in self.names() if step_of(name) == step]
        name = f"step-{step:09d}-{max(repeats) + 1}" if repeats else f"step-{step:09d}"
        self._mark(name)
        return name

    @contextlib.contextmanager
    def finishing(self, name: str) -> Iterator[str]:
        try:
            yield self.path(name)
        except BaseException:
            with contextlib.suppress(OSError):  # The next save tries again.
                self._discard(name)
            raise
        files.remove(self.path(name + _MARKER))
        files.sync(self.root)
        files.sync(os.path.dirname(self.root))

    def remove(self, name: str) -> None:
        if self._has_manifest(name):  # A folder with no manifest is not ours.
            self._mark(name)
            self._discard(name)

    def set_aside(self, name: str) -> None:
        """Renames a damaged checkpoint instead of deleting it, as it may be repairable."""
        aside = f"damaged-{name}"
        while files.exists(self.path(aside)):
            aside = f"damaged-{aside}"
        if files.exists(self.path(name)):
            files.move(self.path(name), self.path(aside))

    def clear_debris(self) -> None:
        """Removes what a killed save left."""
        for entry in files.entries(self.root):
            name = entry.removesuffix(_MARKER)
            if entry.startswith(files.PARTIAL):
                files.remove(self.path(entry))
            elif entry.endswith(_MARKER) and _NAME.fullmatch(name):
                self._discard(name)

    def _has_manifest(self, name: str) -> bool:
        return files.exists(os.path.join(self.path(name), manifest.FILE))

    def _mark(self, name: str) -> None:
        files.touch(self.path(name + _MARKER))

    def _discard(self, name: str) -> None:
        files.remove(self.path(name))
        files.remove(self.path(name + _MARKER))
