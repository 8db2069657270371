"""What TensorBoard gets: curves, the settings and the graph. A log that cannot be written never ends training."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import files, patching
from trainer.logs import heat_map, layer_ranking
from trainer.logs.event_file import EventFile
from trainer.logs.flat import flatten
from trainer.messages import warn

_GRAPH_BYTES = 16 << 20
_LOCAL_SECONDS, _BUCKET_SECONDS = 2, 120  # Between flushes that nobody asked for.
_TOP = ""  # The run's directory itself. HParams looks for a run's results only in and under the folder of its settings.
_OF_LAYERS = ("gradient_norm", "update_ratio")
Summary = tf.compat.v1.Summary
_SCALAR = Summary.Value(
    metadata={"plugin_data": {"plugin_name": "scalars"}, "data_class": "DATA_CLASS_SCALAR"},
    tensor=tf.make_tensor_proto(0.0),
)
_IMAGE = {"plugin_data": {"plugin_name": "images"}, "data_class": "DATA_CLASS_BLOB_SEQUENCE"}


class Events:
    """Until it is opened, it writes nothing."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._flushed_at = clock()
        self._directory: str | None = None
        self._first_step = 0
        self._files: dict[str, EventFile | None] = {}  # None for one that could not be opened.
        self._written_up_to: dict[tuple[str, str], int] = {}  # A resumed run may come to its first points again.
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
        if any(tag.startswith(f"{_OF_LAYERS[-1]}/") for tag in values):
            self._write(split, step=step, summary=_text("layers", layer_ranking.text(_OF_LAYERS, values)))
            if not self._has_layout:
                self._has_layout = True
                self._write("train", summary=_layers_layout())
        results = {_result_tag(split, tag): value for tag, value in values.items() if (split, tag) in self._results}
        if results:
            self._write_scalars(_TOP, step, results)
        if self._clock() - self._flushed_at >= _LOCAL_SECONDS:
            self.flush(urgent=False)

    def matrix(self, split: str, step: int, tag: str, array: np.ndarray) -> None:
        """A heat map on the Images page, with the first axis running down."""
        if self._file(split) is None or step <= self._written_up_to.get((split, tag), -1) or not np.size(array):
            return
        pixels = heat_map.draw(array)
        with files.on_this_host():
            png = tf.io.encode_png(pixels).numpy()
        height, width, _ = pixels.shape
        summary = Summary()
        summary.value.add(tag=tag, metadata=_IMAGE, tensor=tf.make_tensor_proto([b"%d" % width, b"%d" % height, png]))
        self._write(split, step=step, summary=summary)

    def describe(
        self, name: str, step: int, settings: dict[str, Any], results: list[tuple[str, str]], graph: tf.Graph | None
    ) -> None:
        """The settings, as text and in the HParams table beside the `results`; and for a new run the graph.

        HParams is given no list of columns, as it would hold every run to the list of one. It then shows the settings
        that differ, and the first five curves. The results are copied to the top folder in order to be those.
        """
        if self._directory is None:
            return
        from tensorboard.plugins.hparams import summary_v2 as hparams

        self._results = set(results)
        flat = {_as_utf8(key): _for_hparams(value) for key, value in flatten(settings).items()}
        hyperparameters = hparams.hparams_pb(flat, trial_id="")  # Its path then names the run, and no two are merged.
        self._write(_TOP, summary=Summary.FromString(hyperparameters.SerializeToString()))
        self._write("train", step=step, summary=_text("settings", _table(name, flat)))
        if step == 0 and graph is not None:
            definition = graph.as_graph_def()
            if definition.ByteSize() < _GRAPH_BYTES:
                self._write("train", graph_def=definition.SerializeToString())
        self.flush()

    def flush(self, urgent: bool = True) -> None:
        """In a bucket each flush makes a file, so there one that is not urgent is made only now and then."""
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
            # A callback's `with writer.as_default()` flushes too.
            self._patches.enter_context(patching.replaced(file.writer, "flush", self._guard()(file.writer.flush)))
        return file

    def _write_scalars(self, split: str, step: int, values: dict[str, float]) -> None:
        """One op for all of them: `tf.summary.scalar` costs as much as a small step."""
        if self._file(split) is None:
            return
        summary = Summary()
        for tag, value in values.items():
            if step > self._written_up_to.get((split, tag), -1):
                summary.value.append(_SCALAR)
                summary.value[-1].tag, summary.value[-1].tensor.float_val[0] = tag, value
        if summary.value:
            self._write(split, step=step, summary=summary)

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


def _result_tag(split: str, tag: str) -> str:
    """As the history names it, in a group of its own. The capital makes it sort before the other curves."""
    return f"Results/{tag}" if split == "train" else f"Results/{split}_{tag}"


def _layers_layout() -> Any:
    """For the Custom Scalars page: all layers in one chart, where the odd one stands out."""
    from tensorboard.plugins.custom_scalar import layout_pb2

    charts = [{"title": name, "multiline": {"tag": [f"^{name}/"]}} for name in _OF_LAYERS]
    layout = layout_pb2.Layout(category=[{"title": "layers", "chart": charts}])
    return _text("custom_scalars__config__", layout.SerializeToString(), plugin="custom_scalars")


def _for_hparams(value: Any) -> Any:
    """A value that HParams can send to a browser."""
    if isinstance(value, str):
        return _as_utf8(value)
    if isinstance(value, int | float) and abs(value) < math.inf:
        return value
    return "None" if value is None else json.dumps(value)


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _table(title: str, settings: dict[str, Any]) -> str:
    rows = "".join(f"| {_cell(name)} | {_cell(value, as_code=True)} |\n" for name, value in settings.items())
    return f"| setting | {_cell(title)} |\n|---|---|\n{rows}"


def _cell(value: Any, as_code: bool = False) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))
    if as_code and re.fullmatch(r"[^<>&|`\\]+", text):
        return f"`{text}`"
    return re.sub(r"[][<>&|`*\\]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", text)


def _text(tag: str, text: str | bytes, plugin: str = "text") -> Any:
    summary = Summary()
    tensor = {"dtype": "DT_STRING", "string_val": [tf.compat.as_bytes(text)]}
    summary.value.add(tag=tag, metadata={"plugin_data": {"plugin_name": plugin}}, tensor=tensor)
    return summary
