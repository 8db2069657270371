"""Detects pipeline mistakes that TensorFlow would ignore, or report obscurely."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import data_internals, seeds
from trainer.data.stream import Stream
from trainer.data.tf_data import stages
from trainer.messages import warn

_RETRACES = 8


def check_batches(dataset: tf.data.Dataset, name: str) -> None:
    specs = tf.nest.flatten(dataset.element_spec)
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec):
            raise TypeError(f"{name} gives a {type(spec).__name__}. A batch holds dense, sparse or ragged tensors.")
    scalars = [spec for spec in specs if spec.shape.rank == 0]
    lengths = {spec.shape[0] for spec in specs if spec.shape.rank} - {None}
    has_batch_stage = any(stages.is_a(stage, "Batch", "GroupByWindow") for stage in stages.walk(dataset, "Unbatch"))
    if len(scalars) == len(specs) or (not has_batch_stage and (scalars or len(lengths) > 1)):
        shapes = ", ".join(str(spec.shape) for spec in specs)
        raise ValueError(f"{name} was never batched: its elements have the shapes {shapes}. Add .batch(n) to it.")


def check_randomness(dataset: tf.data.Dataset, name: str, training: bool) -> None:
    """Warns of randomness that does not do what it seems to."""
    for stage in dict.fromkeys(stages.walk(dataset)):
        skips = stages.is_a(stage, "Skip") or (not training and _filters_by_position(stage))
        if skips and not stages.is_endless(stage) and stages.changing_shuffles(stage):
            warn(
                f"{name} skips part of a dataset that is shuffled anew on each pass, so a split by filter or by take "
                "and skip leaks: each part gets the other's examples. Split before shuffling, or give the shuffle "
                "reshuffle_each_iteration=False. list_files shuffles unless it is given shuffle=False."
            )
        if stages.is_a(stage, "Zip") and _zips_one_shuffle(stage):
            warn(
                f"{name} zips two maps of one shuffled dataset. Each reads it in another order, so the pairs do not "
                "belong together. Make both parts in one map, or shuffle after the zip. list_files shuffles unless "
                "it is given shuffle=False."
            )
        if training and stages.is_a(stage, "MapDataset") and (function := _draws_when_traced(stage)):
            warn(
                f"{name} maps {function}, which draws random numbers in Python. That happens once, when it is traced, "
                "so every element gets the same ones. Use tf.random, or call it through tf.numpy_function."
            )


def warn_of_shuffled_inputs(inputs: Any) -> None:
    if isinstance(inputs, tf.data.Dataset) and stages.changing_shuffles(inputs):
        warn(
            "predict was given a dataset that is shuffled anew on each pass, so the predictions are in an order that "
            "no other pass over it has. Leave out the shuffle, or give shuffle=False to what made the dataset."
        )


def advice(stream: Stream, name: str) -> list[str]:
    """Hints to attach to an error from the first trace on this stream."""
    specs = tf.nest.flatten(stream.spec)
    shapes = ", ".join(str(spec.shape) for spec in specs)
    if any(spec.shape.rank is None for spec in specs):
        return [
            f"{name} gives the shapes {shapes}. numpy_function and py_function lose the shapes of their results: "
            "give them back in the map, with tf.ensure_shape(result, shape)."
        ]
    if stream.batch_size is None:
        return [f"{name} gives the shapes {shapes}. If those are single examples, add .batch(n) to it."]
    return []


def _filters_by_position(stage: Any) -> bool:
    """Whether it is a `filter` right after `enumerate`, which zips an endless range with the data."""
    source = stages.inputs(stage)[0] if stages.is_a(stage, "Filter") else None
    return stages.is_a(source, "Zip") and stages.is_endless(stages.inputs(source)[0])


def _zips_one_shuffle(stage: Any) -> bool:
    """Whether a zip pairs two different maps of one shuffle. Zipping a dataset with itself, as in mixup, is fine."""
    for first, second in itertools.combinations(stages.inputs(stage), 2):
        ours, theirs = set(stages.walk(first)), set(stages.walk(second))
        has_own_maps = all(any(stages.is_a(each, "Map") for each in own) for own in (ours - theirs, theirs - ours))
        shuffles = set(stages.changing_shuffles(first))
        if has_own_maps and shuffles and shuffles == set(stages.changing_shuffles(second)):
            return True
    return False


def _draws_when_traced(stage: Any) -> str | None:
    """The name of the stage's function, if it is user code that bakes Python random numbers into its trace."""
    (function,) = data_internals.stage_functions(stage)
    python = data_internals.python_of(function)
    if str(getattr(python, "__module__", "")).partition(".")[0] in ("tensorflow", "keras", "trainer"):
        return None
    traces = _retraces(function)
    first, drew = next(traces, (None, False))
    if drew and any(other != first for other, _ in traces):
        return f"{getattr(python, '__name__', type(python).__name__)}()"
    return None


def _retraces(function: Any) -> Iterator[tuple[list[Any], bool]]:
    """Retraces under several seeds, yielding the ops and constants, and whether it drew. Op seeds are ignored."""
    for number in range(_RETRACES):
        with seeds.temporarily_seeded(number), seeds.lock:
            undrawn = seeds.fingerprint()
            try:
                graph = data_internals.traced_again(function)
            except Exception:  # What it reads may have changed since the pipeline was made.
                return
            drew = seeds.fingerprint() != undrawn
        yield sorted((node.op, node.attr["value"].SerializeToString()) for node in stages.nodes(graph)), drew
