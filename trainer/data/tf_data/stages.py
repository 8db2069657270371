"""Inspects the stages of a `tf.data` pipeline."""

import os
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import data_internals, graphs
from trainer.backend.data_internals import stage_inputs as inputs
from trainer.backend.data_internals import stage_setting as setting

SHUFFLE_OPS = frozenset({"ShuffleDatasetV3", "RandomDataset", "RandomDatasetV2"})
_ops: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def walk(dataset: Any, stop: str | None = None) -> Iterator[Any]:
    """Yields every stage from last to first, without going upstream of a stage of kind `stop`."""
    yield dataset
    if not (stop and is_a(dataset, stop)):
        for source in inputs(dataset):
            yield from walk(source, stop)


def is_a(stage: Any, *kinds: str) -> bool:
    """Whether the stage's class name contains one of `kinds`, such as "Shuffle" or "Batch"."""
    return any(kind in type(stage).__name__ for kind in kinds)


def traces(stage: Any) -> list[tf.Graph]:
    return [function.function.graph for function in data_internals.stage_functions(stage)]


def nodes(graph: tf.Graph) -> list[Any]:
    """The graph's nodes, and those of the functions that it calls."""
    definition = graph.as_graph_def()
    return [*definition.node, *(node for function in definition.library.function for node in function.node_def)]


def ops(stage: Any) -> set[str]:
    """The types of op in its functions."""
    if stage not in _ops:
        _ops[stage] = {op for graph in traces(stage) for op in graphs.op_types(graph)}
    return _ops[stage]


def cardinality(dataset: Any) -> int:
    with tf.init_scope():
        return int(dataset.cardinality())


def is_endless(dataset: Any) -> bool:
    """Whether it is infinite, even behind a filter or flat_map, where TensorFlow reports an unknown cardinality."""
    if cardinality(dataset) != tf.data.UNKNOWN_CARDINALITY:
        return cardinality(dataset) == tf.data.INFINITE_CARDINALITY
    if is_mix(dataset) and not setting(dataset, "stop_on_empty_dataset"):
        return is_endless(inputs(dataset)[0]) and any(map(is_endless, inputs(dataset)[1:]))
    return bool(inputs(dataset)) and not is_a(dataset, "Take") and all(map(is_endless, inputs(dataset)))


def is_mix(stage: Any) -> bool:
    """`sample_from_datasets` or `choose_from_datasets`. Its first input picks among the others."""
    return is_a(stage, "DirectedInterleave")


def last_batches(dataset: Any) -> list[Any]:
    """The batch stages that produce the dataset's final batches."""
    if setting(dataset, "batch_size") is not None:
        return [dataset]
    if is_a(dataset, "Unbatch", "Rebatch", "GroupByWindow"):
        return []
    return [stage for source in inputs(dataset)[is_mix(dataset) :] for stage in last_batches(source)]


def batch_size(dataset: Any) -> int | None:
    return next((int(setting(stage, "batch_size")) for stage in last_batches(dataset)), None)


def shuffles_batches(dataset: Any) -> bool:
    return any(is_a(stage, "Shuffle") and last_batches(stage) == last_batches(dataset) for stage in walk(dataset))


def offsets_since_repeat(dataset: Any, batches: int, examples: int) -> dict[Any, int]:
    """Elements yielded by the last `repeat` and each later stage after `batches`. Empty if not computable."""
    offsets, count = {}, batches
    for stage in walk(dataset):
        offsets[stage] = count
        if is_a(stage, "_Repeat"):
            return offsets if cardinality(*inputs(stage)) > 0 else {}
        if is_a(stage, "_BatchDataset", "_PaddedBatch", "_ParallelBatch") and stage in last_batches(dataset):
            count = examples
        elif not (is_a(stage, "_MapDataset", "_ParallelMap", "_Prefetch") or is_passthrough(stage)):
            break
    return {}


def has_seeds(stage: Any) -> bool:
    """A shuffle, or `Dataset.random`."""
    return setting(stage, "seed2") is not None and not is_a(stage, "AndRepeat")


def seeds(stage: Any) -> tuple[int, int]:
    return int(setting(stage, "seed")), int(setting(stage, "seed2"))


def is_unseeded(stage: Any) -> bool:
    """Whether the stage was made before any seed was set, and so takes its seeds from the OS."""
    return has_seeds(stage) and seeds(stage) == (0, 0)


def reshuffles(stage: Any) -> bool:
    """Whether a shuffle, or `Dataset.random`, gives something else on each pass."""
    if is_a(stage, "Random"):
        return bool(setting(stage, "rerandomize")) or is_unseeded(stage)
    return bool(setting(stage, "reshuffle_each_iteration"))


def changing_shuffles(dataset: Any) -> list[Any]:
    """The shuffles that give it another order on each pass."""
    return [stage for stage in walk(dataset, "Cache") if is_a(stage, "Shuffle") and reshuffles(stage)]


def is_seed_state(variable: tf.Variable) -> bool:
    """Whether it is the state of a Keras `SeedGenerator` or a `tf.random.Generator`."""
    return "seed_generator_state" in variable.name or "StateVar" in variable.name


def seed_handles(graph: tf.Graph) -> list[tf.Tensor]:
    """The handles of the graph's seed generators. A freed variable of shape [2] is assumed to be one."""
    living = {id(variable.handle): variable for variable in data_internals.living_variables(graph)}

    def is_seed(handle: tf.Tensor) -> bool:
        variable = living.get(id(handle))
        return data_internals.variable_shape(handle) == [2] if variable is None else is_seed_state(variable)

    return [tensor for tensor in graph.external_captures if tensor.dtype == tf.resource and is_seed(tensor)]


