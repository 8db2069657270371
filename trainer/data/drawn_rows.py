"""Detects splits that hold identical randomly generated rows.

Each call of `data` starts from the run's seed, so that a split by permutation is consistent across calls. As a side
effect, rows that `data` generates at random are identical in every split.
"""

import numpy as np

from trainer.data.stream import checksum

Digests = list[list[int]]
"""For each array of a split, a checksum of each of its first rows."""


def digests(first_rows: list[np.ndarray]) -> Digests:
    return [[checksum(row) for row in np.asarray(array)] for array in first_rows]


def repeated(training: Digests, first_rows: list[np.ndarray]) -> set[int]:
    """The indices of the arrays whose first rows equal the training split's, beyond what chance would explain."""
    found = set()
    for index, (theirs, ours) in enumerate(zip(training, digests(first_rows), strict=False)):
        count = min(len(theirs), len(ours))
        if count and theirs[:count] == ours[:count] and _is_varied(np.asarray(first_rows[index])[:count], ours[:count]):
            found.add(index)
    return found


def may_be_picked(training: Digests, first_rows: list[np.ndarray], redrawn: list[np.ndarray], drawn: set[int]) -> bool:
    """Whether the `drawn` arrays may be only noise next to real examples that a permutation picked for this split.

    Such examples differ from training's, and change with the seed. So do noisy targets, but those are narrower than
    their inputs, or as wide and after them.
    """
    ranks = [(np.size(rows[0]), -index) for index, rows in enumerate(first_rows)]
    highest = max(ranks[index] for index in drawn)
    return any(
        rank > highest and ours != other and ours[: len(theirs)] != theirs[: len(ours)]
        for rank, ours, other, theirs in zip(ranks, digests(first_rows), digests(redrawn), training, strict=False)
    )


def _is_varied(rows: np.ndarray, checksums: list[int]) -> bool:
    """Whether the rows vary enough that a match is no accident. A few labels, ratings or masks can match by chance."""
    distinct = len(set(checksums))
    if distinct > 8:
        return True
    if distinct < len(rows) or rows.dtype.kind not in "fiu":
        return False
    return len(np.unique(rows)) > 8 or (rows.dtype.kind == "f" and not np.allclose(rows, np.round(rows, 2), 1e-6))
