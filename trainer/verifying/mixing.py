"""Whether the examples of a batch affect each other's losses, even where the loss draws random numbers.

Take two sets of rows, a and b. If rows are independent, the totals of the batches ab and ba add up to those of aa
and bb. All four have one shape and start from the same seeds, so dropout and noise cancel out.
"""

from typing import Any, NamedTuple

import keras
import numpy as np

from trainer.backend import internals, seeds
from trainer.backend.variables import Backup
from trainer.checks import loss, scalars
from trainer.data.stream import rows
from trainer.setup import Setup
from trainer.traced.shares import cut

_MOST_ROWS = 4  # Rows in each set. With fewer, any effect of one row on the others is larger.
_ROUNDING = {"float64": 1e-5, "float32": 1e-5}
_ROUNDING_IN_16_BITS = 1e-2


class Findings(NamedTuple):
    mixed: list[str]
    """The names of the values in which examples affect each other."""
    expected_causes: list[str]
    """Legitimate reasons why the result depends on the number of replicas."""


def examine(setup: Setup) -> Findings:
    """Tests whether the loss mixes examples. It freezes BatchNormalization, so pass a throwaway module."""
    stream = setup.stream("train", training=True)
    batch = stream.peek()
    expected_causes = []
    normalizers = [layer for layer in setup.built.layers if isinstance(layer, keras.layers.BatchNormalization)]
    if any(layer.trainable and not layer.synchronized for layer in normalizers):
        expected_causes.append("BatchNormalization without synchronized=True sees only its own replica's rows")
    for layer in normalizers:
        internals.set_own_trainable(layer, False)

    first, second = _totals(setup, batch, batch)
    if not all(np.array_equal(first[name], second[name], equal_nan=True) for name in first):
        expected_causes.append("each replica draws its own random numbers, as for dropout")
    if loss.compares_examples(setup.trace(stream, training=True), setup.losses):  # Deliberate, by all-gather.
        return Findings([], expected_causes)
    return Findings(_mixed(setup, batch), expected_causes)


def _mixed(setup: Setup, batch: Any) -> list[str]:
    size = min(int(rows(batch)) // 2, _MOST_ROWS)
    if not size:
        return []
    a, b = cut(batch, 0, size), cut(batch, size, 2 * size)
    ab, ba, aa, bb = (_totals(setup, scalars.joined(*parts))[0] for parts in [(a, b), (b, a), (a, a), (b, b)])
    rounding = _ROUNDING.get(setup.built.policy.compute_dtype, _ROUNDING_IN_16_BITS)
    names = []
    for name in ab:
        gap = np.abs(ab[name] + ba[name] - aa[name] - bb[name])
        scale = np.abs([ab[name], ba[name], aa[name], bb[name]]).sum(0)
        if np.any(gap > rounding * np.maximum(scale, 1)):
            names.append(name)
    return names


def _totals(setup: Setup, *batches: Any) -> list[dict[str, np.ndarray]]:
    """For each batch in turn, the total and the weight of every term. Each call starts from the same state."""
    seeds.seed_all(setup.seed)
    found = []
    with setup.built.hardware.scope(), Backup(setup.built.variables().values()):
        for batch in batches:
            sums = setup.objective.sums(batch, True)
            found.append({name: np.array([term[:2] for term in terms], float) for name, terms in sums.items()})
    return found
