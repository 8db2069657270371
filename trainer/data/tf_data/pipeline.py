"""A `tf.data.Dataset` as a source of batches. It resumes by replaying the current pass of its seeded copy."""

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Generator, Iterator
from typing import Any

import attrs
import keras
import numpy as np
import tensorflow as tf

from trainer.backend import seeds
from trainer.data.source import Description, Place, Source, with_rows
from trainer.data.stream import FIRST_ROWS, checksum, to_floatx
from trainer.data.tf_data import cache_files, iterators, stages
from trainer.data.tf_data.copying import Copy
from trainer.data.tf_data.file_order import FileOrder
from trainer.data.tf_data.plan import Changes
from trainer.data.tf_data.python_code import PythonCode
from trainer.data.tf_data.stages import Survey
from trainer.messages import warn

_SUMMED_VALUES = 1 << 26  # The checksum samples rows from an array with more elements than this.


@attrs.define
class _Orders:
    """Which of a shuffle's orders the runs of this process have trained on. A dataset may outlive a `fit`."""

    used: int = 0
    first_by_seed: dict[int, int] = attrs.Factory(dict)
    """A run with a new seed gets fresh orders, as a second `Model.fit` does. The same seed gets the same orders."""


_orders: weakref.WeakKeyDictionary[Any, _Orders] = weakref.WeakKeyDictionary()


