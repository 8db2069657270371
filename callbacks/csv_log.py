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
    _last_row: list = attrs.field(init=False, repr=False, factory=list)

    def on_start(self, run: Run) -> None:
        self._rewrite(run)

    def on_validation(self, run: Run) -> None:
        # A bucket has no cheap append, and a new name needs a new header.
        if "://" in run.dir + self.path or _names(run) != self._names:
            self._rewrite(run)
        elif run.is_chief:
            self._last_row = self._row(run, -1)
            _write(run.path(self.path), "a", [self._last_row])

    def on_log(self, run: Run, step: int, values: dict[str, float]) -> None:
        """Rewrites the file if a later callback has added to the row with `run.log`."""
        if not run.is_chief or not run.history.steps:
            return
        if _names(run) != self._names or repr(self._row(run, -1)) != repr(self._last_row):  # By repr, for NaN.
            self._rewrite(run)

    def _rewrite(self, run: Run) -> None:
        self._names = _names(run)
        rows = [["step", *map(_heading, self._names)], *(self._row(run, i) for i in range(len(run.history.steps)))]
        self._last_row = rows[-1]
        run.write_file(self.path, lambda path: _write(path, "w", rows))

    def _row(self, run: Run, index: int) -> list:
        columns = run.history.history
        return [run.history.steps[index], *(columns[name][index] if name in columns else "" for name in self._names)]


def _write(path: str, mode: str, rows: list[list]) -> None:
    with open(path, mode, newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _names(run: Run) -> list[str]:
    return list(dict.fromkeys([*run.names, *run.history.history]))


def _heading(name: str) -> str:
    """Escapes a column name: one line, distinct from "step", and not a spreadsheet formula."""
    if name == "step":
        return "step (reported)"
    name = name if name.isprintable() else repr(name)[1:-1]
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
