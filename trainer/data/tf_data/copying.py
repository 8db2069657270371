"""The Trainer's own copy of a pipeline, in which each pass is a function of the run's seed and the pass's number.

- A shuffle gets the fixed seeds that TensorFlow would have drawn for that pass, so its orders are the usual ones.
- A function that draws gets a key with each element (stateless.py).
- A `repeat` becomes a `flat_map` over the numbers of its passes.
So no state lives outside an iterator, and what the user reads from the dataset meanwhile changes nothing.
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
from trainer.data.tf_data.stateless import Rewriter

Dataset: TypeAlias = tf.data.Dataset
_plain = tf.autograph.experimental.do_not_convert
from_variant, to_variant = tf.data.experimental.from_variant, tf.data.experimental.to_variant
_NO_END = 2**60
_ENDLESS_STRIDE = 2**20
_PASSES_ON_TRUST = 64


class Copy:
    def __init__(self, dataset: Dataset, changes: Changes, python: PythonCode, finish: Callable) -> None:
        """`finish` adds the Trainer's own stages to a dataset."""
        self._plan, self._seed = Plan(dataset, changes), changes.seed
        self._rewriter = Rewriter(python)
        self._options = dataset.options()
        self._unseeded = list(filter(stages.is_unseeded, self._plan.uses))
        self._met: collections.Counter[Any] = collections.Counter()
        self._caches: dict[Any, Dataset] = {}
        self._make: Callable[[tf.Tensor], Dataset] | None = None
        if self._plan.copies(dataset):
            make = tf.function(lambda number: finish(self._copy(dataset, number, False)), autograph=False)
            self._make = make.get_concrete_function(tf.TensorSpec([], tf.int64))
        else:
            self._same = finish(dataset)

        own = [part for part in self._plan.left_alone(dataset) if not stages.cache_file(part)]
        self.users_shuffles = [
            stage for part in own for stage in stages.walk(part, "Cache") if stages.reshuffles(stage)
        ]
        """Those that it could not make again. They count their own passes."""
        self.has_unseeded_shuffle = any(stages.is_unseeded(stage) for part in own for stage in stages.walk(part))
        left = {op for part in own for stage in stages.walk(part) for op in stages.ops(stage) & graphs.UNSAVED_RANDOM}
        self.unseeded_ops = sorted(self._rewriter.unseeded | left)

    def of_pass(self, number: int) -> Dataset:
        if self._make is None:
            return self._same
        return self._make(tf.constant(number, tf.int64)).with_options(self._options)

    def _copy(self, stage: Any, number: tf.Tensor, is_repeated: bool) -> Dataset:
        if not self._plan.copies(stage):
            return stage
        copy = self._remade(stage, number, is_repeated)
        if stage is self._plan.changes.lone_source:
            copy = Dataset.choose_from_datasets([copy], Dataset.from_tensors(np.int64(0)).repeat())
        return from_variant(to_variant(copy), stage.element_spec)

    def _remade(self, stage: Any, number: tf.Tensor, is_repeated: bool) -> Dataset:
        if self._plan.reorders(stage):
            tensors = [tf.gather(tensor, self._plan.changes.order) for tensor in data_internals.stage_tensors(stage)]
            shapes = data_internals.flat_structure(stage.element_spec)["output_shapes"]
            return from_variant(
                tf.raw_ops.TensorSliceDataset(components=tensors, output_shapes=shapes), stage.element_spec
            )
        if stages.is_a(stage, "Cache"):
            return self._cache(stage) if any(map(self._plan.copies, stages.inputs(stage))) else stage
        if stages.is_a(stage, "_Repeat") and self._plan.varies(stage) and stages.cardinality(stage) != 0:
            return self._repeat(stage, number)
        sources = [self._copy(source, number, is_repeated) for source in stages.inputs(stage)]
        if stages.only_hands_on(stage):
            return sources[0]
        if stages.has_seeds(stage):
            return self._seeded(stage, sources, number)
        arguments = data_internals.stage_arguments(stage)
        if not (arguments and sources):
            return stage
        return self._with_inputs(stage, arguments, sources, number, is_repeated)

    def _cache(self, stage: Any) -> Dataset:
        (source,) = stages.inputs(stage)
        if stage not in self._caches:
            with tf.init_scope():
                make = tf.function(lambda: self._copy(source, tf.constant(0, tf.int64), False), autograph=False)
                self._caches[stage] = make.get_concrete_function()().cache()
        return self._caches[stage]

    def _repeat(self, stage: Any, number: tf.Tensor) -> Dataset:
        (source,), count = stages.inputs(stage), int(stages.setting(stage, "count"))
        first = number * (count if count >= 0 else _ENDLESS_STRIDE)
        numbers = Dataset.range(first, first + (count if count >= 0 else _NO_END))
        if count < 0 and stages.cardinality(source) == tf.data.UNKNOWN_CARDINALITY:
            # `repeat` ends if its input is empty, where this would spin for ever.
            if_any = source.take(1).map(_plain(lambda *_: 0)).batch(2)
            later = if_any.flat_map(_plain(lambda _: Dataset.range(first + _PASSES_ON_TRUST, first + _NO_END)))
            numbers = numbers.take(_PASSES_ON_TRUST).concatenate(later)
        return numbers.flat_map(_plain(lambda inner: self._copy(source, inner, True)))

    def _seeded(self, stage: Any, sources: list[Dataset], number: tf.Tensor) -> Dataset:
        seeds: Any = [int(stages.setting(stage, name)) for name in ("seed", "seed2")]
        if self._plan.reseeds(stage):
            own = (self._seed, self._unseeded.index(stage) + 1) if stages.is_unseeded(stage) else seeds
            seeds = self._plan.changes.shuffle_seeds.get(stage, own)
        if stages.reshuffles(stage):  # Each use of one stage, as in a zip, begins a pass of its own.
            seeds = twins.seeds_of_pass(seeds[0], seeds[1], number * self._plan.uses[stage] + self._met[stage])
            self._met[stage] += 1
        options = {"seed": seeds[0], "seed2": seeds[1], **data_internals.flat_structure(stage.element_spec)}
        if not sources:
            return from_variant(tf.raw_ops.RandomDataset(**options), stage.element_spec)
        options |= {"buffer_size": stages.setting(stage, "buffer_size"), "reshuffle_each_iteration": False}
        return from_variant(
            tf.raw_ops.ShuffleDataset(input_dataset=to_variant(sources[0]), **options), stage.element_spec
        )

    def _with_inputs(
        self, stage: Any, arguments: dict[str, Any], sources: list[Dataset], number: tf.Tensor, is_repeated: bool
    ) -> Dataset:
        is_keyed, functions = self._plan.keys(stage), data_internals.stage_functions(stage)
        if is_keyed:
            first = twins.first_key(tf.constant(self._seed, tf.int64), number)
            sources = [Dataset.zip(sources[0], Dataset.range(first, first + _NO_END))]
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
        if is_repeated and self._would_be_parallel(stage):  # TensorFlow does this itself, but not in a flat_map.
            return sources[0].map(arguments["map_func"], tf.data.AUTOTUNE, deterministic=True)
        copy = type(stage)(**arguments)
        if is_keyed and stages.is_a(stage, "Filter", "TakeWhile"):
            return copy.map(_plain(lambda element, key: element))
        return copy

    def _function(self, stage: Any, function: Any, is_keyed: bool) -> Callable:
        name = function.function.name.decode()
        if stages.runs_python(stage) or (stages.draws(stage) and self._seed is not None):
            name = self._rewriter.rewritten(function.function, is_keyed, stages.has_threads(stage))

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

        return _plain(call)

    def _would_be_parallel(self, stage: Any) -> bool:
        if not stages.is_a(stage, "_MapDataset") or stages.setting(stage, "force_synchronous"):
            return False
        switches = self._options.experimental_optimization.map_parallelization, self._options.autotune.enabled
        return False not in switches and not data_internals.is_stateful(
            data_internals.stage_functions(stage)[0].function
        )
