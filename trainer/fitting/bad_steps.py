"""Builds the error, and saves the batch, when a run stops at a bad step."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.callback import Run
from trainer.checks import divergence
from trainer.data.stream import OpenBatch
from trainer.fitting.learner import Learner
from trainer.fitting.stepper import Block
from trainer.inference.totals import Totals
from trainer.setup import Setup
from trainer.traced.columns import NO_NORM


class BadSteps:
    def __init__(self, run: Run, setup: Setup, learner: Learner) -> None:
        self._run, self._built, self._objective, self._learner = run, setup.built, setup.objective, learner
        self._allowed = setup.settings.max_bad_steps

    def loss(self, step: Block) -> float:
        sums = Totals(self._learner.layout.places)
        sums.add(step.records.sums)
        return sums.means().get("loss", math.nan)

    def error(self, step: Block, batches: Sequence[OpenBatch], bad_weight: str | None) -> FloatingPointError:
        """The error for a bad step. Roll the step back before calling this."""
        number = self._run.step + 1
        values = zip(self._learner.planner.reported_names, step.reported[-1].tolist(), strict=True)
        rates = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in values)
        what, is_spike = self._what(step)
        sentences = [f"{what} at step {number} ({rates})."]
        if bad_weight:
            sentences.append(f"The weight {bad_weight} was not finite before that step. {divergence.LOWER_THE_RATE}")
        elif not is_spike:
            sentences.append(self._cause(batches))
        name = f"diverged/step-{number}.npz"
        try:
            self._run.write_file(name, lambda path: np.savez(path, **_arrays(batches)))
            whose = "The chief's part of the" if self._built.hardware.workers > 1 else "The"
            sentences.append(f"{whose} step's batch is in {self._run.dir}/{name}.")
        except OSError as failure:
            sentences.append(f"The step's batch could not be written: {failure}")
        # If the rate is too high, skipping cannot help: every step would be bad.
        if not any(divergence.LOWER_THE_RATE in sentence for sentence in sentences):
            sentences.append(self._how_to_skip())
        return FloatingPointError(" ".join(sentences))

    def _how_to_skip(self) -> str:
        if self._allowed:
            return f"It is bad step {self._allowed + 1} in a row; a larger max_bad_steps would skip it too."
        return "With max_bad_steps=1 or more, the run skips such a step and goes on."

    def _what(self, step: Block) -> tuple[str, bool]:
        learner = self._learner
        sums, norms = step.records.sums.sum(0), step.records.norms[-1].tolist()
        turns = [(group, norm) for group, norm in zip(learner.optimizers.groups, norms, strict=True) if norm != NO_NORM]
        for group, _ in turns:
            total = sums[learner.layout.places[group.loss]].sum()
            if not math.isfinite(total):
                return f"The loss{f' {group.key!r}' if group.key else ''} is {total}", False
        for group, norm in turns:
            if learner.spikes and math.isfinite(norm) and learner.spikes.is_spike(group.key, norm):
                usual = float(learner.spikes.usual(group.key))
                return f"The gradient's norm is {norm:.3g}, over spike_factor times the usual {usual:.3g},", True
        return "The gradient is not finite", False

    def _cause(self, batches: Sequence[OpenBatch]) -> str:
        losses = [group.loss for group in self._learner.optimizers.groups]
        try:
            cause = divergence.explain(self._built, self._objective, losses, batches)
        except Exception as error:  # Code that only works inside a trace must not hide the error that matters.
            cause = f"Running the batch again, to find the cause, raised {type(error).__name__}."
        causes = self._built.hardware.team.gather(cause, "the cause of a bad step")  # A worker may see only its rows.
        return next((each for each in causes if not each.startswith(divergence.FOUND_NOTHING)), cause)


def _arrays(batches: Sequence[OpenBatch]) -> dict[str, Any]:
    """The batches as arrays named by path, such as "batch/0/image". Text is stored as bytes, to avoid pickling."""
    parts: dict[str, list[np.ndarray]] = {}
    for batch in batches:
        for path, leaf in keras.tree.flatten_with_path(batch.tensors):
            parts.setdefault("/".join(["batch", *map(str, path)]), []).append(_dense(leaf))
        if batch.row_numbers is not None:
            parts.setdefault("rows", []).append(batch.row_numbers)
    arrays = {}
    for name, pieces in parts.items():
        if len({piece.shape[1:] for piece in pieces}) == 1:
            arrays[name] = np.concatenate(pieces)
        else:
            arrays |= {f"{name}#{index}": piece for index, piece in enumerate(pieces)}
    return arrays


def _dense(leaf: Any) -> np.ndarray:
    if isinstance(leaf, tf.SparseTensor):
        leaf = tf.sparse.to_dense(tf.sparse.reorder(leaf))
    elif isinstance(leaf, tf.RaggedTensor):
        leaf = leaf.to_tensor()
    if leaf.dtype == tf.bfloat16:
        leaf = tf.cast(leaf, tf.float32)
    return np.atleast_1d(np.asarray(leaf.numpy(), bytes if leaf.dtype == tf.string else None))
