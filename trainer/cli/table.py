"""`tf-trainer runs`: a row for each run, with the settings that differ, its status, and its last and best results."""

import collections
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from trainer.backend import files
from trainer.checkpoints import directory, format
from trainer.history import History, load_with_progress, split_and_tag
from trainer.logs.flat import flatten, printable
from trainer.messages import suggest, warn
from trainer.model.rates import Length

Row = dict[str, Any]
_UNINTERESTING = ("run_dir", "progress", "run.compile", "changes")


def of_runs(folders: list[str], sort: str | None, width: int | None) -> str:
    paths = list(_runs_in(map(os.path.expanduser, folders)))
    if not paths:
        raise FileNotFoundError(f"There is no run in {' or '.join(folders)}. Give a run_dir, or a folder of them.")
    settings, results = zip(*map(_load, paths), strict=True)
    columns = ["run", *_differing(settings), *_names(results)]
    rows = [{"run": path} | a | b for path, a, b in zip(paths, settings, results, strict=True)]
    if sort is not None:
        if sort not in columns:
            raise ValueError(f"The table has no column {sort!r} to sort by. {suggest(sort, columns)}")
        rows.sort(key=lambda row: _rank(row.get(sort)))
    return _aligned([[column, *(_cell(row, column) for row in rows)] for column in columns], width)


def _runs_in(folders: Iterable[str]) -> Iterator[str]:
    """Finds each run once. Symlinks are followed last, so that a run is listed by its own name, not as `latest`."""
    waiting, seen = collections.deque(folders), set()
    while waiting:
        folder = waiting.popleft()
        place = os.path.realpath(folder)
        if place in seen or (files.is_local(folder) and not os.path.isdir(folder)):
            continue
        seen.add(place)
        if directory.stored_seed(folder) is not None:
            yield folder.rstrip("/")
            continue
        paths = [os.path.join(folder, name) for name in files.entries(folder) if not name.startswith(".")]
        waiting.extendleft(reversed([path for path in paths if not os.path.islink(path)]))
        waiting.extend(filter(os.path.islink, paths))


def _load(path: str) -> tuple[Row, Row]:
    """The run's settings, and its status with its results."""
    try:
        history, loop = load_with_progress(path)
        return _settings(history), {"status": _status(history, loop)} | _results(history)
    except (OSError, ValueError, RuntimeError) as error:  # One damaged run must not hide the others.
        warn(f"The run in {path} cannot be read: {error}")
        return {}, {}


def _status(history: History, loop: format.Progress | None) -> str | None:
    """Whether the same `fit` would find the run finished. None where the run saves too little to tell."""
    given = history.settings.get("trainer", {})
    if given.get("checkpoint_every") is None:
        return None
    if loop is None or loop.step_hooks_due or loop.epoch_ended or loop.row_steps[-1:] != [loop.step]:
        return "unfinished"
    if loop.stopped:
        return "stopped"
    length = Length.from_limits(given.get("max_steps"), given.get("max_epochs"), given.get("max_time"))
    return "finished" if length.reached(loop.step, loop.epoch) else "unfinished"


def _settings(history: History) -> Row:
    groups = dict(history.settings)
    flat = flatten(groups.pop("trainer", {}) | groups)
    if isinstance(flat.get("optimizer"), str):  # `optimizer.name` says it too.
        del flat["optimizer"]
    return {name: value for name, value in flat.items() if name not in _UNINTERESTING}


def _results(history: History) -> Row:
    """The loss and validation results of the last saved row, and of the row with the lowest loss."""
    if not history.steps:
        return {}
    splits = history.settings.get("trainer", {}).get("validate_on", ["val"])
    columns = {name: column for name, column in history.history.items() if not name.startswith("learning_rate")}
    validation = {name: column for name, column in columns.items() if split_and_tag(name, splits)[0] != "train"}
    shown = {name: column for name, column in columns.items() if name == "loss" or not validation} | validation
    row: Row = {"time": history.timing.get("total"), "step": history.steps[-1]}
    row |= {name: column[-1] for name, column in shown.items()}
    loss_names = [*(f"{split}_loss" for split in splits), "loss"]
    if losses := next((columns[name] for name in loss_names if name in columns), None):
        best = min(range(len(losses)), key=lambda index: _rank(losses[index]))
        row["best_step"] = history.steps[best]
        row |= {f"best_{name}": column[best] for name, column in (validation or shown).items()}
    return row


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _differing(settings: Sequence[Row]) -> list[str]:
    found = []
    for name in _names(settings):
        # A setting that another optimizer lacks, such as beta_1 for SGD, does not count as a difference.
        rows = [row for row in settings if name in row or (row and not name.startswith("optimizer."))]
        if any(row.get(name) != rows[0].get(name) for row in rows):
            found.append(name)
    return found


def _rank(value: Any) -> tuple[int, Any]:
    """A sort key: numbers, then strings, then missing values."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return 2, 0
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _cell(row: Row, column: str) -> str:
    value = row.get(column)
    if value is None or value == []:
        return "-"
    if column == "time":
        return tqdm.format_interval(value)
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return printable(" ".join(str(value).split()))


def _aligned(columns: list[list[str]], width: int | None) -> str:
    """Columns that do not fit the width go into further tables, each of which begins with the runs' names."""
    names, *rest = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    tables = [names]
    for column in rest:
        if width and tables[-1] is not names and len(f"{tables[-1][0]}  {column[0]}") > width:
            tables.append(names)
        tables[-1] = [f"{line}  {cell}" for line, cell in zip(tables[-1], column, strict=True)]
    return "\n\n".join("\n".join(map(str.rstrip, table)) for table in tables)
