"""Any iterable as a source: a generator, a PyTorch `DataLoader`, a Grain dataset, an `IterableDataset`.

It yields batches, or examples if there is a batch size. It resumes from its own state, or by replaying the pass.
"""

import collections
import contextlib
import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import seeds
from trainer.data import arrays, collate, grain, hugging_face, items, own_state, pytorch, sparse
from trainer.data.source import Description, Place, Source
from trainer.data.stream import first_rows

_END = object()
_Begun = tuple[Iterator[Any], own_state.Stateful | None]


def is_iterable(data: Any, name: str) -> bool:
    """Whether the data is read sequentially rather than by index."""
    if grain.is_dataset(data):
        return True
    if isinstance(data, str | bytes | Mapping | tuple | list | range | set) or hasattr(data, "__array__"):
        return False
    return isinstance(data, Iterable) and not sparse.is_sparse(data) and not items.has_items(data, name)


class IterableSource(Source):
    def __init__(
        self,
        data: Any,
        name: str,
        seed: int,
        training: bool,
        rules: arrays.Rules,
        batch_size: int | None,
        reopen: Callable[[], Any] | None,
    ) -> None:
        """`reopen` recreates the data for the next pass, if it is a one-shot iterator."""
        super().__init__(name, seed, training)
        self._data, self._reopen = data, reopen
        self.uses_batch_size = bool(batch_size) and not _makes_batches(data)
        self.batch_size = self.usual_rows = batch_size if self.uses_batch_size else None
        self._collator = collate.Collator(name, rules) if self.uses_batch_size else None
        self._rules = dataclasses.replace(rules, allow_nan=True)  # NaN may mark missing targets in such batches.
        self.endless = grain.is_dataset(data) and grain.is_endless(data)
        if (length := _length(data)) is not None:
            self.length = math.ceil(length / (self.batch_size or 1))
        self._loader = pytorch.LoaderEpochs(data) if pytorch.is_loader(data) else None
        self._torch = pytorch.TorchRng()
        self._uses_state = training and not hugging_face.has_shuffle_buffer(data)
        self._is_made_anew = isinstance(data, Iterator)  # Recreated each pass, unless `reopen` returns the same one.
        is_known = self._loader or grain.is_dataset(data) or hugging_face.is_stream(data)
        self._keeps_place = not is_known and own_state.of(data) is not None  # If so, `iter` may not rewind it.
        if not (is_known or self._keeps_place or hasattr(data, "set_epoch")) and (training or not self._is_made_anew):
            self.skip_pass = self._skip_pass
        self._iterator: Iterator[Any] = iter(())
        self._state: dict[str, Any] | None = None  # The iterable's state after the newest batch.
        self._to_load: dict[str, Any] | None = None
        self._short_batch_at: Place | None = None
        self._first_rows: list[np.ndarray] = []

    def begin_pass(self, number: int) -> None:
        if number and isinstance(self._data, Iterator) and self._reopen:
            with seeds.preserved():
                data = self._reopen()
            self._data, self._is_made_anew = data, data is not self._data

    def read(self, start: Place) -> Generator[Any, None, None]:
        saved, self._to_load = self._to_load, None
        passes, position, examples = start
        with self._torch.swapped_in():
            iterator, stateful = self._begin_a_batch_early(passes, saved) or self._begin(passes, saved)
            if self._keeps_place:
                self._iterator = iterator
            previous, undrawn = saved, self._torch.fingerprint()
            if not saved and stateful and inspect.isgenerator(iterator):
                with contextlib.suppress(Exception):  # A generator may have no state before it starts.
                    previous = {"own": stateful.save()}
        draws_at_start = bool(saved and "previous" in saved)
        has_ended = bool(saved and saved["ended"])
        while not has_ended:
            with self._torch.swapped_in():
                if stateful and position:  # The iterable's state does not include the global RNGs.
                    self._reseed(passes, position)
                batch, has_ended = self._next_batch(iterator, Place(passes, position, examples))
                if previous and not position:
                    draws_at_start = self._torch.fingerprint() != undrawn
            if batch is None:
                return
            rows = self._rows(batch)
            position, examples = position + 1, examples + rows
            state = stateful and self._state_of(stateful, Place(passes, position, examples), has_ended)
            if state and previous and draws_at_start:
                state["previous"] = {"own": previous["own"], "items": rows if self._collator else 1}
            self._state = previous = state
            yield batch

    def get_state(self) -> Any:
        return self._state

    def set_state(self, place: Place, state: Any) -> Place | None:
        if state and self._uses_state and (self._collator or state["batch_size"] == self.batch_size):
            start = Place(*state["place"])
            if state["batch_size"] != self.batch_size:
                start = start._replace(position=math.ceil(start.examples / (self.batch_size or 1)))
            # At the end of a pass, an iterable may carry something over to the next.
            if start.passes == place.passes or not self._is_made_anew:
                self._to_load = state
                return start
        self._short_batch_at = place
        if self._keeps_place and not self._is_made_anew and place.passes:
            if self.training:  # Its order may depend on all the passes so far.
                return None
            collections.deque(self._iterator, maxlen=0)  # Drain it, or the next pass would miss the batch already read.
        return super().set_state(place, None)

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        return self._state is None and (before.passes == place.passes or self.skip_pass is not None)

    def describe(self) -> Description:
        return Description(first_rows=lambda: self._first_rows)

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def _begin_a_batch_early(self, passes: int, saved: dict[str, Any] | None) -> _Begun | None:
        """Resumes a generator that draws at its start, as for its order, and so needs the pass's seed, not the batch's.

        Rereads and drops the last batch under that seed. Returns None if that does not lead to the saved state.
        """
        if not saved or "previous" not in saved:
            return None
        iterator, stateful = self._begin(passes, saved["previous"])
        for _ in range(saved["previous"]["items"]):
            next(iterator, None)
        return (iterator, stateful) if stateful and stateful.is_at(saved["own"]) else None

    def _begin(self, passes: int, saved: dict[str, Any] | None) -> _Begun:
        data, epoch = self._data, passes if self.training else 0
        self._reseed(passes)
        if hugging_face.is_stream(data):
            data = copy.copy(data)  # A loaded state would persist into later passes.
        if self._loader and data.persistent_workers and not own_state.of(data):
            data = copy.copy(data)  # Persistent workers would keep RNG state that no checkpoint holds.
        if self._loader:
            self._loader.begin(epoch)
        elif hugging_face.takes_epochs(data):
            data.set_epoch(epoch)
        # The state belongs either to the iterable, which must load it before `iter`, or to its iterator.
        stateful = own_state.of(data) if self._uses_state else None
        if saved and stateful:
            stateful.load(saved["own"])
        iterator = grain.ByIndex(data, epoch) if grain.has_index(data) else iter(data)
        if saved and stateful and iterator is data and not stateful.is_at(saved["own"]):  # `__iter__` has reset it.
            stateful.load(saved["own"])
        if self._uses_state and not stateful and (stateful := own_state.of(iterator)) and saved:
            stateful.load(saved["own"])
        if saved and not stateful:
            raise ValueError(
                f"{self.name} had a state of its own, and now has none, so its place is lost. Put the data back, or "
                "branch into a new run_dir with start_from."
            )
        return iterator, stateful

    def _skip_pass(self, number: int) -> None:
        """Starts a pass and drops it, to replay side effects such as an in-place shuffle or the data's own RNG."""
        with self._torch.swapped_in():
            next(self._begin(number, None)[0], None)

    def _next_batch(self, iterator: Iterator[Any], place: Place) -> tuple[Any, bool]:
        """Returns the next batch or None, and whether the iterator has ended."""
        size, target = (self._collator and self.batch_size) or 1, self._short_batch_at
        if target and target.passes == place.passes and target.examples > place.examples:
            size = (target.examples - place.examples) % size or size  # So that a full batch starts at the target.
        found: list[Any] = []
        try:
            while len(found) < size and (item := next(iterator, _END)) is not _END:
                found.append(collate.copied(item) if self._collator else item)
        except Exception as error:
            what = f"example {place.examples + len(found)}" if self._collator else f"batch {place.position}"
            error.add_note(f"It was raised by {what} of {self.name}.")
            raise
        if not found:
            return None, True
        if self._collator is None:
            return collate.batch_tensors(found[0], f"batch {place.position} of {self.name}", self._rules), False
        indices = range(place.examples, place.examples + len(found))
        return collate.tensors(self._collator.stack(found, indices)), len(found) < size

    def _rows(self, batch: Any) -> int:
        leaves = tf.nest.flatten(batch)
        if self.spec is None:
            if not all(leaf.shape.rank for leaf in leaves):
                shapes = ", ".join(str(leaf.shape) for leaf in leaves)
                raise ValueError(
                    f"{self.name} gives the shapes {shapes}, which look like one example and not like a batch. "
                    "Give the Trainer a batch_size, and it batches them."
                )
            self._first_rows = first_rows(leaves)
        return leaves[0].shape[0]

    def _state_of(self, stateful: own_state.Stateful, place: Place, has_ended: bool) -> dict[str, Any] | None:
        with contextlib.suppress(TypeError):  # A state that cannot be saved: resume by replay instead.
            size = self.batch_size or place.examples  # Unknown until the first batch, whose rows give it.
            return {"own": stateful.save(), "place": list(place), "ended": has_ended, "batch_size": size}
        return None

    def _reseed(self, *keys: int) -> None:
        self.reseed(*keys)
        self._torch.reseed(self.seeds_for(*keys))


def _makes_batches(data: Any) -> bool:
    """Whether the data is known to be batched already, so that the Trainer's `batch_size` does not apply."""
    if pytorch.is_loader(data):
        return data.batch_sampler is not None
    return grain.is_dataset(data) and bool(grain.stages(data, "Batch"))


def _length(data: Any) -> int | None:
    if grain.is_dataset(data):
        return grain.length(data)
    try:
        return len(data) or None
    except (TypeError, NotImplementedError):  # Raised by a DataLoader over an IterableDataset.
        return None
