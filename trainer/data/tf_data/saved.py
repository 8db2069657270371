"""A pipeline that resumes by loading its iterator, as one with a `repeat` or a mix does.

The iterator is ahead of the steps, so a snapshot holds the batches in between too. Where no new snapshot can be taken,
as after a corrupt record, the checkpoint has the last one, and a resume reads on from there to the place.
"""

import collections
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.backend import data_internals
from trainer.data.source import Batch, Place
from trainer.data.stream import cut, rows
from trainer.data.tf_data import iterators, mixes, stages
from trainer.data.tf_data.pipeline import Pipeline
from trainer.data.tf_data.stages import Survey

_CALLS_TO_REPEAT = 8
_TRIAL_BATCHES = 64


class SavedPipeline(Pipeline):
    """Acts as a plain `Pipeline`, unless the survey says to save the iterator or a saved one is restored."""

    def __init__(self, survey: Survey, name: str, seed: int, training: bool, float64: bool) -> None:
        super().__init__(survey, name, seed, training, float64)
        self._iterator: Any = None
        self._batches: Iterator[list[Any]] | None = None  # The rest of the current pass, after `_held`.
        self._held: collections.deque[list[Any]] = collections.deque()
        self._recuts = False  # Whether the iterator has an old batch size, so its output is rebatched.
        self._is_numbered = False  # Whether the iterator runs through all passes, and numbers the batches of each.
        self._mix = mixes.Mix(survey.dataset)
        self._has_snapshot = False
        if survey.saves_its_iterator:
            self._save_from_now_on()

    def _save_from_now_on(self) -> None:
        self.snapshot = self._snapshot
        if self.max_prefetch is None:  # More would swell the checkpoints, and hold up a change of the mix.
            self.max_prefetch = 2

    def rest_of_pass(self, start: Place) -> Generator[list[Any], None, None]:
        if self._batches is None and not self.snapshot:
            return super().rest_of_pass(start)
        if self._batches is None:
            self._iterator = iter(self.dataset_of(start.passes))
            self._batches = iterators.leaves(self._iterator)
        return self._from_saved_iterator()

    def _from_saved_iterator(self) -> Generator[list[Any], None, None]:
        while leaves := self._next_recut() if self._recuts else self._next():
            if self.python.has_own_state:
                self.python.has_own_state, self.python.calls_to_repeat = False, 0
                self.warnings.append(
                    f"{self.name} calls a Python function with state that no checkpoint holds, such as a generator of "
                    "its own, so this is not the run that was stopped. Draw from np.random."
                )
            yield leaves
        self._drop_iterator(wait=False)
        if self.changes.batch_size:
            self.change(batch_size=None)

    def _next(self) -> list[Any] | None:
        if self._held:
            return self._held.popleft()
        return next(self._batches or iter(()), None)

    def _next_recut(self) -> list[Any] | None:
        """The next batch, rebatched to the new size. A saved iterator works only with its original batch size."""
        size, leaves = self.batch_size or 0, self._next()
        while leaves and rows(leaves) < size and (more := self._next()):
            if any(ours.shape[1:] != theirs.shape[1:] for ours, theirs in zip(leaves, more, strict=True)):
                self._held.appendleft(more)  # They are padded to different lengths.
                break
            leaves = list(map(_joined, leaves, more))
        if leaves and rows(leaves) > size:
            self._held.appendleft(cut(leaves, size, rows(leaves)))
            return cut(leaves, 0, size)
        return leaves

    def _snapshot(self, prefetched: Sequence[Batch], end: Place) -> dict[str, Any] | None:
        start = prefetched[0].place if prefetched else end
        plain = dict(self.get_state() or {})
        if self._batches is None and not prefetched:  # A pass is about to begin.
            return plain
        if start.passes != end.passes:  # The iterator of that pass has ended.
            held, iterator = [batch.leaves for batch in prefetched if batch.place.passes == start.passes], None
        else:
            held = [*(batch.leaves for batch in prefetched), *self._held]
            try:
                iterator = None if self._iterator is None else iterators.save(self._iterator)
            except tf.errors.OpError as error:
                self.snapshot = None
                self.warnings.append(
                    f"The iterator of {self.name} cannot be saved, so resuming will read it again: {error.message}"
                )
                return plain
        if iterator is not None and not self._can_be_loaded(iterator):
            return None if self._has_snapshot else plain
        self._has_snapshot = True
        return plain | {
            "place": list(start),
            "held": [tf.nest.flatten(leaves, expand_composites=True) for leaves in held],
            "iterator": iterator,
            "outline": self._outline(),
            "origin": self._origin(),
            "batch_size": self.changes.batch_size or self.batch_size,
            "recuts": self._recuts,
            "is_numbered": self._is_numbered,
            "is_prefetched": self.is_prefetched,
            "mix": self._mix.get_state(),
        }

    def _can_be_loaded(self, iterator: tf.Tensor) -> bool:
        if self.survey.has_finite_mix and mixes.has_ended_source(iterator):
            return False
        shuffles = sum(stages.is_a(stage, "Shuffle") for stage in self.copy.uncopied_shuffles)
        return data_internals.is_restorable(iterator, shuffles)

    def set_state(self, place: Place, state: Any) -> Place | None:
        self._drop_iterator(wait=True)
        if not state or "held" not in state:
            return super().set_state(place, state)
        self.load_seeds(state)
        start = Place(*state["place"])
        try:
            self._restore(state, start)
        except (tf.errors.OpError, ValueError):
            self.warnings.append(
                f"The saved iterator does not fit {self.name}, which has changed, or it holds rows that are not "
                "finite. Reading up to the place instead."
            )
            self._drop_iterator(wait=True)
            self._mix = mixes.Mix(self.survey.dataset)
            self.change(batch_size=None, lone_source=None)
            return super().set_state(place, state)
        self._save_from_now_on()
        self._has_snapshot = True
        self.python.calls_to_repeat = _CALLS_TO_REPEAT
        if self._recuts and self.batch_size:
            self.length = None  # Short batches are joined, so this pass may have fewer.
            examples = start.examples or start.position * state["batch_size"]
            return Place(start.passes, math.ceil(examples / self.batch_size), examples)
        return start

    def _restore(self, state: dict[str, Any], start: Place) -> None:
        old_size = state["batch_size"]
        is_resized = bool(old_size and self.batch_size and old_size != self.batch_size)
        is_remixed = self._mix.set_state(state.get("mix"))
        if not is_remixed and state["outline"] not in (None, self._outline()):
            raise ValueError("A shuffle buffer or a shape has changed.")
        if not is_remixed and state.get("origin") not in (None, self._origin()):
            raise ValueError("It holds rows of other arrays, or the paths of other files.")
        if state.get("failed") and not all(map(_is_finite, tf.nest.flatten(state["held"]))):
            raise ValueError("It holds the rows that ended the run, which may have been mended since.")
        self.is_prefetched = state["is_prefetched"]
        self.change(batch_size=old_size if is_resized else None, lone_source=self._mix.lone_source)
        self._recuts, self._is_numbered = is_resized or state["recuts"], state["is_numbered"]
        specs = tf.nest.flatten(self.spec)
        self._held.extend(tf.nest.pack_sequence_as(specs, flat, expand_composites=True) for flat in state["held"])
        self._batches = iter(())
        if state["iterator"] is None:
            return
        dataset = self.dataset_of(start.passes)
        self._iterator = iter(dataset.enumerate().repeat() if self._is_numbered else dataset)
        saved = state["iterator"]
        if is_remixed:
            saved = self._mix.refitted(saved, fresh=iterators.save(self._iterator))
            self.warnings.extend(f"{self.name} {warning}" for warning in self._mix.warnings)
        if is_remixed or is_resized or state["outline"] is None:
            self._check_fit(saved, old_size if is_resized else None)
        iterators.load(self._iterator, saved)
        self._batches = iterators.leaves(self._iterator)
        if self._is_numbered:
            self._batches = _until_next_pass(self._batches, has_begun=bool(start.position or self._held))

    def _check_fit(self, saved: tf.Tensor, size: int | None) -> None:
        """Loads the state and reads some batches, as a mismatch may show only after the prefetched elements."""
        iterators.load(self._iterator, saved)
        batches = itertools.islice(iterators.leaves(self._iterator), _TRIAL_BATCHES)
        sizes = [{leaf.shape[0] for leaf in leaves if leaf.shape.rank} for leaves in batches]
        if size and sizes and {size} not in sizes[len(sizes) // 2 :]:
            raise ValueError("A map after the batch has the new size built in.")

    def close(self) -> None:
        super().close()
        self._drop_iterator(wait=True)

    def _drop_iterator(self, wait: bool) -> None:
        holder = [self._iterator, self._batches]
        self._iterator = self._batches = None
        self._recuts = self._is_numbered = False
        self._held.clear()
        if holder[0] is not None:
            iterators.release(holder, wait)

    def _outline(self) -> list[str]:
        """What must stay the same for a saved iterator to fit."""
        buffers = [f"shuffle({self.changes.buffers.get(stage, size)})" for stage, size in self.survey.buffers.items()]
        return [*buffers, *(f"{spec.dtype.name} {spec.shape[1:]}" for spec in tf.nest.flatten(self.spec))]

    def _origin(self) -> list[int | None] | None:
        """Checksums of the data that filled the iterator's buffers. None for a mix, whose sources have their own."""
        return None if self.survey.mixes else [self.contents, self.files.paths]


def _is_finite(tensor: Any) -> bool:
    tensor = tf.convert_to_tensor(tensor)
    return not tensor.dtype.is_floating or bool(tf.reduce_all(tf.math.is_finite(tensor)))


def _until_next_pass(numbered: Iterator[list[Any]], has_begun: bool) -> Iterator[list[Any]]:
    for position, *leaves in numbered:
        if has_begun and int(position) == 0:
            return
        has_begun = True
        yield leaves


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tf.SparseTensor):
        return tf.sparse.concat(0, [first, second])
    return tf.concat([first, second], 0) if first.shape.rank else first