class Pipeline(Source):
    def __init__(self, survey: Survey, name: str, seed: int, training: bool, float64: bool) -> None:
        super().__init__(name, seed, training)
        dataset = survey.dataset
        self.survey = survey
        self.spec = tf.nest.map_structure(lambda spec: spec if float64 else _as_floatx(spec), dataset.element_spec)
        self.endless = stages.is_endless(dataset)
        self.length = stages.cardinality(dataset) if stages.cardinality(dataset) >= 0 else None
        self.batch_size = stages.batch_size(dataset)
        self.varies = survey.is_random or survey.reads_mutable_state or survey.has_nested_datasets
        self.max_prefetch = 0 if survey.variables else 2 if survey.runs_python else None
        self.device = None if iterators.is_local(dataset) else iterators.handle(dataset).device
        self.python = PythonCode(self.rng)
        self.is_prefetched = not survey.reads_mutable_state

        seeded = [stage for stage in survey.shuffles if training and not stages.is_unseeded(stage)]
        self._orders = _orders.setdefault(seeded[-1], _Orders()) if seeded else _Orders()
        self._first_pass = self._orders.first_by_seed.setdefault(seed, self._orders.used)
        self.files = FileOrder(dataset)
        self.changes = Changes(seed=seeds.derived(*self.seeds_for()))
        self._copy: Copy | None = None
        self._copy_being_read: Copy | None = None  # Keeps a live iterator's functions alive across a `change`.
        self._copy_error: Exception | None = None
        self._was_resized = False  # Whether the run has ever had another batch size.
        self._state = self._own_state()
        self._has_begun = False
        self._finished: tuple[Any, Any] = None, None
        cache_files.fill_split_caches(dataset)

    @property
    def copy(self) -> Copy:
        if self._copy is None:
            dataset = self.survey.dataset if self.is_prefetched else stages.without_last_prefetch(self.survey.dataset)
            try:
                self._copy = Copy(dataset, self.changes, self.python)
            except Exception as error:  # E.g. another library's stage. Fall back on the uncopied pipeline.
                if self.changes.batch_size or self.changes.offsets or self.changes.lone_source is not None:
                    raise ValueError(error) from error
                self._copy_error, self.changes = error, Changes(seed=None, copies_nothing=True)
                self._copy = Copy(dataset, self.changes, self.python)
                self._state = self._own_state()
            self.noisy = bool(self.survey.variables or self._copy.unseeded_ops)
        return self._copy

    def change(self, **changes: Any) -> None:
        """Drops the copy, so that the next is made with these `Changes`."""
        self.changes, self._copy = attrs.evolve(self.changes, **changes), None
        self._finished = None, None

    def dataset_of(self, passes: int) -> tf.data.Dataset:
        """The dataset for that pass. Read it right away, as this also seeds the split's RNGs."""
        copy = self._copy_being_read = self.copy
        if not self._has_begun:
            self.reseed(0)
            cache_files.fill(self.survey.dataset)
        self._has_begun = True
        if self.survey.runs_python:  # Stages before a cache must draw as they did on the first pass.
            self.reseed(passes if self.survey.generators or self.changes.seed is None else 0)
        self._orders.used = max(self._orders.used, self._first_pass + passes + 1)
        dataset = copy.of_pass(self._first_pass + passes)
        if self._finished[0] is not dataset:  # TensorFlow optimizes each new dataset anew.
            self._finished = dataset, self._finish(dataset)
        return self._finished[1]

    def read(self, start: Place) -> Generator[list[Any], None, None]:
        try:
            yield from self.rest_of_pass(start)
            return
        except tf.errors.OpError as error:
            failure = self.python.own_error(error) or error
        raise failure  # Outside the `except`, so that the user's exception keeps its own cause and context.

    def rest_of_pass(self, start: Place) -> Generator[list[Any], None, None]:
        if self.changes.offsets and not start.position:
            self.change(offsets={})
        return iterators.one_pass(self.dataset_of(start.passes))

    def get_state(self) -> dict[str, Any] | None:
        return self._state

    def set_state(self, place: Place, state: Any) -> Place | None:
        if self.training:
            self.load_seeds(state or {})
        old_size = (state or {}).get("batch_size")
        if place.position and old_size not in (None, self.batch_size) and stages.shuffles_batches(self.survey.dataset):
            self.warnings.append(
                f"{self.name} shuffles whole batches, and their size has changed, so this pass may repeat or miss some "
                "examples. Shuffle before batching."
            )
        if start := self._jump_in_repeat(place, old_size):
            return start
        shuffles = self.copy.uncopied_shuffles
        if self.survey.repeats and (shuffles or self.survey.generators):  # The number of inner passes is unknown.
            return Place(0, 0, 0)
        for skipped in range(int(self._has_begun), place.passes):
            for stage in shuffles:
                iter(stage)  # A shuffle draws its pass's seeds here.
            for stage in self.survey.generators:  # A generator may count its passes, or have its own RNG.
                self.reseed(skipped)
                iterators.next_or_none(iter(stage))
        return Place(place.passes, 0, 0) if place.passes or not self._has_begun else None

    def _jump_in_repeat(self, place: Place, old_size: int | None) -> Place | None:
        """Computes the offset within a `repeat`, so that a resume replays at most one repetition."""
        survey, size = self.survey, self.batch_size
        if not (place.position and size and old_size) or survey.saves_its_iterator or self.changes.seed is None:
            return None
        if survey.generators or survey.has_nested_datasets or self.copy.uncopied_shuffles:
            return None
        position = place.position if size == old_size else math.ceil(place.examples / size)
        # A map after the batch may add or drop rows, so the batch count is more reliable than the example count.
        examples = place.examples if self._was_resized else position * size
        offsets = stages.offsets_since_repeat(survey.dataset, position, examples)
        batches_after_repeat = not offsets.keys().isdisjoint(stages.last_batches(survey.dataset))
        counts_agree = math.ceil(examples / old_size) == place.position
        if not offsets or not (counts_agree if batches_after_repeat else size == old_size):
            return None
        self.change(offsets=offsets)
        return place._replace(position=position)

    def load_seeds(self, state: dict[str, Any]) -> None:
        """Restores the saved seeds and orders: a dataset made before any seed was set differs in each process.

        A run with no saved seed began on the user's own shuffles and random ops, and continues with those.
        """
        self._first_pass = state.get("first_pass", 0)
        self._was_resized = state.get("was_resized", True) or state["batch_size"] != self.batch_size
        changes: dict[str, Any] = {"seed": state.get("seed")}
        if len(saved := state.get("shuffle_seeds", [])) == len(self.survey.shuffles):
            pairs = zip(self.survey.shuffles, saved, self._shuffle_seeds(), strict=True)
            changes["shuffle_seeds"] = {stage: tuple(old) for stage, old, own in pairs if list(old) != own and any(old)}
        # A shuffle buffer sized in batches, as an image folder's is, keeps its old size so that the order holds.
        buffers = zip(self.survey.buffers.items(), state.get("buffers", []), strict=False)
        changes["buffers"] = {
            stage: old for (stage, own), (batches, old) in buffers if own != old and self._in_batches(own) == batches
        }
        changes["order"] = self.files.follow(state.get("files"))
        self.change(**changes)
        self._state = self._own_state()

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        # Rereading across a pass boundary costs a whole pass, so do it only for state that `set_state` may miss.
        is_opaque = self.survey.runs_python or self.survey.has_nested_datasets
        return before.passes == place.passes or is_opaque

    @contextlib.contextmanager
    def own_rngs(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.survey.runs_python:
                stack.enter_context(self.python.being_read())
                stack.enter_context(self.rng.swapped_in())
            yield

    def reseed(self, *keys: int) -> None:
        if self.survey.runs_python:  # Otherwise this split's RNG state is not swapped in.
            super().reseed(*keys)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        variables = self.survey.variables_read_ahead
        before = checksum([variable.numpy() for variable in variables])
        with self.python.paused() if self.survey.python_is_read_ahead else contextlib.nullcontext():
            yield
        if before != checksum([variable.numpy() for variable in variables]):
            warn(
                f"A hook has changed a variable that {self.name} reads in or before a parallel stage or a prefetch, so "
                "the change reaches the batches at no defined step. Read it in a plain map after those."
            )

    def describe(self) -> Description:
        dataset = self.survey.dataset
        return Description(
            caveats=[f"{self.name} {caveat}" for caveat in self._caveats()],
            checksum=lambda: self.contents,
            fingerprint=lambda: zlib.crc32(repr(stages.selection(dataset)).encode()),
            first_rows=self._first_rows,
        )

    def close(self) -> None:
        self.python.close()

    def _caveats(self) -> Iterator[str]:
        unseeded_ops = self._copy and self._copy.unseeded_ops
        has_unseeded_shuffle = self._copy and self._copy.has_unseeded_shuffle
        if self._copy_error and (unseeded_ops or has_unseeded_shuffle):
            yield f"has a stage that the Trainer cannot seed ({self._copy_error!r}). Shuffle and augment after it"
        elif unseeded_ops:
            yield (
                f"draws random numbers where the Trainer cannot seed them ({', '.join(unseeded_ops)}). "
                "Draw them in a map, or use stateless ops"
            )
        elif has_unseeded_shuffle and self.training:
            yield "has a shuffle whose order the Trainer must keep, and which has no seed. Give it seed="
        if self.python.draws_concurrently:
            yield "has generators that draw from np.random or random side by side. Give each a seeded RNG of its own"
        if self.survey.is_unordered and self.training:
            yield "lets its order vary. Drop deterministic=False"

    def _shuffle_seeds(self) -> list[list[int]]:
        return [list(self.changes.shuffle_seeds.get(stage) or stages.seeds(stage)) for stage in self.survey.shuffles]

    def _own_state(self) -> dict[str, Any]:
        buffers = self.survey.buffers.items()
        return {
            "seed": self.changes.seed,
            "first_pass": self._first_pass,
            "shuffle_seeds": self._shuffle_seeds(),
            "buffers": [[self._in_batches(size), self.changes.buffers.get(stage, size)] for stage, size in buffers],
            "files": self.files.state,
            "batch_size": self.batch_size,
            "was_resized": self._was_resized,
        }

    def _in_batches(self, examples: int) -> float:
        return examples / (self.batch_size or 1)

    @functools.cached_property
    def contents(self) -> int | None:
        if self.survey.mixes:  # A mix's sources may come and go, and each has its own checksum.
            return None
        if self.files.names is not None and self.changes.seed is not None:  # The labels' order may vary, so skip them.
            if self.training:
                return self.files.names
            if not self.files.is_sorted:
                return None
        arrays = stages.arrays(self.survey.dataset)
        sums = [checksum(array[:: math.ceil(array.shape.num_elements() / _SUMMED_VALUES) or 1]) for array in arrays]
        return checksum(np.array(sums)) if sums else None

    def _first_rows(self) -> list[np.ndarray]:
        if any(stages.is_a(stage, "Skip", "Filter", "Shard") for stage in stages.walk(self.survey.dataset)):
            return []
        return [array[:FIRST_ROWS].numpy() for array in stages.arrays(self.survey.dataset)]

    def _finish(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        def cast_all(*parts: Any) -> Any:
            # `map` unpacks a plain tuple into arguments, and passes anything else as one.
            return tf.nest.map_structure(to_floatx, parts if type(self.spec) is tuple else parts[0])

        if self.spec != dataset.element_spec:
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(cast_all))
        if self.changes.batch_size:
            variant = tf.data.experimental.to_variant(dataset)
            dataset = tf.data.experimental.from_variant(variant, tf.nest.map_structure(with_rows, self.spec))
        return self._with_prefetch(dataset)

    def _with_prefetch(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        survey, options = self.survey, tf.data.Options()
        if self.is_prefetched and not stages.is_a(survey.dataset, "Cache"):  # A cache is cheaper than a thread switch.
            # A saved iterator holds what it has prefetched, which would swell the checkpoints and delay a new mix.
            return dataset.prefetch(2 if survey.saves_its_iterator else tf.data.AUTOTUNE)
        options.experimental_optimization.inject_prefetch = False
        if not self.is_prefetched:  # Turn off TensorFlow's implicit threads, so a batch is made only when read.
            options.experimental_optimization.map_parallelization = False
            options.experimental_optimization.map_and_batch_fusion = False
            if not survey.has_threads:
                options.autotune.enabled = False  # It has nothing to tune, and may be slow to stop.
            if survey.python_is_read_ahead and survey.dataset.options().threading.private_threadpool_size is None:
                options.threading.private_threadpool_size = 0  # One per core; paused calls must not block hooks' ops.
        return dataset.with_options(options)


def _as_floatx(spec: Any) -> Any:
    if spec.dtype != tf.float64:
        return spec
    dtype = keras.config.floatx()
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(spec.shape, dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(spec.shape, dtype)
