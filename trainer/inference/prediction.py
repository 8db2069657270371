"""One pass of the model, or of the user's function, over some inputs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend.variables import Backup, is_seed, read
from trainer.data import Page, Stream
from trainer.inference import model_calls
from trainer.inference.evaluation import one_pass
from trainer.messages import warn
from trainer.model import tables
from trainer.model.built import Built
from trainer.pace import Pace
from trainer.traced import embeddings, first_trace, forward
from trainer.traced.blocks import CAPACITY

_SEED_OFFSET = 7_368_787
_UNEVEN = (
    "The outputs differ in shape from batch to batch, so they do not make one array. Pad all inputs to one length, "
    "as padded_batch does when given padded_shapes, or use predict_batches."
)
_NOISY = (
    "loss() changes the inputs before it calls the model, and also draws noise, adds rows or writes a variable there, "
    "so predict cannot tell what the model should get. Do those only `if training`, or give predict the prepared "
    "inputs in place of the split's name, or a function of the batch as call=."
)
_UNPREPARED = (
    "loss() changes the inputs before it calls the model, but it reads the targets first and this split has none. So "
    "the model gets them unchanged. Have data() return them with made-up targets, such as zeros."
)


class Predictor:
    def __init__(
        self, built: Built, model: Any, call: Callable | None, stream: Stream, compile: str, is_split: bool
    ) -> None:
        """`call` takes a batch; without it, `model` gets the batch's inputs. `is_split`: the data is from `data`."""
        self._built, self._stream = built, stream
        ways = model_calls.ways_to_call(model, stream.spec) if call is None else [call]
        found = model_calls.preparation(built, model, stream.peek()) if call is None and is_split else None

        def as_in_loss(batch: Any) -> Any:
            whole = found.pad(batch, None) if found and found.pad else batch
            return model_calls.call(model, model_calls.arguments_from_loss(built, model, whole))

        if found and found.is_plain and found.pad:
            ways = [as_in_loss] if found.changes_values else [as_in_loss, *ways]
        elif call is None and is_split:
            ways.append(as_in_loss)
        way, self.trace = _first_that_traces(built, ways, stream, compile == "eager")
        if found and found.changes_values and way is not as_in_loss:
            if found.pad:
                raise ValueError(_NOISY)
            warn(_UNPREPARED)
        outputs = tf.nest.flatten(self.trace.result)
        if not outputs or not all(isinstance(output, tf.Tensor) and output.shape.rank != 0 for output in outputs):
            raise TypeError("predict needs outputs that are dense tensors with rows. Call module.model for others.")
        self.blocks = forward.predicting(built, functools.partial(built.call, way), self.trace, compile)
        self._seeds = [variable for variable in built.variables().values() if is_seed(variable)]
        self._statistics = self.trace.written(built.statistics)
        self._seed_values: list[tf.Tensor] = []
        self._warns_of_nan = any(map(tables.is_plain, built.layers))

    def whole(self, advance: Callable[[int], Any]) -> Any:
        """The outputs for all the inputs. `advance` gets the number of batches just done."""
        columns: list[list[np.ndarray]] = [[] for _ in tf.nest.flatten(self.trace.result)]
        for page in self._pages(most=CAPACITY):
            try:
                outputs = self._run(page)
            except tf.errors.InvalidArgumentError as error:
                if "TensorListConcat" in error.message:
                    raise ValueError(_UNEVEN) from error
                raise
            for column, output in zip(columns, outputs, strict=True):
                column.append(output)
            advance(page.count)
        return tf.nest.pack_sequence_as(self.trace.result, [_concatenated(column) for column in columns])

    def batches(self, advance: Callable[[int], Any]) -> Iterator[Any]:
        for page in self._pages(most=1):
            outputs = self._run(page)
            with self._stream.hold():
                yield tf.nest.pack_sequence_as(self.trace.result, outputs)
            advance(1)

    def _pages(self, most: int) -> Iterator[Page]:
        # Each call offsets the seed generators, so that it draws new numbers and leaves training's RNG state alone.
        past = self._built.past
        offset = [past.predictions * _SEED_OFFSET % 2**31, 0]
        self._seed_values = [read(seed) + tf.constant(offset, read(seed).dtype) for seed in self._seeds]
        past.predictions += 1
        return one_pass(self._stream, self._built.hardware.team, Pace(), most)

    def _run(self, page: Page) -> list[np.ndarray]:
        with Backup(self._seeds + self._statistics):
            for seed, value in zip(self._seeds, self._seed_values, strict=True):
                seed.assign(value)
            outputs = self.blocks.run(page)
            self._seed_values = [read(seed) for seed in self._seeds]
        if self._warns_of_nan and any(output.dtype.kind in "fV" and np.isnan(output).any() for output in outputs):
            self._warns_of_nan = False
            warn(f"Some predictions are NaN. {embeddings.HINT}")
        return outputs


def _first_that_traces(
    built: Built, ways: list[Callable], stream: Stream, eager: bool
) -> tuple[Callable, first_trace.Trace]:
    errors = []
    for way in ways:
        try:
            return way, first_trace.run(built, functools.partial(built.call, way), stream, eager)
        except Exception as error:
            errors.append(error)
    if len(errors) > 1:
        errors[0].add_note(f"predict then gave the model a part of the batch, which raised: {errors[1]}")
    raise errors[0]


def _concatenated(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates, and empties the list as it goes, so that the result is never in memory twice."""
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(_UNEVEN)
    end = sum(map(len, parts))
    whole = np.empty((end, *parts[0].shape[1:]), parts[0].dtype)
    while parts:
        part = parts.pop()
        whole[end - len(part) : end] = part
        end -= len(part)
    return whole
