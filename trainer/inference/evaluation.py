"""One pass of `loss` over a split: validation and `evaluate`."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.backend.variables import is_seed, is_total, preserved, unique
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


class Evaluator:
    def __init__(self, setup: Setup, stream: Stream) -> None:
        built, trace = setup.built, setup.trace(stream, training=False)
        setup.checks.refuse_in_any_pass(trace)
        self.trace, self.stream = trace, stream
        self._team, self._layout = built.hardware.team, Layout(trace.sums)
        self._recurrent = [layer for layer in built.layers if isinstance(layer, keras.layers.RNN) and layer.stateful]
        # A pass must leave the training metrics, the next dropout masks and a stateful RNN as they were.
        borrowed = [variable for variable in built.variables().values() if is_seed(variable) or is_total(variable)]
        borrowed += [variable for metric in trace.metrics.values() for variable in metric.variables]
        borrowed += [state for layer in self._recurrent for state in tf.nest.flatten(layer.states or [])]
        self._borrowed = unique(borrowed)
        self.blocks = forward.evaluating(built, setup.objective, trace, self._layout, setup.settings.compile)
        self._pace = Pace()

    @property
    def names(self) -> list[str]:
        return [*self._layout.names, *totals.results(self.trace.metrics)]

    def run(self, between_pages: Callable[[int], Any]) -> dict[str, float]:
        """The means over one pass. `between_pages` gets the number of batches just done, and may raise."""
        sums = totals.Totals(self._layout.places)
        doubts: set[str] = set()
        with preserved(self._borrowed):
            for holder in [*self.trace.metrics.values(), *self._recurrent]:
                holder.reset_state()
            for page in one_pass(self.stream, self._team, self._pace):
                (lines,) = self.blocks.run(page)
                sums.add(lines)
                doubts.update(self._layout.doubts(lines))
                if not page.ends_pass:
                    between_pages(page.count)
            for doubt in sorted(doubts):
                warn(doubt)
            return sums.means() | totals.results(self.trace.metrics)


def one_pass(stream: Stream, team: Team, pace: Pace, most: int = CAPACITY) -> Iterator[Page]:
    """`most` is the most batches in a page."""
    while True:
        limit = team.gather(min(pace.steps, most))[0]
        pace.begin()
        stream.commit()
        page = stream.take(limit)
        inputs.check_agreement(stream, page, team)
        yield page
        pace.end(page.count)
        if page.ends_pass:
            return
