"""`tf-trainer runs`: a row for each run, with the settings in which the runs differ and their last and best results."""

import collections
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from trainer.backend import files
from trainer.checkpoints import directory
from trainer.history import History, split_and_tag
from trainer.logs.flat import flatten
from trainer.messages import suggest, warn

Row = dict[str, Any]
_UNINTERESTING = ("run_dir", "progress", "run.compile", "changes")


def is_run(path: str) -> bool:
    return directory.stored_seed(path) is not None


def of_runs(folders: list[str], sort: str | None = None) -> str:
    paths = list(_runs_in(map(os.path.expanduser, folders)))
    if not paths:
        raise FileNotFoundError(f"There is no run in {' or '.join(folders)}. Give a run_dir, or a folder of them.")
    histories = [_load(path) for path in paths]
    settings = [_settings(history) for history in histories]
    results = [_results(history) for history in histories]
    columns = ["run", *_differing(settings), *_names(results)]
    rows = [{"run": history.run_dir} | a | b for history, a, b in zip(histories, settings, results, strict=True)]
    if sort is not None:
        if sort not in columns:
            raise ValueError(f"The table has no column {sort!r} to sort by. {suggest(sort, columns)}")
        rows.sort(key=lambda row: _rank(row.get(sort)))
    return _aligned([columns, *([_cell(row, column) for column in columns] for row in rows)])


def _runs_in(folders: Iterable[str]) -> Iterator[str]:
    """Each once. Links are followed last, so that a run has its own name and not `latest`."""
    waiting, seen = collections.deque(folders), set()
    while waiting:
        folder = waiting.popleft()
        place = os.path.realpath(folder)
        if place in seen or (files.is_local(folder) and not os.path.isdir(folder)):
            continue
        seen.add(place)
        if is_run(folder):
            yield folder.rstrip("/")
            continue
        paths = [os.path.join(folder, name) for name in files.entries(folder) if not name.startswith(".")]
        waiting.extendleft(reversed([path for path in paths if not os.path.islink(path)]))
        waiting.extend(filter(os.path.islink, paths))


def _load(path: str) -> History:
    try:
        return History.load(path)
    except (OSError, ValueError, RuntimeError) as error:  # One damaged run must not hide the others.
        warn(f"The run in {path} cannot be read: {error}")
        return History(path)


def _settings(history: History) -> Row:
    groups = dict(history.settings)
    flat = flatten(groups.pop("trainer", {}) | groups)
    if isinstance(flat.get("optimizer"), str):  # `optimizer.name` says it too.
        del flat["optimizer"]
    return {name: value for name, value in flat.items() if name not in _UNINTERESTING}


def _results(history: History) -> Row:
    """The last row that was saved, with the loss and all that validation gave; and the row of the lowest loss."""
    if not history.steps:
        return {}
    splits = history.settings.get("trainer", {}).get("validate_on", ["val"])
    columns = {name: column for name, column in history.history.items() if not name.startswith("learning_rate")}
    validation = {name: column for name, column in columns.items() if split_and_tag(name, splits)[0] != "train"}
    shown = {name: column for name, column in columns.items() if name == "loss" or not validation} | validation
    row: Row = {"time": history.timing.get("total"), "step": history.steps[-1]}
    row |= {name: column[-1] for name, column in shown.items()}
    judge = next((columns[name] for name in [*(f"{split}_loss" for split in splits), "loss"] if name in columns), None)
    if judge:
        best = min(range(len(judge)), key=lambda index: _rank(judge[index]))
        row["best_step"] = history.steps[best]
        row |= {f"best_{name}": column[best] for name, column in (validation or shown).items()}
    return row


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _differing(settings: list[Row]) -> list[str]:
    found = []
    for name in _names(settings):
        # That SGD has no beta_1 is no difference beyond the optimizer's name.
        rows = [row for row in settings if name in row or (row and not name.startswith("optimizer."))]
        if any(row.get(name) != rows[0].get(name) for row in rows):
            found.append(name)
    return found


def _rank(value: Any) -> tuple[int, Any]:
    """Numbers, then words, then what is missing."""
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
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in " ".join(str(value).split()))


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
