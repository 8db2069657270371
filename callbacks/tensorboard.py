"""Callbacks that show more in TensorBoard."""

import os

import attrs
import tensorflow as tf

from callbacks.keras_names import explained
from trainer import Callback, Run


@explained
@attrs.define(eq=False, slots=False)
class Histograms(Callback):
    """A histogram of each weight, at each validation or `every` so many steps. Example: `Histograms(every=1000)`"""

    every: int | None = Callback.count_field(None)

    def __attrs_post_init__(self) -> None:
        setattr(self, "on_step" if self.every else "on_validation", self._write)

    def _write(self, run: Run) -> None:
        with run.writer.as_default(), tf.device("CPU:0"):
            for index, weight in enumerate(run.weights):
                # Not the weight's path, whose counters can differ when the run resumes.
                tf.summary.histogram(f"weights/{index:03d}_{weight.name}", weight.value, step=run.step)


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


@explained
@attrs.define(eq=False, slots=False)
class Profiler(Callback):
    """Profiles steps `first` to `last`, both included, into profile/. Example: `Profiler(10, 20)`

    TensorBoard shows the result once the xprof package is installed.
    """

    first: int = Callback.count_field(10)
    last: int = Callback.count_field(20)
    every: int | None = attrs.field(init=False, repr=False, default=1)
    _running: bool = attrs.field(init=False, repr=False, default=False)

    def __attrs_post_init__(self) -> None:
        if self.last < self.first:
            raise ValueError(f"Profiler needs first <= last; got {self.first} and {self.last}.")

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step >= self.last:
            self.on_end(run)
        elif run.step >= self.first - 1 and run.is_chief and not self._running:
            tf.profiler.experimental.start(os.path.join(run.dir, "profile"))
            self._running = True
        # Ask for `on_step` only at the two ends of the range, so that other blocks are not cut short.
        ends_ahead = [end for end in (self.first - 1, self.last) if end > run.step]
        self.every = ends_ahead[0] if ends_ahead else 2**62

    def on_close(self, run: Run, error: BaseException | None) -> None:
        self.on_end(run)

    def on_end(self, run: Run) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()
