"""Means over many batches, on the host."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from trainer.traits import FullNames


class Totals:
    """Sums and weights in float64. They are added batch by batch, so the result does not depend on block lengths."""

    def __init__(self, places: Mapping[str, range]) -> None:
        """`places` has the columns of each name's terms."""
        self._places = places
        self._sums = np.zeros((2, sum(map(len, places.values()))))

    def add(self, vectors: np.ndarray) -> None:
        """One vector for each batch, which begins with the totals and then the weights."""
        vectors = vectors[:, : self._sums.size].reshape(len(vectors), *self._sums.shape)
        self._sums = np.add.accumulate(np.concatenate([self._sums[None], vectors]))[-1]

    def means(self) -> dict[str, float]:
        """Each name's sum of term means. Terms of zero weight are left out; a name with no terms left is NaN."""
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
    found = {}
    for name, array in _arrays(metrics):
        if array.size == 1:
            found[name] = float(array.item())
        elif not _is_matrix(array):
            found |= {f"{name}/{index}": float(member) for index, member in enumerate(array.flat)}
    return found


def matrices(metrics: Mapping[str, keras.Metric]) -> dict[str, np.ndarray]:
    """The results that `results` leaves out: those with two axes or more, such as a confusion matrix."""
    return {name: array for name, array in _arrays(metrics) if _is_matrix(array)}


def _is_matrix(array: np.ndarray) -> bool:
    return sum(size > 1 for size in array.shape) > 1


def _arrays(metrics: Mapping[str, keras.Metric]) -> Iterator[tuple[str, np.ndarray]]:
    for name, metric in metrics.items():
        yield from _members(name, metric.result())


def _members(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield from _members(f"{name}/{key}" if name and not isinstance(value, FullNames) else key, member)
    else:
        yield name, np.asarray(value).astype(np.float64)
