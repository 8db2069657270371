"""The out-of-memory error: what uses the memory, and which settings continue the same run with less."""

from collections.abc import Iterator

import tensorflow as tf

from trainer.fitting import memory
from trainer.fitting.parts import Parts
from trainer.model.built import Built
from trainer.report import Memory


class OutOfMemoryError(tf.errors.ResourceExhaustedError, MemoryError):
    """Can be caught as either TensorFlow's error or Python's."""

    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple:
        return type(self), (self.message,)


def explained(parts: Parts, ending: str, in_training: bool) -> OutOfMemoryError:
    """`ending` says where the run stopped, and what was saved."""
    sentences = [f"Out of memory on {parts.setup.built.hardware}.", ending]
    if not in_training:  # An estimate for the training step would mislead.
        return OutOfMemoryError(" ".join([*sentences, *_ways_out(parts, None)]))
    try:
        needs = memory.estimate(parts.setup, parts.learner, parts.feed.stream)
    except Exception:  # The estimate may run out of memory too, and must not hide the original error.
        needs = None
    if needs is not None:
        sentences.append(f"By its shapes, a training step takes {needs}.")
    return OutOfMemoryError(" ".join([*sentences, *_ways_out(parts, needs)]))


def while_setting_up(built: Built) -> OutOfMemoryError:
    """The error for the set-up, where there is no step to estimate and the optimizer's slots are the likely cause."""
    trained = sum(layer.trainable for layer in memory.layer_sizes(built))
    return OutOfMemoryError(
        f"Out of memory on {built.hardware} while the run was set up, so no step was taken. The optimizer keeps slots "
        f"for {trained:,} trained parameters, two for each under Adam. With several devices and shard_optimizer=True "
        "each replica keeps only its part of them, and a frozen layer needs none."
    )


def _ways_out(parts: Parts, needs: Memory | None) -> Iterator[str]:
    settings, replicas = parts.settings, parts.setup.built.hardware.replicas
    size = parts.feed.stream.batch_size or 0
    factor = next((factor for factor in range(2, size // replicas + 1) if size % factor == 0), None)
    if factor:
        yield _with_smaller_batches(parts, size // factor, factor)
        yield "A dataset that brings its own batches must be given that size."
    if needs is None:
        return
    if (needs.activations or 0) > needs.total / 3:
        yield "Wrapping the model's blocks in trainer.recomputed(...) would free most of the activations."
    if needs.slots > needs.total / 4 and not settings.shard_optimizer and not parts.setup.built.traits.takes_own_steps:
        devices = "" if replicas > 1 else "several devices and "
        yield f"With {devices}shard_optimizer=True each replica keeps only its part of the slots."


def _with_smaller_batches(parts: Parts, size: int, factor: int) -> str:
    """Advice for a smaller batch size, with each setting that counts batches multiplied by `factor`."""
    settings = parts.settings
    if parts.setup.built.traits.takes_own_steps:
        return f"Try batch_size={size}. That changes the run, as a model with its own train_step cannot accumulate."
    smaller = f"batch_size={size} and accumulate={settings.accumulate * factor}"
    if settings.overfit_batches:
        return f"Start again in a new run_dir with {smaller}, and overfit_batches={settings.overfit_batches * factor}."
    limit = f", and validation_steps={settings.validation_steps * factor}" if settings.validation_steps else ""
    return f"The same run goes on with {smaller}{limit}, or with still smaller batches and more of them."
