"""The result of `Trainer.find_learning_rate`."""

from typing import Any

import attrs
import numpy as np

from trainer.history import pyplot


@attrs.frozen
class RangeTest:
    """The loss at each rate. Example: `Trainer(schedule=trainer.find_learning_rate(module).suggestion)`"""

    rates: list[float] = attrs.field(repr=False)
    losses: list[float] = attrs.field(repr=False)
    """The loss of each step's batch, before its update."""
    suggestion: float
    """A tenth of the rate at which the smoothed loss was lowest."""

    def plot(self, path: Any = None) -> Any:
        """Draws the loss against the rate, and returns the matplotlib figure."""
        figure = pyplot().figure(figsize=(6, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        smooth = smoothed(self.losses)
        axes.plot(self.rates, self.losses, color="C0", alpha=0.3, label="each step")
        axes.plot(self.rates, smooth, color="C0", label="smoothed")
        axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"suggestion {self.suggestion:.2g}")
        # The blow-up at the end would flatten all the rest.
        low, high = min(self.losses), max(self.losses[: smooth.argmin() + 1])
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.3 * (high - low))
        axes.grid(alpha=0.3)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def smoothed(losses: list[float]) -> np.ndarray:
    """A centred mean over seven steps. A trailing mean would shift the minimum to too high a rate."""
    return np.array([np.mean(losses[max(i - 3, 0) : i + 4]) for i in range(len(losses))])
