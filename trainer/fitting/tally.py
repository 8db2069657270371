"""What the steps have reported: since the last row of the history, and since the last point in TensorBoard."""

import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from trainer.checkpoints import format
from trainer.fitting.stepper import Block
from trainer.inference import totals
from trainer.model.loss_scaling import LossScaling
from trainer.traced.columns import NO_NORM


class Tally:
    def __init__(
        self,
        places: Mapping[str, range],
        metrics: Mapping[str, keras.Metric],
        reported_names: Sequence[str],
        norm_names: Sequence[str],
        scaling: LossScaling | None,
        may_skip: bool,
    ) -> None:
        self._metrics, self._reported_names, self._norm_names = metrics, reported_names, norm_names
        self._scaling, self._may_skip = scaling, may_skip
        self.row, self._point = totals.Totals(places), totals.Totals(places)
        self.rates: dict[str, float] = {}
        """Those of the last step, and its `Scheduled` values."""
        self.last_results: dict[str, float] = {}
        """The Keras metrics of the last row that ended."""
        self._norms: dict[str, float] = {}
        """Each optimizer's last one since the last point."""
        self._skipped = 0
        self._timed = np.zeros(3)  # Steps, examples and seconds.

    def add(self, block: Block, seconds: float) -> None:
        """A block that ends badly has skipped its last step."""
        records = block.records
        counted = block.edges[-2] if block.ends_badly else block.edges[-1]
        self.row.add(records.sums[:counted])
        self._point.add(records.sums[:counted])
        self.rates = dict(zip(self._reported_names, block.reported[-1].tolist(), strict=True))
        for name, norms in zip(self._norm_names, records.norms[block.edges[1:] - 1].T, strict=True):
            its_turns = norms[norms != NO_NORM]
            if its_turns.size:
                self._norms[name] = float(its_turns[-1])
        self._skipped += int(records.overflowed.sum() + records.bad.sum())
        self._timed += (block.steps, records.rows.sum(), seconds)

    def results(self) -> dict[str, float]:
        return totals.results(self._metrics)

    def so_far(self) -> dict[str, float]:
        return self.row.means() | self.results() | self.rates

    def end_row(self) -> dict[str, float]:
        means = self.row.means()
        self.last_results = self.results()
        self.row.reset()
        self.reset_metrics()
        return means | self.last_results

    def reset_metrics(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()

    def end_point(self, results: dict[str, float]) -> dict[str, float]:
        """The next point of each curve, or nothing if there has been no step since the last."""
        if not self._norms:
            return {}
        point = self._point.means() | results | self.rates
        point |= {name: norm for name, norm in self._norms.items() if math.isfinite(norm)}
        if self._scaling:
            point["loss_scale"] = float(self._scaling.scale.numpy())
        if self._scaling or self._may_skip:
            point["skipped_steps"] = self._skipped
        steps, examples, seconds = self._timed.tolist()
        if seconds:
            point |= {"steps_per_second": steps / seconds, "examples_per_second": examples / seconds}
        self._point.reset()
        self._norms = {}
        self._timed = np.zeros(3)
        return point

    def get_state(self) -> format.Tally:
        return format.Tally(
            row=self.row.get_state(),
            point=self._point.get_state(),
            rates=dict(self.rates),
            results=dict(self.last_results),
            norms=dict(self._norms),
            skipped=self._skipped,
        )

    def set_state(self, saved: format.Tally) -> None:
        self.row.set_state(saved.row)
        self._point.set_state(saved.point)
        self.rates, self.last_results = saved.rates, saved.results
        self._norms, self._skipped = saved.norms, saved.skipped
