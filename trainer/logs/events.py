"""What TensorBoard gets: curves, the settings and the graph. A log that cannot be written never ends training."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import files, patching
from trainer.logs import summaries
from trainer.logs.event_file import EventFile
from trainer.messages import warn

_GRAPH_BYTES = 16 << 20
_LOCAL_SECONDS, _BUCKET_SECONDS = 2, 120  # Between periodic flushes.
_TOP = ""  # The run's directory itself. HParams looks for a run's results only in and under the folder of its settings.


class Events:
    """Writes a run's TensorBoard events. Before `open`, every write is a no-op."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._flushed_at = clock()
        self._directory: str | None = None
        self._first_step = 0
        self._files: dict[str, EventFile | None] = {}  # None for one that could not be opened.
        self._written_up_to: dict[tuple[str, str], int] = {}  # A resumed run may log its first points again.
        self._results: set[tuple[str, str]] = set()
        self._has_warned = self._has_layout = False
        self._patches = contextlib.ExitStack()

    @property
    def writer(self) -> Any:
        file = self._files.get("train")
        return file.writer if file else tf.summary.create_noop_writer()

    def open(self, directory: str, step: int, splits: list[str]) -> None:
        """Starts new files that hold the old events up to `step`, so that a resumed run draws one clean curve."""
        self._directory = files.absolute(directory)
        self._first_step = step
        for split in splits:
            self._file(split)

    def scalars(self, split: str, step: int, values: dict[str, float]) -> None:
        self._write_scalars(split, step, values)
        if summaries.has_layer_stats(values):
            self._write(split, step=step, summary=summaries.layer_ranking(values))
            if not self._has_layout:
                self._has_layout = True
                self._write("train", summary=summaries.layers_layout())
        # Copy the results to a group of their own, named as in the history. The capital R makes it sort first.
        prefix = "Results/" if split == "train" else f"Results/{split}_"
        results = {prefix + tag: value for tag, value in values.items() if (split, tag) in self._results}
        self._write_scalars(_TOP, step, results)
        if self._clock() - self._flushed_at >= _LOCAL_SECONDS:
            self.flush(urgent=False)

    def matrix(self, split: str, step: int, tag: str, array: np.ndarray) -> None:
        """A heat map on the Images page, with the first axis running down."""
        if self._is_new(split, tag, step) and np.size(array):
            self._write(split, step=step, summary=summaries.matrix(tag, array))

    def describe(
        self, name: str, step: int, settings: dict[str, Any], results: list[tuple[str, str]], graph: tf.Graph | None
    ) -> None:
        """Writes the settings as text and to the HParams table, beside `results`; for a new run, also the graph.

        HParams gets no column list, as one run's list would apply to all runs. It then shows the settings that differ,
        and the first five curves. The results are copied to the top folder so that they are among those five.
        """
        if self._directory is None:
            return
        self._results = set(results)
        self._write(_TOP, summary=summaries.hyperparameters(settings))
        self._write("train", step=step, summary=summaries.settings_table(name, settings))
        if step == 0 and graph is not None:
            definition = graph.as_graph_def()
            if definition.ByteSize() < _GRAPH_BYTES:
                self._write("train", graph_def=definition.SerializeToString())
        self.flush()

    def flush(self, urgent: bool = True) -> None:
        """Flushes every file. In a bucket each flush creates an object, so non-urgent flushes are rate-limited."""
        in_bucket = not files.is_local(self._directory or "")
        if in_bucket and not urgent and self._clock() - self._flushed_at < _BUCKET_SECONDS:
            return
        for file in filter(None, self._files.values()):
            with self._guard():
                file.flush()
        self._flushed_at = self._clock()

    def close(self) -> None:
        while self._files:
            _, file = self._files.popitem()
            if file is not None:
                with self._guard():
                    file.close()
        self._patches.close()
        self._directory = None

    def _file(self, split: str) -> EventFile | None:
        if self._directory is not None and split not in self._files:
            self._files[split] = self._open_file(split, os.path.join(self._directory, split))
        return self._files.get(split)

    def _open_file(self, split: str, folder: str) -> EventFile | None:
        file = None
        with self._guard():
            file = EventFile(folder)
            self._written_up_to |= {(split, tag): step for tag, step in file.take_over(self._first_step).items()}
        if file is not None:
            # Guard the writer's own flush too: a callback's `with writer.as_default()` calls it.
            self._patches.enter_context(patching.replaced(file.writer, "flush", self._guard()(file.writer.flush)))
        return file

    def _is_new(self, split: str, tag: str, step: int) -> bool:
        """Whether the point is not yet written. It opens the file first, which loads the steps already written."""
        return self._file(split) is not None and step > self._written_up_to.get((split, tag), -1)

    def _write_scalars(self, split: str, step: int, values: dict[str, float]) -> None:
        if new := {tag: value for tag, value in values.items() if self._is_new(split, tag, step)}:
            self._write(split, step=step, summary=summaries.scalars(new))

    def _write(self, split: str, **contents: Any) -> None:
        file = self._file(split)
        if file is not None:
            with self._guard():
                file.write(**contents)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"TensorBoard's events cannot be written to {self._directory}: {getattr(error, 'message', error)}. "
                    "Training goes on, but its curves may have gaps. Free some space, or fix the permissions."
                )
