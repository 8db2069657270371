"""Where a run's numbers go: TensorBoard and the console. A new logger is a callback with `on_log`."""

import contextlib
from collections.abc import Iterator, Sequence

from trainer.history import split_and_tag
from trainer.logs.console import Console
from trainer.logs.events import Events


class Reporter:
    def __init__(self, shows_progress: bool, splits: Sequence[str]) -> None:
        self.events, self.console = Events(), Console(shows_progress)
        self._splits = list(splits)

    def tags(self, names: Sequence[str]) -> list[tuple[str, str]]:
        """TensorBoard's split and tag for each name of the history."""
        return [split_and_tag(name, self._splits) for name in names]

    def point(self, step: int, values: dict[str, float]) -> None:
        by_split: dict[str, dict[str, float]] = {}
        for (split, tag), value in zip(self.tags(list(values)), values.values(), strict=True):
            by_split.setdefault(split, {})[tag] = value
        for split, its_values in by_split.items():
            self.events.scalars(split, step, its_values)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        with contextlib.closing(self.console), contextlib.closing(self.events):
            yield
