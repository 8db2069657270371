"""Curves that show which layer explodes, or has stopped learning."""

import attrs

from callbacks.keras_names import explained
from trainer import Callback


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
