"""Decides which stages the Trainer rebuilds: those with randomness or Python code, and everything downstream."""

import collections
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend import data_internals
from trainer.data.tf_data import stages

_NEVER_COPIED = ("Snapshot", "CopyToDevice", "MapOnGpu")


@attrs.frozen(kw_only=True, eq=False)
class Changes:
    """How the copy differs from the user's pipeline. The dicts are keyed by stage."""

    seed: int | None
    """None leaves all randomness as the user made it."""
    shuffle_seeds: dict[Any, tuple[int, int]] = attrs.Factory(dict)
    buffers: dict[Any, int] = attrs.Factory(dict)
    order: np.ndarray | None = None
    """A permutation, applied to each `from_tensor_slices` of that many rows."""
    batch_size: int | None = None
    lone_source: Any = None
    """A stage to be made the only source of a mix."""
    offsets: dict[Any, int] = attrs.Factory(dict)
    """For a pass that starts midway: how many elements a `repeat`, and each later stage, has already yielded."""
    copies_nothing: bool = False
    keeps_order: bool = False
    """Whether the rows must line up with the user's own pass over the dataset, as predictions must."""


class Plan:
    """Which stages are rebuilt in the copy."""

    def __init__(self, dataset: tf.data.Dataset, changes: Changes) -> None:
        self.changes = changes
        self.uses = collections.Counter(stages.walk(dataset))
        size = stages.batch_size(dataset)
        batches = stages.last_batches(dataset) if changes.batch_size else []
        self.resized = [stage for stage in batches if stages.setting(stage, "batch_size") == size]
        self._frozen = self._frozen_stages(dataset)
        self._is_copied: dict[Any, bool] = {}

    def copies(self, stage: Any) -> bool:
        if stage not in self._is_copied:
            self._is_copied[stage] = not self.changes.copies_nothing and self._copies(stage)
        return self._is_copied[stage]

    def uncopied(self, stage: Any) -> Iterator[Any]:
        """The last stage of each part of the pipeline that stays the user's own."""
        if self.copies(stage):
            for source in stages.inputs(stage):
                yield from self.uncopied(source)
        else:
            yield stage

    def varies(self, dataset: Any) -> bool:
        """Whether the dataset's copy differs from pass to pass."""
        each_pass = [stage for stage in stages.walk(dataset, "Cache") if self.copies(stage)]
        return any(self.keys(stage) or stages.reshuffles(stage) for stage in each_pass)

    def has_one_shuffle_a_pass(self, dataset: Any) -> bool:
        """Whether the only thing that varies is a single shuffle, started exactly once per pass."""
        each_pass = list(stages.walk(dataset, "Cache"))
        changing = [stage for stage in each_pass if stages.reshuffles(stage) or self.keys(stage)]
        is_straight = not any(
            stages.is_a(stage, "Repeat", "Concatenate") or stages.is_mix(stage) for stage in each_pass
        )
        return is_straight and len(changing) == 1 and stages.is_a(changing[0], "Shuffle")

    def feeds_a_shard(self, stage: Any) -> bool:
        return any(stage in stages.walk(cut) for cut in self.uses if stages.is_a(cut, "Shard"))

    def reseeds(self, stage: Any) -> bool:
        if self.changes.seed is None or not stages.has_seeds(stage) or stage in self._frozen:
            return False
        return stages.reshuffles(stage) or self._has_new_order(stage)

    def keys(self, stage: Any) -> bool:
        """Whether its function gets an RNG key with each element."""
        is_random = stages.draws(stage) or (stages.runs_python(stage) and not stages.is_generator(stage))
        return self.changes.seed is not None and is_random and len(stages.traces(stage)) == 1

    def reorders(self, stage: Any) -> bool:
        order = self.changes.order
        return order is not None and stages.is_a(stage, "_TensorSlice") and stages.cardinality(stage) == len(order)

    def _has_new_order(self, stage: Any) -> bool:
        return stages.is_unseeded(stage) or stage in self.changes.shuffle_seeds or stage in self.changes.buffers

    def _copies(self, stage: Any) -> bool:
        is_named = stage is self.changes.lone_source or stage in self.changes.offsets
        if is_named or self.reseeds(stage) or self.reorders(stage):
            return True
        if stages.is_a(stage, "Cache"):
            return self._copies_cache(stage)
        if stages.is_a(stage, *_NEVER_COPIED) or stages.reshuffles(stage) or stages.is_unseeded(stage):
            return False
        if not (stages.is_passthrough(stage) or data_internals.stage_arguments(stage)):
            return False
        # A parallel interleave does not tell whether it was given deterministic=False, and its copy is deterministic.
        may_be_unordered = stages.is_a(stage, "_ParallelInterleave") and self.changes.seed is not None
        is_changed = stages.runs_python(stage) or self.keys(stage) or stage in self.resized or may_be_unordered
        return is_changed or any(map(self.copies, stages.inputs(stage)))

    def _copies_cache(self, cache: Any) -> bool:
        """A copied cache must be refilled, so copy it only if its contents would differ in another process."""
        before = list(stages.walk(cache))
        if stages.cache_file(cache) or self.changes.seed is None or not self._frozen.isdisjoint(before):
            return False
        return any(self._has_new_order(stage) or stages.draws(stage) or self.reorders(stage) for stage in before)

    def _frozen_stages(self, dataset: Any) -> set[Any]:
        """One-time shuffles and draws that feed a split or predictions. The user may read the rest, or the labels."""
        whole = [dataset] if self.changes.keeps_order else []
        cuts = [stage for stage in self.uses if stages.is_a(stage, "Take", "Skip", "Shard", "Filter")]
        below = {stage for cut in cuts + whole for stage in stages.walk(cut)}
        cached = {each for stage in below if stages.is_a(stage, "Cache") for each in stages.walk(stage)}
        shuffles = (stage for stage in below if stages.is_a(stage, "Shuffle"))
        frozen = {stage for stage in shuffles if stage in cached or not stages.reshuffles(stage)}
        filtered = {stage for cut in cuts if stages.is_a(cut, "Filter") for stage in stages.walk(cut)}
        return frozen | {stage for stage in cached if whole or (stage in filtered and _adds_a_draw(stage))}


def _adds_a_draw(stage: Any) -> bool:
    """Whether it draws and adds a part to each element, as when tagging for a split. Augmentation adds none."""
    counts = [len(tf.nest.flatten(each.element_spec)) for each in (stage, *stages.inputs(stage))]
    return stages.draws(stage) and counts[0] > sum(counts[1:])
