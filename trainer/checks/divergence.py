"""Finds the cause of a bad step: the rows at fault, and whether the input or which layer first went wrong.

It runs the step's batches again, eagerly, on the state from before the step.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import patching, variables
from trainer.data import OpenBatch
from trainer.data.stream import rows
from trainer.model.built import Built
from trainer.traced import embeddings
from trainer.traced.objective import Objective
from trainer.traced.shares import cut

_MOST_TRIALS, _MOST_NAMED, _HUGE = 40, 8, 1e6
LOWER_THE_RATE = (
    "Lower the rate, or set clip_norm. The harm is already in the weights, so use a new run_dir, and start again or "
    "give an earlier checkpoint as start_from."
)
FOUND_NOTHING = "Its batch gives finite values when it is run again by itself."


class Fault(NamedTuple):
    what: str
    """Such as "the input batch[0] holds nan"."""
    rows: list[int]
    advice: str


def explain(built: Built, objective: Objective, losses: Sequence[str], batches: Sequence[OpenBatch]) -> str:
    """The sentences of the error message that name the cause and give advice."""
    search = _Search(built, objective, losses)
    before = 0  # The rows of the step's earlier batches.
    for batch in batches:
        size = int(rows(batch.tensors))
        fault = search.fault(batch.tensors)
        if fault is not None:
            return f"{fault.what}{_where(fault.rows, size, before, batch.row_numbers)}. {fault.advice}"
        before += size
    advice = LOWER_THE_RATE if search.has_blown_up() else "Look for an overflow in float16, or in the update."
    return f"{FOUND_NOTHING} {advice}"


def _where(at_fault: list[int], size: int, before: int, row_numbers: np.ndarray | None) -> str:
    if not at_fault:
        return ""
    if len(at_fault) == size > 1:
        return ", in every row"
    if row_numbers is None:
        numbers, owner = [before + row for row in at_fault], "the batch"
    else:
        numbers, owner = sorted(row_numbers[at_fault].tolist()), "data('train')"
    listed = ", ".join(map(str, numbers[:_MOST_NAMED])) + (" and more" if len(numbers) > _MOST_NAMED else "")
    return f", in row{'s' if len(numbers) > 1 else ''} {listed} of {owner}"


class _Search:
    def __init__(self, built: Built, objective: Objective, losses: Sequence[str]) -> None:
        self._built, self._objective, self._losses = built, objective, losses
        self._largest = 0.0  # The largest magnitude seen in a layer's output.

    def has_blown_up(self) -> bool:
        weights = [variables.read(weight) for weight in self._built.weights if weight.trainable]
        return any(not _largest(weight) < _HUGE for weight in weights)

    def fault(self, batch: Any) -> Fault | None:
        size = int(rows(batch))
        for path, leaf in keras.tree.flatten_with_path(batch):
            if not _is_finite(leaf):
                name = "batch" + "".join(f"[{key!r}]" for key in path)
                advice = "Mend or drop those rows."
                return Fault(f"The input {name} is not finite", _bad_rows(leaf, size), advice)
        fault = self._try(batch)
        if fault is None:
            return None
        if self.has_blown_up():
            return fault._replace(advice=f"The weights have grown past {_HUGE:g}. {LOWER_THE_RATE}")
        if size > 1 and len(fault.rows) in (0, size):
            fault = fault._replace(rows=self._rows_by_halving(batch, size) or fault.rows)
        if len(fault.rows) == size and self._largest > _HUGE:
            return fault._replace(advice=f"Values in the model reach {self._largest:.0e}. {LOWER_THE_RATE}")
        return fault

    def _try(self, batch: Any) -> Fault | None:
        size = int(rows(batch))
        faults: list[Fault] = []
        weights = [variables.raw(weight) for weight in self._built.weights if weight.trainable]
        with variables.Backup(self._built.variables().values()), self._watching_layers(faults, size):
            try:
                with tf.GradientTape() as tape:
                    sums = self._objective.sums(batch, True)
                    total = tf.add_n([term.total for name in self._losses for term in sums[name]])
                gradients = [gradient for gradient in tape.gradient(total, weights) if gradient is not None]
            except tf.errors.InvalidArgumentError as error:  # A CPU's own kernels check what XLA's do not.
                reason = error.message.rpartition("}} ")[2].partition(" [Op:")[0].partition("  Label values")[0]
                advice = "Under Weighted too, a label must be a valid class: set those of masked rows to 0."
                return Fault(f"A label or an index is out of range ({reason.strip()[:160]})", [], advice)
        if _is_finite(total) and all(map(_is_finite, gradients)):
            return None
        if faults:
            return faults[0]
        if not _is_finite(total):
            advice = "Look in loss() for a log of 0, a division by 0 or an exp that overflows."
            return Fault(
                "The inputs and the layers' outputs are finite, but loss() makes a value that is not", [], advice
            )
        advice = (
            "Look for a root or a norm of 0. A weight of 0 or a tf.where hides a NaN from the loss but not from its "
            "gradient, so make the masked values harmless first."
        )
        return Fault("The loss is finite, but its gradient is not", [], advice)

    def _rows_by_halving(self, batch: Any, size: int) -> list[int]:
        """Bisects for the rows that fail alone. Returns all rows if every part that was tried has failed."""
        found, spans, trials, passed = [], [(0, size)], 0, False
        while spans and trials < _MOST_TRIALS:
            start, stop = spans.pop()
            middle = (start + stop) // 2
            for first, end in ((middle, stop), (start, middle)):
                trials += 1
                try:
                    fails = self._try(cut(batch, first, end)) is not None
                except ValueError:  # The model has a fixed batch size.
                    return []
                if not fails:
                    passed = True
                elif end - first == 1:
                    found.append(first)
                else:
                    spans.append((first, end))
        return sorted(found) if passed else list(range(size))

    @contextlib.contextmanager
    def _watching_layers(self, faults: list[Fault], size: int) -> Iterator[None]:
        """Records non-finite layer outputs. Inner layers return first, so the first fault names the origin."""

        def on_call(layer: Any, call: Callable, *arguments: Any, **options: Any) -> Any:
            outputs = call(*arguments, **options)
            for output in tf.nest.flatten(outputs):
                if _is_finite(output):
                    self._largest = max(self._largest, _largest(output))
                else:
                    what = f"The inputs are finite, and the first layer whose output is not is {layer.name}"
                    advice = "Look there for a log of 0, a division by 0 or an overflow."
                    faults.append(Fault(what, _bad_rows(output, size), advice))
            return outputs

        with contextlib.ExitStack() as stack:
            stack.enter_context(embeddings.checked(self._built.layers))
            for layer in self._built.layers:
                stack.enter_context(patching.wrapped(layer, "call", functools.partial(on_call, layer)))
            yield


def _floats(value: Any) -> np.ndarray:
    """The value's elements as a float array. Empty unless it is an eager float tensor."""
    while isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices):
        value = value.values
    if not isinstance(value, tf.Tensor) or tf.is_symbolic_tensor(value) or not value.dtype.is_floating:
        return np.zeros(0)
    return value.numpy().astype(np.float64 if value.dtype == tf.float64 else np.float32)


def _is_finite(value: Any) -> bool:
    return bool(np.isfinite(_floats(value)).all())


def _largest(value: Any) -> float:
    return float(np.abs(_floats(value)).max(initial=0))


def _bad_rows(value: Any, size: int) -> list[int]:
    if value.shape.rank == 0 or int(rows(value)) != size:
        return []
    return [row for row in range(size) if not _is_finite(cut(value, row, row + 1))]
