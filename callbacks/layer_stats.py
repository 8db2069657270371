"""Curves that show which layer explodes, or has stopped learning."""

import math

import attrs
import tensorflow as tf

from callbacks.keras_names import explained
from trainer import Callback, Run

_KINDS, _SHOWN = ("gradient_norm", "update_ratio"), 3


@explained
@attrs.define(eq=False, slots=False)
class LayerStats(Callback):
    """Logs `gradient_norm/<layer>` and `update_ratio/<layer>` at every `every`-th step, and changes nothing in the run.

    The first is taken before clipping. The second is the norm of the step's change over that of the layer's weights.
    TensorBoard's Text page names the layers with the highest and the lowest of each.

    Example: `LayerStats(every=100)`
    """

    every: int = Callback.count_field(100)
    wants_layer_stats = True

    def on_step(self, run: Run) -> None:
        for name, value in run.layer_stats.items():
            run.log(name, value)
        lines = [line for kind in _KINDS for line in _extremes(kind, run.layer_stats)]
        with run.writer.as_default(), tf.device("CPU:0"):
            tf.summary.text("layers", "\n".join(f"    {line}" for line in lines), step=run.step)  # As a code block.


def _extremes(kind: str, stats: dict[str, float]) -> list[str]:
    """A chart of a hundred layers hides the odd one, as TensorBoard scales it to ignore outliers. NaN ranks first."""
    values = {name.partition("/")[2]: value for name, value in stats.items() if name.startswith(f"{kind}/")}
    ranked = sorted(values, key=lambda layer: -math.inf if math.isnan(values[layer]) else -values[layer])
    if not ranked:
        return []
    lines = [f"{values[layer]:10.3g}  {' '.join(layer.split())}" for layer in ranked]
    if len(lines) > 2 * _SHOWN + 1:
        lines[_SHOWN:-_SHOWN] = [f"{values[ranked[len(ranked) // 2]]:10.3g}  (the median of {len(ranked)} layers)"]
    return [f"{kind}, highest first:", *lines, ""]
