"""Means over many batches, on the host."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np


class Totals:
    """Sums and weights in float64, added batch by batch: so the length of a block never changes a bit."""

    def __init__(self, places: Mapping[str, range]) -> None:
        """`places` are those of each name's terms."""
        self._places = places
        self._sums = np.zeros((2, sum(map(len, places.values()))))

    def add(self, lines: np.ndarray) -> None:
        """Each line begins with the totals and then the weights."""
        lines = lines[:, : self._sums.size].reshape(len(lines), *self._sums.shape)
        self._sums = np.add.accumulate(np.concatenate([self._sums[None], lines]))[-1]

    def means(self) -> dict[str, float]:
        """A term with no weight is left out, and a name with no other terms is NaN."""
        totals, weights = self._sums.tolist()
        means = {}
        for name, places in self._places.items():
            terms = [totals[place] / weights[place] for place in places if weights[place]]
            means[name] = sum(terms) if terms else math.nan
        return means

    def reset(self) -> None:
        self._sums = np.zeros_like(self._sums)

    def get_state(self) -> dict[str, list[float]]:
        return {name: self._sums[:, places].T.ravel().tolist() for name, places in self._places.items()}

    def set_state(self, state: dict[str, list[float]]) -> None:
        self.reset()
        for name, places in self._places.items():
            for place, pair in zip(places, np.reshape(state.get(name, []), (-1, 2)), strict=False):
                self._sums[:, place] = pair


def results(metrics: Mapping[str, keras.Metric]) -> dict[str, float]:
    """The Keras metrics as floats. One that gives a dict or a vector gets a name for each member."""
    found: dict[str, float] = {}
    for name, metric in metrics.items():
        found |= _flattened(name, metric.result())
    return found


def _flattened(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        found: dict[str, float] = {}
        for part, member in value.items():
            found |= _flattened(f"{name}/{part}" if name else part, member)
        return found
    values = np.asarray(value, np.float64).ravel().tolist()
    if len(values) == 1:
        return {name: values[0]}
    return {f"{name}/{index}": member for index, member in enumerate(values)}
