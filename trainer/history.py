"""A run's history: one row of results for each validation."""

import math
import os
from typing import Any

import attrs

from trainer.checkpoints import directory, format
from trainer.checkpoints.store import Checkpoints
from trainer.logs.flat import flatten


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Install it: pip install matplotlib") from error
    return pyplot


@attrs.define
class History:
    """A row for each validation of the whole run, across restarts. Example: `history.history["val_loss"][-1]`"""

    run_dir: str
    history: dict[str, list[float]] = attrs.Factory(dict)
    steps: list[int] = attrs.Factory(list)
    """The step at which each row ended."""
    settings: dict[str, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """What `run.settings` was at the run's last start."""
    epoch: list[int] = attrs.field(factory=list, repr=False)
    """The epoch in which each row ended, from 0."""
    timing: dict[str, float] = attrs.field(factory=dict, eq=False, repr=False)
    """Seconds over all restarts: "total", "compiling", "steps", "input", "validation", "hooks" and "checkpoints"."""
    params: dict[str, Any] = attrs.field(factory=dict, eq=False, repr=False)
    """As in Keras: "epochs", "steps" in each, and "verbose"."""

    @classmethod
    def load(cls, run_dir: str | os.PathLike) -> "History":
        """The rows that a run has saved, with no module. Example: `History.load("runs/first").settings`"""
        return load_with_progress(os.path.expanduser(os.fspath(run_dir)))[0]

    @property
    def flat_settings(self) -> dict[str, Any]:
        """The settings under dotted names, as a table or a logger wants them. Example: `{"module.width": 64}`"""
        return flatten(self.settings)

    def add(self, step: int, epoch: int, row: dict[str, float]) -> None:
        """Appends a row. A name that only some rows have is NaN in the others."""
        self.steps.append(step)
        self.epoch.append(epoch)
        for column in self.history.values():
            column.append(math.nan)
        self.update_last_row(row)

    def update_last_row(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name not in self.history:
                self.history[name] = [math.nan] * len(self.steps)
            self.history[name][-1] = value

    def plot(self, path: Any = None) -> Any:
        """Draws a panel for each name, with training and validation together. Returns the matplotlib figure.

        Example: `history.plot("history.png")`
        """
        if not self.steps:
            raise ValueError("There is nothing to plot: the run was paused before its first row ended.")
        panels = self._panels()
        columns = min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = pyplot().figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for index, (title, curves) in enumerate(panels.items()):
            axes = figure.add_subplot(rows, columns, index + 1, title=title, xlabel="step")
            for split, values in curves.items():
                axes.plot(self.steps, values, marker="." if len(self.steps) < 50 else "", label=split)
            axes.grid(alpha=0.3)
            if list(curves) != ["train"]:
                axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def _panels(self) -> dict[str, dict[str, list[float]]]:
        splits = self.settings.get("trainer", {}).get("validate_on", ["val"])
        panels: dict[str, dict[str, list[float]]] = {}
        for name, values in self.history.items():
            split, title = split_and_tag(name, splits)
            panels.setdefault(title, {})[split] = values
        return panels


def load_with_progress(path: str) -> tuple[History, format.Progress | None]:
    """Also returns the progress in the newest checkpoint, if the run has saved."""
    settings = directory.read_settings(path)
    state = Checkpoints(path).load(tensors=False)
    if state is not None:
        saved = format.from_disk(state)
        loop = saved.loop
        return History(path, loop.history, loop.row_steps, settings, loop.row_epochs, saved.timing), loop
    if not settings:
        raise FileNotFoundError(f"There is no run in {path}. Give the run_dir of a fit.")
    return History(path, settings=settings, **format.read_history(directory.own_file(path, format.HISTORY_FILE))), None


def split_and_tag(name: str, splits: list[str]) -> tuple[str, str]:
    """("val", "loss") for "val_loss", and ("train", "loss") for "loss"."""
    for split in sorted(splits, key=len, reverse=True):
        if name.startswith(f"{split}_"):
            return split, name.removeprefix(f"{split}_")
    return "train", name
