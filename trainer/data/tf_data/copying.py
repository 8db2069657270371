"""The Trainer's own copy of a pipeline, in which each pass is a function of the run's seed and the pass's number.

- A shuffle gets the seeds that TensorFlow would have drawn for that pass, so its orders match plain TensorFlow's.
- A function with random ops gets an RNG key with each element (stateless.py).
- A `repeat` becomes a `flat_map` over the numbers of its passes.
So no state lives outside an iterator, and the user can iterate the original dataset without affecting the run.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from trainer.backend import data_internals, graphs
from trainer.data.tf_data import stages, twins
from trainer.data.tf_data.plan import Changes, Plan
from trainer.data.tf_data.python_code import PythonCode
from trainer.data.tf_data.stateless import Keyed, Rewriter

Dataset: TypeAlias = tf.data.Dataset
_no_autograph = tf.autograph.experimental.do_not_convert
from_variant, to_variant = tf.data.experimental.from_variant, tf.data.experimental.to_variant
_NUMBER = tf.TensorSpec([], tf.int64)
_NO_END = 2**60
_ENDLESS_STRIDE = 2**20
_UNCHECKED_PASSES = 64


class Copy:
    def __init__(self, dataset: Dataset, changes: Changes, python: PythonCode) -> None:
        self._plan, self._seed = Plan(dataset, changes), changes.seed
        self._rewriter = Rewriter(python)
        self._options = dataset.options()
        self._unseeded = list(filter(stages.is_unseeded, self._plan.uses))
        self._uses_so_far: collections.Counter[Any] = collections.Counter()
        self._caches: dict[Any, Dataset] = {}
        self._dataset, self._varies = dataset, self._plan.varies(dataset)
        self._make: Callable[[tf.Tensor], Dataset] | None = None
        self._reusable: Dataset | None = None  # Reused for all passes, or while they come in order from the first.
        self._next_pass = 0
        if not self._plan.copies(dataset):
            self._reusable = dataset
        elif not self._varies:
            self._reusable = self._traced(lambda: tf.constant(0, tf.int64))().with_options(self._options)
        elif self._plan.has_one_shuffle_a_pass(dataset):
            self._reusable = self._traced(lambda: None)().with_options(self._options)
        else:
            self._make = self._traced(lambda number: number, _NUMBER)

        uncopied = list(self._plan.uncopied(dataset))
        for stage in {stage for part in uncopied for stage in stages.walk(part)}:
            python.wrap_in_place(stages.python_tokens(stage))
        parts = [part for part in uncopied if not stages.cache_file(part)]
        each_pass = [stage for part in parts for stage in stages.walk(part, "Cache")]
        every = [stage for part in parts for stage in stages.walk(part)]
        self.uncopied_shuffles = list(filter(stages.reshuffles, each_pass))
        """The user's own shuffles, which keep their pass count internally."""
        self.has_unseeded_shuffle = any(map(stages.is_unseeded, every))
        self.unseeded_ops = sorted(
            self._rewriter.unseeded | {op for stage in every for op in stages.ops(stage) & graphs.UNSAVED_RANDOM}
        )

    def of_pass(self, number: int) -> Dataset:
        """The dataset for one pass, to iterate once. Datasets are reused, as optimizing a new one is slow."""
        if self._reusable is not None and (number == self._next_pass or not self._varies):
            self._next_pass += 1
            return self._reusable
        self._make = self._make or self._traced(lambda number: number, _NUMBER)
        return self._make(tf.constant(number, tf.int64)).with_options(self._options)

    def _traced(self, number: Callable, *specs: tf.TensorSpec, dataset: Any = None) -> Callable[..., Dataset]:
        """A function that makes the copy. The stages' own functions are rewritten and traced only once, here."""
        dataset = self._dataset if dataset is None else dataset
        make = tf.function(lambda *given: self._copy(dataset, number(*given), False), autograph=False)
        return make.get_concrete_function(*specs)

    def _copy(self, stage: Any, number: tf.Tensor, is_nested: bool) -> Dataset:
        """Copies `stage` for pass `number`. With None, the shuffle counts passes itself, starting from the first."""
        if not self._plan.copies(stage):
            return stage
        copy = self._remade(stage, number, is_nested)
        if stage is self._plan.changes.lone_source:
            copy = Dataset.choose_from_datasets([copy], Dataset.from_tensors(np.int64(0)).repeat())
        return from_variant(to_variant(copy), stage.element_spec)

    def _remade(self, stage: Any, number: tf.Tensor, is_nested: bool) -> Dataset:
        if self._plan.reorders(stage):
            tensors = [tf.gather(tensor, self._plan.changes.order) for tensor in data_internals.stage_tensors(stage)]
            shapes = data_internals.flat_structure(stage.element_spec)["output_shapes"]
            return from_variant(
                tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes), stage.element_spec
            )
        if stages.is_a(stage, "Cache"):
            return self._cache(stage) if any(map(self._plan.copies, stages.inputs(stage))) else stage
        is_numbered = stages.is_a(stage, "_Repeat") and (
            self._plan.varies(stage) or stage in self._plan.changes.offsets
        )
        if is_numbered and stages.cardinality(stage) != 0:
            return self._repeat(stage, number)
        sources = [self._copy(source, number, is_nested) for source in stages.inputs(stage)]
        if stages.is_passthrough(stage):
            return sources[0]
        if stages.has_seeds(stage):
            return self._seeded(stage, sources, number)
        arguments = data_internals.stage_arguments(stage)
        if not (arguments and sources):
            return stage
        return self._with_inputs(stage, arguments, sources, number, is_nested)

    def _cache(self, stage: Any) -> Dataset:
        (source,) = stages.inputs(stage)
        if stage not in self._caches:
            with tf.init_scope():
                self._caches[stage] = self._traced(lambda: tf.constant(0, tf.int64), dataset=source)().cache()
        return self._caches[stage]

    def _repeat(self, stage: Any, number: tf.Tensor) -> Dataset:
        (source,), count = stages.inputs(stage), int(stages.setting(stage, "count"))
        first = number * (count if count >= 0 else _ENDLESS_STRIDE)
        done, skipped = divmod(self._plan.changes.offsets.get(stage, 0), max(stages.cardinality(source), 1))
        numbers = Dataset.range(first + done, first + (count if count >= 0 else _NO_END))
        if count < 0 and stages.cardinality(source) == tf.data.UNKNOWN_CARDINALITY:
            # `repeat` stops on an empty input, but this flat_map would loop for ever, so check for that.
            if_any = source.take(1).map(_no_autograph(lambda *_: 0)).batch(2)
            later = if_any.flat_map(_no_autograph(lambda _: Dataset.range(first + _UNCHECKED_PASSES, first + _NO_END)))
            numbers = numbers.take(_UNCHECKED_PASSES).concatenate(later)
        repeated = numbers.flat_map(_no_autograph(lambda inner: self._copy(source, inner, True)))
        return repeated.skip(skipped) if skipped else repeated

    def _seeded(self, stage: Any, sources: list[Dataset], number: tf.Tensor) -> Dataset:
        seeds: Any = stages.seeds(stage)
        if self._plan.reseeds(stage):
            seed = 1 if self._plan.feeds_a_shard(stage) else self._seed  # Before a shard, all workers need one order.
            own = (seed, self._unseeded.index(stage) + 1) if stages.is_unseeded(stage) else seeds
            seeds = self._plan.changes.shuffle_seeds.get(stage, own)
        if stages.reshuffles(stage) and number is not None:  # Each use of a stage, as in a zip, begins a pass.
            seeds = twins.seeds_of_pass(seeds[0], seeds[1], number * self._plan.uses[stage] + self._uses_so_far[stage])
            self._uses_so_far[stage] += 1
        options = {"seed": seeds[0], "seed2": seeds[1], **data_internals.flat_structure(stage.element_spec)}
        if not sources:
            return from_variant(tf.raw_ops.RandomDataset(**options), stage.element_spec)
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=to_variant(sources[0]),
            buffer_size=self._plan.changes.buffers.get(stage, stages.setting(stage, "buffer_size")),
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            reshuffle_each_iteration=stages.reshuffles(stage) and number is None,
            **options,
        )
        return from_variant(variant, stage.element_spec)

    def _with_inputs(
        self, stage: Any, arguments: dict[str, Any], sources: list[Dataset], number: tf.Tensor, is_nested: bool
    ) -> Dataset:
        is_keyed, functions = self._plan.keys(stage), data_internals.stage_functions(stage)
        if is_keyed:
            first = twins.first_key(tf.constant(self._seed, tf.int64), number) + self._plan.changes.offsets.get(
                stage, 0
            )
            sources = [Dataset.zip(sources[0], Dataset.range(first, first + _NO_END))]
        if stages.is_a(stage, "_MapDataset", "_ParallelMapDataset"):
            return self._map(stage, sources[0], arguments, is_nested)
        upcoming = iter(sources)

        def swapped(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(swapped, value))
            if any(value is function for function in functions):
                return self._function(stage, value, is_keyed)
            return next(upcoming) if isinstance(value, tf.data.Dataset) else value

        arguments = {
            name: data_internals.map_elements(swapped, value) if name == "datasets" else swapped(value)
            for name, value in arguments.items()
        }
        if stage in self._plan.resized:
            arguments["batch_size"] = self._plan.changes.batch_size
        copy = type(stage)(**arguments)
        if is_keyed and stages.is_a(stage, "Filter", "TakeWhile"):
            return copy.map(_no_autograph(lambda element, key: element))
        return copy

    def _map(self, stage: Any, source: Dataset, arguments: dict[str, Any], is_nested: bool) -> Dataset:
        """Copies a map with raw ops, which take the rewritten function as is. `Dataset.map` would trace a wrapper."""
        traced = arguments["map_func"].function
        options = {name: arguments[name] for name in ("use_inter_op_parallelism", "preserve_cardinality")}
        options |= {"input_dataset": to_variant(source), "other_arguments": traced.captured_inputs}
        options |= {"f": self._rewritten(stage, traced, "element"), **data_internals.flat_structure(stage.element_spec)}
        if "num_parallel_calls" in arguments:
            options |= {name: arguments[name] for name in ("num_parallel_calls", "use_unbounded_threadpool")}
            variant = tf.raw_ops.ParallelMapDatasetV2(deterministic=stages.setting(stage, "deterministic"), **options)
        elif is_nested and self._would_be_parallel(traced, arguments):
            variant = tf.raw_ops.ParallelMapDatasetV2(
                num_parallel_calls=tf.data.AUTOTUNE, deterministic="true", **options
            )
        else:
            variant = tf.raw_ops.MapDataset(force_synchronous=arguments["force_synchronous"], **options)
        return from_variant(variant, stage.element_spec)

    def _rewritten(self, stage: Any, traced: Any, keyed: Keyed) -> str:
        if stages.runs_python(stage) or (stages.draws(stage) and self._seed is not None):
            return self._rewriter.rewritten(
                traced, keyed if self._plan.keys(stage) else None, stages.has_threads(stage)
            )
        return traced.name.decode()

    def _function(self, stage: Any, function: Any, is_keyed: bool) -> Callable:
        name = self._rewritten(stage, function.function, "call")

        def call(*arguments: Any) -> Any:
            if not is_keyed:
                return data_internals.call_in_place_of(function, name, arguments)
            if stages.is_a(stage, "Scan"):
                state, (element, key) = arguments
                return data_internals.call_in_place_of(function, name, (state, element), key)
            element, key = arguments
            return data_internals.call_in_place_of(
                function, name, element if type(element) is tuple else (element,), key
            )

        return _no_autograph(call)

    def _would_be_parallel(self, traced: Any, arguments: dict[str, Any]) -> bool:
        """Whether TensorFlow would parallelize this map automatically, which it does not do inside a flat_map."""
        switches = self._options.experimental_optimization.map_parallelization, self._options.autotune.enabled
        return not (False in switches or arguments["force_synchronous"] or data_internals.is_stateful(traced))
