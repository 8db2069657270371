"""Tells whether two splits hold the same random draws.

Each call of `data` starts from the run's seed, so that a split by a permutation is the same in each. Rows that are
drawn there would then be the same in each split too.
"""

import numpy as np

from trainer.data.stream import checksum

Digests = list[list[int]]
"""For each array of a split, a checksum of each of its first rows."""


def digests(first_rows: list[np.ndarray]) -> Digests:
    return [[checksum(row) for row in np.asarray(array)] for array in first_rows]


def repeated(training: Digests, first_rows: list[np.ndarray]) -> set[int]:
    """Which arrays begin as those of training do, by more than chance."""
    found = set()
    for index, (theirs, ours) in enumerate(zip(training, digests(first_rows), strict=False)):
        count = min(len(theirs), len(ours))
        if count and theirs[:count] == ours[:count] and _is_varied(np.asarray(first_rows[index])[:count], ours[:count]):
            found.add(index)
    return found


def may_be_picked(training: Digests, first_rows: list[np.ndarray], redrawn: list[np.ndarray], drawn: set[int]) -> bool:
    """Whether the `drawn` arrays may be mere noise beside examples that a permutation has picked for this split.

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
    """A few labels, ratings or masks can be equal by chance."""
    distinct = len(set(checksums))
    if distinct > 8:
        return True
    if distinct < len(rows) or rows.dtype.kind not in "fiu":
        return False
    return len(np.unique(rows)) > 8 or (rows.dtype.kind == "f" and not np.allclose(rows, np.round(rows, 2), 1e-6))
