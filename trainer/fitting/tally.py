"""Running totals of the steps' results, since the last history row and since the last TensorBoard point."""

import collections
import math

from trainer.backend import memory
from trainer.backend.hardware import Hardware
from trainer.checkpoints import format
from trainer.fitting.learner import Learner
from trainer.fitting.stepper import Block
from trainer.inference import totals
from trainer.traced.columns import NO_NORM


class Tally:
    def __init__(self, learner: Learner, hardware: Hardware, may_skip: bool) -> None:
        layout, groups = learner.layout, learner.optimizers.groups
        self._metrics, self._reported_names = learner.trace.metrics, learner.planner.reported_names
        self._norm_names = [group.tag("gradient_norm") for group in groups]
        self._hardware, self._scaling, self._may_skip = hardware, learner.scaling, may_skip
        self._tokens_column = layout.size + layout.places[groups[0].loss][0] if learner.counts_tokens else None
        self.row, self._point = totals.Totals(layout.places), totals.Totals(layout.places)
        self.rates: dict[str, float] = {}
        """The last step's learning rates and `Scheduled` values."""
        self.last_results: dict[str, float] = {}
        """The Keras metrics of the last row that ended."""
        self._norms: dict[str, float] = {}
        """Each optimizer's latest gradient norm since the last point."""
        self._skipped = 0
        self._has_steps = False
        """Whether a step was taken since the last point."""
        self._timed: dict[str, float] = collections.defaultdict(float)
        """Counts and seconds since the last point, for throughput. They are not saved."""

    def add(self, block: Block, seconds: float, input_seconds: float) -> None:
        """Adds a block's results. If it ends badly, the sums of its last, skipped step are left out."""
        records = block.records
        counted = block.edges[-2] if block.ends_badly else block.edges[-1]
        self.row.add(records.sums[:counted])
        self._point.add(records.sums[:counted])
        self.rates = dict(zip(self._reported_names, block.reported[-1].tolist(), strict=True))
        for name, norms in zip(self._norm_names, records.norms[block.edges[1:] - 1].T, strict=True):
            its_turns = norms[norms != NO_NORM]
            if its_turns.size:
                self._norms[name] = float(its_turns[-1])
        self._skipped += int(records.bad.sum())
        self._has_steps = True
        counts = {"steps": block.steps, "examples": records.rows.sum(), "seconds": seconds, "input": input_seconds}
        if self._tokens_column is not None:
            counts["tokens"] = records.sums[:counted, self._tokens_column].sum()
        for name, count in counts.items():
            self._timed[name] += float(count)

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
        if not self._has_steps:
            return {}
        point = self._point.means() | results | self.rates
        point |= {name: norm for name, norm in self._norms.items() if math.isfinite(norm)}
        if self._scaling:
            point["loss_scale"] = float(self._scaling.scale.numpy())
        if self._scaling or self._may_skip:
            point["skipped_steps"] = self._skipped
        point |= {tag: value for tag, value in self._usage().items() if tag not in point}
        self._point.reset()
        self._norms, self._has_steps = {}, False
        self._timed.clear()
        return point

    def _usage(self) -> dict[str, float]:
        timed, seconds = self._timed, self._timed["seconds"]
        if not seconds:
            return {}
        units = [unit for unit in ("steps", "examples", "tokens") if unit in timed]
        usage = {f"{unit}_per_second": timed[unit] / seconds for unit in units}
        usage["input_wait"] = timed["input"] / seconds
        if peak := memory.peak_bytes(self._hardware):
            usage["memory"] = float(peak)
        return usage

    def get_state(self) -> format.Tally:
        return format.Tally(
            row=self.row.get_state(),
            point=self._point.get_state(),
            rates=dict(self.rates),
            results=dict(self.last_results),
            norms=dict(self._norms),
            skipped=self._skipped,
            has_steps=self._has_steps,
        )

    def set_state(self, saved: format.Tally) -> None:
        self.row.set_state(saved.row)
        self._point.set_state(saved.point)
        self.rates, self.last_results = saved.rates, saved.results
        self._norms, self._skipped, self._has_steps = saved.norms, saved.skipped, saved.has_steps
