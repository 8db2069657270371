"""The history as a CSV file."""

import csv
import os

import attrs

from callbacks.keras_names import explained
from trainer import Callback, Run


@explained
@attrs.define(eq=False, slots=False)
class CSVLog(Callback):
    """The history as a CSV file, with each row once however often the run resumes. Example: `CSVLog()`

    A relative `path` starts from the run's directory.
    """

    path: str = attrs.field(default="history.csv", converter=os.fspath)
    _names: list[str] = attrs.field(init=False, repr=False, factory=list)
    _last_row: dict = attrs.field(init=False, repr=False, factory=dict)

    def on_start(self, run: Run) -> None:
        self._rewrite(run)

    def on_validation(self, run: Run) -> None:
        # A bucket has no cheap append, and a new name needs a new header.
        if "://" in run.dir + self.path or _names(run) != self._names:
            self._rewrite(run)
        elif run.is_chief:
            self._last_row = _row(run, -1)
            with open(run.path(self.path), "a", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerow(self._cells(run, -1))

    def on_log(self, run: Run, step: int, values: dict[str, float]) -> None:
        """A later callback may have added to the row with `run.log`."""
        if run.is_chief and run.history.steps and repr(_row(run, -1)) != repr(self._last_row):
            self._rewrite(run)

    def _rewrite(self, run: Run) -> None:
        def write(path: str) -> None:
            with open(path, "w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file, lineterminator="\n")
                writer.writerow(["step", *(_heading(name) for name in self._names)])
                writer.writerows(self._cells(run, index) for index in range(len(run.history.steps)))

        self._names = _names(run)
        self._last_row = _row(run, -1) if run.history.steps else {}
        run.write_file(self.path, write)

    def _cells(self, run: Run, index: int) -> list[object]:
        row = _row(run, index)
        return [run.history.steps[index], *(row.get(name, "") for name in self._names)]


def _names(run: Run) -> list[str]:
    return list(dict.fromkeys([*run.names, *run.history.history]))


def _row(run: Run, index: int) -> dict[str, float]:
    return {name: column[index] for name, column in run.history.history.items()}


def _heading(name: str) -> str:
    """On one line, distinct from the column of steps, and no formula to a spreadsheet."""
    if name == "step":
        return "step (reported)"
    name = name if name.isprintable() else repr(name)[1:-1]
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
