"""Any iterable as a source: a generator, a PyTorch `DataLoader`, a Grain dataset, an `IterableDataset`.

It gives batches, or with a batch size examples. It resumes by its own state, or by reading the present pass again.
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
    """Whether it is read from start to end, and not by index."""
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
        """`reopen` makes the data anew, for one that can be read only once."""
        super().__init__(name, seed, training)
        self._data, self._reopen = data, reopen
        self.uses_batch_size = bool(batch_size) and not _makes_batches(data)
        self.batch_size = self.usual_rows = batch_size if self.uses_batch_size else None
        self._collator = collate.Collator(name, rules) if self.uses_batch_size else None
        self._rules = dataclasses.replace(rules, allow_nan=True)  # A ready-made batch may mark missing targets so.
        self.endless = grain.is_dataset(data) and grain.is_endless(data)
        if (length := _length(data)) is not None:
            self.length = math.ceil(length / (self.batch_size or 1))
        self._loader = pytorch.LoaderEpochs(data) if pytorch.is_loader(data) else None
        self._torch = pytorch.TorchRng()
        self._uses_state = training and not hugging_face.has_shuffle_buffer(data)
        self._is_made_anew = isinstance(data, Iterator)  # For each pass, unless `reopen` gives the same one again.
        is_known = self._loader or grain.is_dataset(data) or hugging_face.is_stream(data)
        self._keeps_place = not is_known and own_state.of(data) is not None  # So `iter` may not begin a pass.
        if not (is_known or self._keeps_place or hasattr(data, "set_epoch")) and (training or not self._is_made_anew):
            self.skip_pass = self._skip_pass
        self._iterator: Iterator[Any] = iter(())
        self._state: dict[str, Any] | None = None  # After the newest batch.
        self._to_load: dict[str, Any] | None = None
        self._short_batch_at: Place | None = None
        self._first_rows: list[np.ndarray] = []

    def begin_pass(self, number: int) -> None:
        if number and isinstance(self._data, Iterator) and self._reopen:
            with seeds.left_as_found():
                data = self._reopen()
            self._data, self._is_made_anew = data, data is not self._data

    def read(self, start: Place) -> Generator[Any, None, None]:
        saved, self._to_load = self._to_load, None
        passes, position, examples = start
        with self._torch.swapped_in():
            iterator, stateful = self._begin_a_batch_early(passes, saved) or self._begin(passes, saved)
            if self._keeps_place:
                self._iterator = iterator
            previous, undrawn = saved, self._torch.all_positions()
            if not saved and stateful and inspect.isgenerator(iterator):
                with contextlib.suppress(Exception):  # It may have no state until it has begun.
                    previous = {"own": stateful.save()}
        draws_at_start = bool(saved and "previous" in saved)
        has_ended = bool(saved and saved["ended"])
        while not has_ended:
            with self._torch.swapped_in():
                if stateful and position:  # Its state does not hold the global RNGs.
                    self._reseed(passes, position)
                batch, has_ended = self._next_batch(iterator, Place(passes, position, examples))
                if previous and not position:
                    draws_at_start = self._torch.all_positions() != undrawn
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
            collections.deque(self._iterator, maxlen=0)  # Else the next pass would lack the batch that has been read.
        return super().set_state(place, None)

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        return self._state is None and (before.passes == place.passes or self.skip_pass is not None)

    def describe(self) -> Description:
        return Description(first_rows=lambda: self._first_rows)

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    def _begin_a_batch_early(self, passes: int, saved: dict[str, Any] | None) -> _Begun | None:
        """For a generator that draws as it starts, perhaps its order. That needs the pass's seed, and not the batch's.

        So the last batch is read again under that seed, and dropped. None if that does not lead to the saved state.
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
            data = copy.copy(data)  # A state that it has loaded would stick.
        if self._loader and data.persistent_workers and not own_state.of(data):
            data = copy.copy(data)  # Workers that outlive a pass would keep RNGs that no checkpoint holds.
        if self._loader:
            self._loader.begin(epoch)
        elif hugging_face.takes_epochs(data):
            data.set_epoch(epoch)
        # A state is kept by the iterable, which loads it before it is begun, or else by its iterator.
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
        """It may shuffle in place, or with an RNG of its own."""
        with self._torch.swapped_in():
            next(self._begin(number, None)[0], None)

    def _next_batch(self, iterator: Iterator[Any], place: Place) -> tuple[Any, bool]:
        """Also says whether the iterator has ended."""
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
        with contextlib.suppress(TypeError):  # Then it resumes by reading.
            size = self.batch_size or place.examples  # The first batch tells it.
            return {"own": stateful.save(), "place": list(place), "ended": has_ended, "batch_size": size}
        return None

    def _reseed(self, *keys: int) -> None:
        self.reseed(*keys)
        self._torch.reseed(self.seeds_for(*keys))


def _makes_batches(data: Any) -> bool:
    """Whether it is known to, so that a batch size is meant for another split."""
    if pytorch.is_loader(data):
        return data.batch_sampler is not None
    return grain.is_dataset(data) and bool(grain.stages(data, "Batch"))


def _length(data: Any) -> int | None:
    if grain.is_dataset(data):
        return grain.length(data)
    try:
        return len(data) or None
    except (TypeError, NotImplementedError):  # As a DataLoader over an IterableDataset raises.
        return None