def variables(stage: Any) -> list[tf.Variable]:
    """The variables that its functions use, other than seed generators."""
    found = (variable for graph in traces(stage) for variable in data_internals.living_variables(graph))
    return [variable for variable in found if not is_seed_state(variable)]


def draws(stage: Any) -> bool:
    """Whether its functions have random ops, random layers, or shuffles of their own."""
    return bool(ops(stage) & (graphs.UNSAVED_RANDOM | SHUFFLE_OPS)) or any(map(seed_handles, traces(stage)))


def runs_python(stage: Any) -> bool:
    return bool(ops(stage) & graphs.PYTHON)


def python_tokens(stage: Any) -> set[str]:
    """The names under which TensorFlow knows the Python functions that a stage calls."""
    found = [node for graph in traces(stage) for node in nodes(graph)] if runs_python(stage) else []
    return {node.attr["token"].s.decode() for node in found if node.op in graphs.PYTHON}


def is_generator(stage: Any) -> bool:
    return "GeneratorDataset" in ops(stage)


def captures_datasets(stage: Any) -> bool:
    """Whether the stage captures or holds other datasets, whose stages `walk` cannot reach."""
    tensors = [tensor for graph in traces(stage) for tensor in graph.external_captures]
    nested = any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(stage.element_spec))
    return (nested and not inputs(stage)) or any(tensor.dtype == tf.variant for tensor in tensors)


def has_threads(stage: Any) -> bool:
    """Whether the stage prefetches or runs in parallel, or its function makes a dataset that does."""
    kinds = ("Parallel", "Prefetch", "MapAndBatch")
    return is_a(stage, *kinds) or any(op.startswith(kinds) and "Dataset" in op for op in ops(stage))


def without_last_prefetch(dataset: Any) -> Any:
    while is_a(dataset, "Prefetch"):
        (dataset,) = inputs(dataset)
    return dataset


def cache_file(stage: Any) -> str | None:
    """The file of a cache, "" for one in memory, and None for any other stage."""
    return tf.compat.as_text(setting(stage, "filename")) if is_a(stage, "Cache") else None


def slices(dataset: Any) -> list[tf.Tensor]:
    """The tensors given to the dataset's `from_tensor_slices` stages."""
    sources = [stage for stage in walk(dataset) if is_a(stage, "_TensorSlice")]
    return [tensor for stage in sources for tensor in data_internals.stage_tensors(stage)]


def arrays(dataset: Any) -> list[tf.Tensor]:
    """The numeric and boolean `slices`. Strings are left out: they are often paths, which may move."""
    return [tensor for tensor in slices(dataset) if tensor.dtype.is_numeric or tensor.dtype.is_bool]


def selection(dataset: Any) -> list[Any]:
    """Identifies which examples a dataset has, without reading it: shard indices, counts, ranges and first values."""
    found = [setting(stage, name) for stage in walk(dataset) for name in ("index", "count", "start", "stop")]
    found = [int(value) for value in found if value is not None]
    for tensor in slices(dataset):
        if tensor.dtype == tf.string:  # Files are listed in any order, and may lie elsewhere on each machine.
            found.append(min(map(os.path.basename, tf.reshape(tensor, [-1]).numpy()), default=b""))
        elif tensor.dtype.is_numeric:
            found.append(tensor[:2].numpy().tobytes())
    return found


def is_passthrough(stage: Any) -> bool:
    return data_internals.wrapped_stage(stage) is not None or is_a(stage, "Options", "Restructured")


class Survey:
    """What a whole pipeline is made of, as far as that bears on prefetching and on resuming it."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        every = list(walk(dataset))
        each_pass = list(walk(dataset, stop="Cache"))  # What feeds a cache runs on the first pass alone.

        self.shuffles = list(dict.fromkeys(filter(has_seeds, every)))
        shuffles = (stage for stage in self.shuffles if is_a(stage, "Shuffle"))
        self.buffers = {stage: int(setting(stage, "buffer_size")) for stage in shuffles}
        self.generators = list(filter(is_generator, each_pass))
        self.variables = [each for stage in each_pass for each in variables(stage)]
        self.runs_python = any(map(runs_python, every))
        self.reads_mutable_state = self.runs_python or bool(self.variables)
        self.has_nested_datasets = any(map(captures_datasets, every))
        self.is_random = any(reshuffles(stage) or draws(stage) for stage in each_pass)
        self.repeats = any(is_a(stage, "Repeat") for stage in every)
        self.mixes = any(map(is_mix, every))
        self.has_finite_mix = any(is_mix(stage) and not is_endless(stage) for stage in every)
        is_unordered = any(setting(stage, "deterministic") in ("false", False) for stage in every)
        self.is_unordered = is_unordered or dataset.options().deterministic is False

        # The Trainer's prefetcher replaces a final prefetch.
        threaded = filter(has_threads, walk(without_last_prefetch(dataset)))
        read_ahead = {stage for last in threaded for stage in walk(last)}
        self.has_threads = bool(read_ahead)
        self.python_is_read_ahead = any(map(runs_python, read_ahead))
        self.variables_read_ahead = [each for stage in each_pass if stage in read_ahead for each in variables(stage)]

        # Save the iterator where a replay could be arbitrarily long, unless its state would hold a whole cache.
        # A mix always needs it: after a change of its weights, a replay would lose the sources' places.
        has_memory_cache = any(cache_file(stage) == "" for stage in every)
        replay_is_long = (self.repeats or is_endless(dataset)) and not has_memory_cache
        can_be_saved = not any(map(is_generator, every))
        self.saves_its_iterator = can_be_saved and (self.mixes or replay_is_long)
