"""The `Summary` messages that TensorBoard's pages read."""

import json
import math
import re
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import files
from trainer.logs import heat_map
from trainer.logs.flat import flatten, printable

Summary = tf.compat.v1.Summary
_SCALAR = Summary.Value(
    metadata={"plugin_data": {"plugin_name": "scalars"}, "data_class": "DATA_CLASS_SCALAR"},
    tensor=tf.make_tensor_proto(0.0),
)
_IMAGE = {"plugin_data": {"plugin_name": "images"}, "data_class": "DATA_CLASS_BLOB_SEQUENCE"}
_LAYER_STATS = ("gradient_norm", "update_ratio")
_LAYERS_SHOWN = 3  # At each end of the ranking.


def scalars(values: dict[str, float]) -> Any:
    """One Summary for all the values, as each `tf.summary.scalar` call costs as much as a small step."""
    summary = Summary()
    for tag, value in values.items():
        summary.value.append(_SCALAR)
        summary.value[-1].tag, summary.value[-1].tensor.float_val[0] = tag, value
    return summary


def matrix(tag: str, array: np.ndarray) -> Any:
    pixels = heat_map.draw(array)
    with files.on_this_host():
        png = tf.io.encode_png(pixels).numpy()
    height, width, _ = pixels.shape
    tensor = tf.make_tensor_proto([b"%d" % width, b"%d" % height, png])
    return Summary(value=[{"tag": tag, "metadata": _IMAGE, "tensor": tensor}])


def hyperparameters(settings: dict[str, Any]) -> Any:
    from tensorboard.plugins.hparams import summary_v2 as hparams

    summary = hparams.hparams_pb(_flat(settings), trial_id="")  # With no id, runs go by path and are not merged.
    return Summary.FromString(summary.SerializeToString())


def settings_table(title: str, settings: dict[str, Any]) -> Any:
    rows = "".join(f"| {_cell(name)} | {_cell(value, as_code=True)} |\n" for name, value in _flat(settings).items())
    return _text("settings", f"| setting | {_cell(title)} |\n|---|---|\n{rows}")


def has_layer_stats(point: dict[str, float]) -> bool:
    return any(tag.startswith("update_ratio/") for tag in point)  # Each optimizer of a dict has a gradient_norm/ too.


def layers_layout() -> Any:
    """For the Custom Scalars page: all layers in one chart."""
    from tensorboard.plugins.custom_scalar import layout_pb2

    charts = [{"title": name, "multiline": {"tag": [f"^{name}/"]}} for name in _LAYER_STATS]
    layout = layout_pb2.Layout(category=[{"title": "layers", "chart": charts}])
    return _text("custom_scalars__config__", layout.SerializeToString(), plugin="custom_scalars")


def layer_ranking(point: dict[str, float]) -> Any:
    """Names the layers at both extremes. The chart hides them, as TensorBoard ignores outliers."""
    lines = []
    for kind in _LAYER_STATS:
        rows = [(value, tag.partition("/")[2]) for tag, value in point.items() if tag.startswith(f"{kind}/")]
        rows.sort(key=lambda row: -math.inf if math.isnan(row[0]) else -row[0])
        if len(rows) > 2 * _LAYERS_SHOWN + 1:
            rows[_LAYERS_SHOWN:-_LAYERS_SHOWN] = [(rows[len(rows) // 2][0], f"(the median of {len(rows)} layers)")]
        lines += [f"{kind}, highest first:", *(f"{value:10.3g}  {' '.join(name.split())}" for value, name in rows), ""]
    return _text("layers", "\n".join(f"    {line}" for line in lines))  # A code block, so that names stay text.


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings flattened, with only values that HParams can send to a browser."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return value.encode(errors="backslashreplace").decode()
        if isinstance(value, int | float) and abs(value) < math.inf:
            return value
        return "None" if value is None else json.dumps(value)

    return {plain(name): plain(value) for name, value in flatten(settings).items()}


def _cell(value: Any, as_code: bool = False) -> str:
    """Escapes a value for a table cell: one line, with no active Markdown or HTML."""
    text = printable(str(value))
    if as_code and re.fullmatch(r"[^<>&|`\\]+", text):
        return f"`{text}`"
    return re.sub(r"[][<>&|`*\\]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"&#{ord(found[0])};", text)


def _text(tag: str, text: str | bytes, plugin: str = "text") -> Any:
    tensor = {"dtype": "DT_STRING", "string_val": [tf.compat.as_bytes(text)]}
    return Summary(value=[{"tag": tag, "metadata": {"plugin_data": {"plugin_name": plugin}}, "tensor": tensor}])
