"""A `keras.utils.PyDataset` as a source of batches."""

import collections
import itertools
from collections.abc import Generator, Iterable
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.backend import seeds
from trainer.data import arrays, collate
from trainer.data.order import permutation
from trainer.data.source import Description, Place, Source, with_rows
from trainer.data.stream import checksum, cut, first_rows, rows

_BEGIN, _END = 2**32 - 1, 2**32 - 2  # Replace the batch index in the seeds of the two epoch hooks.


class _Pass(NamedTuple):
    """The order and batch size with which a pass began."""

    passes: int
    is_shuffled: bool
    batch_size: int
    length: int | None
    is_resized: bool = False  # Whether it is shuffled, and the batch size has changed since.


class PySource(Source):
    """The global RNGs are seeded for each batch and each epoch hook, so a resume goes straight to its index."""

    def __init__(
        self, dataset: keras.utils.PyDataset, name: str, seed: int, training: bool, rules: arrays.Rules, shuffle: bool
    ) -> None:
        super().__init__(name, seed, training)
        self._dataset, self._rules = dataset, rules
        self._workers = max(dataset.workers, 1)
        try:
            self.length = dataset.num_batches
        except NotImplementedError:
            self.length = None
        if self.length == 0:
            raise ValueError(f"{name} is empty: the PyDataset has no batches.")
        self.endless = self.length is None
        self._shuffle = shuffle and not self.endless
        self._pass: _Pass | None = None
        self._hooks_called = 0  # Counts on_epoch_begin and on_epoch_end, which alternate.

        # Read a batch twice to detect randomness that seeding misses. Worker threads are unseeded, so vary the seed.
        with seeds.temporarily_seeded(*self.seeds_for(0, 0)):
            sample = self._load(0)
        with seeds.temporarily_seeded(*self.seeds_for(0, 0 if self._workers == 1 else 1)):
            self.noisy = checksum(self._load(0)) != checksum(sample)
        if not any(leaf.shape.rank for leaf in tf.nest.flatten(sample)):
            raise ValueError(f"{name} gives single values, but a PyDataset's __getitem__ must give a whole batch.")
        self.batch_size = self.usual_rows = int(rows(sample))
        self.spec = tf.nest.map_structure(with_rows, sample)
        self._first_rows = first_rows(sample)

    def begin_pass(self, number: int) -> None:
        self._call_hooks(2 * number + 1)

    def end_pass(self, number: int) -> None:
        self._call_hooks(2 * number + 2)

    def read(self, start: Place) -> Generator[Any, None, None]:
        begun = self._pass
        if begun is None or begun.passes != start.passes:
            begun = _Pass(start.passes, self._shuffle, 0, None)
        if begun.is_resized:
            self.length = None
            yield from self._in_old_order(begun, start.examples)
            return
        indices: Iterable[int] = itertools.count(start.position)
        if not self.endless:
            self.length = count = self._dataset.num_batches  # A hook may have changed it.
            order = permutation(count, self._seed, start.passes).tolist() if begun.is_shuffled else range(count)
            indices = order[start.position :]
        self._pass = _Pass(start.passes, begun.is_shuffled, self.batch_size or 1, self.length)
        yield from self._one_by_one(start.passes, indices) if self._workers == 1 else self._in_threads(indices)

    def get_state(self) -> Any:
        return self._pass and self._pass._asdict()

    def set_state(self, place: Place, state: Any) -> Place | None:
        """A pass is finished in the order in which it began. Without a saved state, that is index order."""
        size = self.batch_size or 1
        begun = _Pass(**state) if state else _Pass(place.passes, False, place.examples // (place.position or 1), None)
        if begun.passes != place.passes or not self.training:
            return place
        is_resized = begun.is_resized or begun.batch_size not in (0, size)
        self._pass = begun._replace(is_resized=is_resized and begun.is_shuffled)
        if is_resized and not begun.is_shuffled:
            return Place(place.passes, place.examples // size, place.examples // size * size)
        return place

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        return True

    def describe(self) -> Description:
        caveat = (
            f"{self.name} gives different values each time that a batch is read. "
            "Seed its randomness from the epoch and the index, or draw from np.random with workers=1"
        )
        return Description(caveats=[caveat] if self.noisy else [], first_rows=lambda: self._first_rows)

    def _in_old_order(self, begun: _Pass, done: int) -> Generator[Any, None, None]:
        """The rest of a shuffled pass after a change of the batch size. Each old batch is cut from the new ones."""
        size, count = self.batch_size or 1, self._dataset.num_batches
        total = (count - 1) * size + int(rows(self._load(count - 1)))
        for old in permutation(begun.length or 0, self._seed, begun.passes).tolist():
            start, stop = old * begun.batch_size, min((old + 1) * begun.batch_size, total)
            start, done = start + done, max(done - max(stop - start, 0), 0)
            indices = range(start // size, -(-stop // size)) if start < stop else range(0)
            for index, batch in zip(indices, self._one_by_one(begun.passes, indices), strict=True):
                yield cut(batch, max(start - index * size, 0), min(stop - index * size, size))

    def _one_by_one(self, passes: int, indices: Iterable[int]) -> Generator[Any, None, None]:
        for index in indices:
            self.reseed(passes, index)
            yield self._load(index)

    def _in_threads(self, indices: Iterable[int]) -> Generator[Any, None, None]:
        upcoming = iter(indices)
        loading: collections.deque[AsyncResult] = collections.deque()
        depth = max(self._dataset.max_queue_size, self._workers)
        with ThreadPool(self._workers) as pool:  # Unlike an executor's, its threads do not block process exit.
            while True:
                for index in itertools.islice(upcoming, depth - len(loading)):
                    loading.append(pool.apply_async(self._load_in_thread, [index]))
                if not loading:
                    return
                yield loading.popleft().get()

    def _call_hooks(self, count: int) -> None:
        """Calls the epoch hooks until `count` have run in all, so a resume replays those of the finished passes."""
        while self._hooks_called < count:
            passes, is_end = divmod(self._hooks_called, 2)
            with seeds.temporarily_seeded(*self.seeds_for(passes, _END if is_end else _BEGIN)):
                if is_end:
                    self._dataset.on_epoch_end()
                else:
                    self._dataset.on_epoch_begin()
            self._hooks_called += 1

    def _load_in_thread(self, index: int) -> Any:
        with seeds.running_input():
            return self._load(index)

    def _load(self, index: int) -> Any:
        try:
            return collate.batch_tensors(self._dataset[index], self.name, self._rules)
        except Exception as error:
            error.add_note(f"It was raised by batch {index} of {self.name}.")
            raise
