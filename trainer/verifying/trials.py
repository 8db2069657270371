"""Short runs with the user's settings, each on a new module, and where two of them differ."""

import collections
import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from trainer.backend import devices
from trainer.callback import Callback, Run
from trainer.fitting import fit
from trainer.inference.verbs import Inference
from trainer.model import built
from trainer.module import Module
from trainer.settings import Settings

_STEPS, _EPOCH_STEPS, _ROW_STEPS, _VALIDATION_BATCHES = 8, 4, 2, 2


@attrs.define(eq=False)
class Outcome:
    module: Module
    first_weights: list[np.ndarray] = attrs.Factory(list)
    weights: list[np.ndarray] = attrs.Factory(list)
    paths: list[str] = attrs.Factory(list)
    """The weights' paths."""
    values: dict[tuple[int, str], float] = attrs.Factory(dict)
    """By step and name, in the order in which they were logged."""
    first_step: int = 0
    steps: int = 0

    def starts_like(self, other: "Outcome") -> bool:
        return list(map(_bits, self.first_weights)) == list(map(_bits, other.first_weights))

    def difference(self, other: "Outcome", tolerance: float = 0) -> str | None:
        """Describes the first difference in the values both logged. `tolerance` is relative to each name's maximum."""
        largest: dict[str, float] = collections.defaultdict(float)
        for (_, name), value in self.values.items():
            largest[name] = max(largest[name], abs(value))
        for (step, name), ours in self.values.items():
            theirs = other.values.get((step, name), ours)
            if not np.isclose(theirs, ours, rtol=0, atol=tolerance * max(largest[name], 0.01), equal_nan=True):
                return f"{name} at step {step} is {ours:.8g} in one and {theirs:.8g} in the other"
        if self.steps != other.steps:
            return f"one ends after step {self.steps} and the other after step {other.steps}"
        if tolerance:  # Skip the weights: Adam turns rounding error in a zero gradient into a full-size update.
            return None
        for path, weight, other_weight in zip(self.paths, self.weights, other.weights, strict=False):
            if _bits(weight) != _bits(other_weight):
                return f"they end with different values of {path}"
        return None


def _bits(weight: np.ndarray) -> bytes:
    return np.asarray(weight).tobytes()


class _Stopped(Exception):
    """Raised to interrupt a trial run, as any error would."""


class _Stopper(Callback):
    def __init__(self, step: int) -> None:
        self.every = step

    def on_step(self, run: Run) -> None:
        raise _Stopped


class _Recorder(Callback):
    """Records a trial's `Outcome`. It runs before the user's callbacks."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def on_start(self, run: Run) -> None:
        self._outcome.first_step = run.step
        self._outcome.first_weights = [weight.numpy() for weight in run.weights]

    def on_log(self, run: Run, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name in run.names or name.startswith("gradient_norm"):  # Other values may depend on timing.
                self._outcome.values[step, name] = value

    def on_end(self, run: Run) -> None:
        self._outcome.weights = [weight.numpy() for weight in run.weights]
        self._outcome.paths = [weight.path for weight in run.weights]
        self._outcome.steps = run.step


class Trials:
    def __init__(self, settings: Settings, make_module: Callable[[], Module], folder: str) -> None:
        self.settings = _shortened(settings)
        self._make_module, self._folder = make_module, folder

    def run(self, name: str, stop_after: int | None = None, **changes: Any) -> Outcome:
        """Runs one trial. A second run with the same `name` resumes the first."""
        settings = self.settings.changed(**changes)
        outcome = Outcome(self.new_module())
        ours: list[Callback] = [_Recorder(outcome)]
        if stop_after:
            ours.append(_Stopper(stop_after))
        callbacks = copy.deepcopy(settings.callbacks)
        for callback in callbacks:
            if callback.every:
                callback.every = min(callback.every, _EPOCH_STEPS)
        path = os.path.join(self._folder, name)
        settings = settings.changed(callbacks=[*ours, *callbacks], run_dir=path)
        with contextlib.suppress(_Stopped):
            fit.fit(settings, outcome.module, hardware_of(settings), path, is_trial=True)
        return outcome

    def restore(self, name: str) -> None:
        reader = Inference(self.settings, hardware_of(self.settings), os.path.join(self._folder, name))
        reader.restore(self.new_module(), None)

    def new_module(self) -> Module:
        module = self._make_module()
        if built.past_of(module) is not None:
            raise ValueError("make_module returned a module that is already built. Have it make a new one each time.")
        return module


def hardware_of(settings: Settings) -> devices.Hardware:
    return devices.find(settings.accelerator, settings.devices, settings.strategy)


def _shortened(settings: Settings) -> Settings:
    """The settings for a short trial. `max_epochs` stays, as a schedule by epochs may have no rate beyond it."""
    return settings.changed(
        seed=settings.seed or 0,
        max_steps=min(settings.max_steps or _STEPS, _STEPS),
        max_time=None,
        steps_per_epoch=min(settings.steps_per_epoch or _EPOCH_STEPS, _EPOCH_STEPS),
        validate_every=_ROW_STEPS,
        validation_steps=min(settings.validation_steps or _VALIDATION_BATCHES, _VALIDATION_BATCHES),
        log_every=1,
        checkpoint_every=_STEPS,
        run_dir=None,
        progress=False,
    )
