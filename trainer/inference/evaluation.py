"""One pass of `loss` over a split: validation and `evaluate`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend.variables import Backup, is_seed, is_total, read, unique
from trainer.backend.workers import Team
from trainer.checks import inputs
from trainer.data import Page, Stream
from trainer.inference import totals
from trainer.messages import warn
from trainer.pace import Pace
from trainer.setup import Setup
from trainer.traced import forward
from trainer.traced.blocks import CAPACITY
from trainer.traced.objective import Layout

EachBatch = Callable[[int, Callable[[], dict[str, float]]], bool]
"""Takes a batch's index, and a function that runs that batch and returns the results so far. False ends the pass."""


class Evaluator:
    def __init__(self, setup: Setup, stream: Stream) -> None:
        built, trace = setup.built, setup.trace(stream, training=False)
        setup.checks.refuse_in_any_pass(trace)
        self.trace, self.stream = trace, stream
        self._team, self._layout = built.hardware.team, Layout(trace.sums)
        self._recurrent = [layer for layer in built.layers if isinstance(layer, keras.layers.RNN) and layer.stateful]
        self._metric_variables = [variable for metric in trace.metrics.values() for variable in metric.variables]
        # State that a pass must not change: training metrics, RNG state, moving statistics and stateful RNNs' states.
        preserved = [variable for variable in built.variables().values() if is_seed(variable) or is_total(variable)]
        preserved += self._metric_variables + trace.written(built.statistics)
        preserved += [state for layer in self._recurrent for state in tf.nest.flatten(layer.states or [])]
        self._preserved = unique(preserved)
        self.blocks = forward.evaluating(built, setup.objective, trace, self._layout, setup.settings.compile)
        self._pace = Pace()
        self._metric_values: list[tf.Tensor] = []
        self.matrices: dict[str, np.ndarray] = {}
        """The last pass's metrics whose result is a matrix. `run` and `names` leave them out."""

    @property
    def names(self) -> list[str]:
        return [*self._layout.names, *totals.results(self.trace.metrics)]

    def run(self, between_pages: Callable[[int], Any], each_batch: EachBatch | None = None) -> dict[str, float]:
        """The means over one pass. `between_pages` gets the number of batches just done, and may raise."""
        sums = totals.Totals(self._layout.places)
        doubts: set[str] = set()

        def add(page: Page) -> None:
            (vectors,) = self.blocks.run(page)
            sums.add(vectors)
            doubts.update(self._layout.doubts(vectors))

        def results(after: Page | None = None) -> dict[str, float]:
            if after is not None:
                add(after)
            return sums.means() | totals.results(self.trace.metrics)

        with Backup(self._preserved):
            for holder in [*self.trace.metrics.values(), *self._recurrent]:
                holder.reset_state()
            goes_on = True
            for index, page in enumerate(one_pass(self.stream, self._team, self._pace, 1 if each_batch else CAPACITY)):
                if each_batch is None:
                    add(page)
                elif goes_on:  # After a stop the rest is read and dropped, so that the next pass starts afresh.
                    goes_on = each_batch(index, functools.partial(results, page)) is not False
                if not page.ends_pass:
                    between_pages(page.count)
            for doubt in sorted(doubts):
                warn(doubt)
            self.matrices = totals.matrices(self.trace.metrics)
            self._metric_values = [read(variable) for variable in self._metric_variables]
            return results()

    @contextlib.contextmanager
    def last_pass_in_metrics(self) -> Iterator[None]:
        """Temporarily puts the last pass's values back in the module's metrics, for `on_validation` to read."""
        with Backup(self._metric_variables):
            for variable, value in zip(self._metric_variables, self._metric_values, strict=True):
                variable.assign(value)
            yield


def one_pass(stream: Stream, team: Team, pace: Pace, most: int = CAPACITY) -> Iterator[Page]:
    """The pages of one pass, each of at most `most` batches. The chief's clock sets their length on all workers."""
    while True:
        limit = team.gather(min(pace.steps, most), "a page of a pass")[0]
        pace.begin()
        stream.commit()
        page = stream.take(limit)
        inputs.check_agreement(stream, page, team)
        yield page
        pace.end(page.count)
        if page.ends_pass:
            return
