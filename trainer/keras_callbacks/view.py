"""A run as Keras's callbacks see it: one model with an optimizer, and logs under Keras's names."""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from trainer.backend import compile_internals
from trainer.backend.held_optimizers import held_parts
from trainer.backend.variables import Backup, raw
from trainer.callback import Run
from trainer.from_keras.compiled_model import CompiledModel
from trainer.messages import warn
from trainer.model.built import Built

_ABSENT = object()


class View:
    """The view of any module. A dict of models becomes one model, with each as an attribute named by its key."""

    steps_per_execution = 1
    uses_own_optimizer = False

    def __init__(self, built: Built) -> None:
        self.model = built.models.get("") or _Models(built.models)

    @contextlib.contextmanager
    def with_optimizer(self, run: Run) -> Iterator[None]:
        """Sets `model.optimizer` for a hook. A dict appears as `.optimizers`, like the parts of a `MultiOptimizer`."""
        if self.uses_own_optimizer:
            yield
            return
        optimizer = run.optimizer
        if isinstance(optimizer, Mapping):
            optimizer = types.SimpleNamespace(optimizers=list(optimizer.values()))
        attributes: Any = vars(self.model)  # Not setattr, which Keras tracks.
        own, attributes["optimizer"] = attributes.get("optimizer", _ABSENT), optimizer
        try:
            yield
        finally:
            attributes["optimizer"] = own
            if own is _ABSENT:
                del attributes["optimizer"]

    def logs(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Keras's logs from the Trainer's latest results. As in Keras, they omit the learning rate."""
        return {name: values[name] for name in sorted(values) if name.partition("/")[0] != "learning_rate"}

    def step_logs(self, values: Mapping[str, float]) -> dict[str, Any]:
        return self.logs(values)

    def saved_name(self, name: str) -> str:
        return name

    def present_name(self, saved: str) -> str:
        return saved

    def with_last_metrics(self, shown: bool) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def undoing_late_unfreezes(self) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def check_unchanged(self) -> None:
        pass

    def note_metrics(self, logs: Mapping[str, Any]) -> None:
        pass

    def show_last_metrics(self) -> None:
        pass


class _CompiledView(View):
    def __init__(self, built: Built, module: CompiledModel, learner: Any) -> None:
        super().__init__(built)
        self._built, self._module = built, module
        self._totals = list(map(raw, module.metrics.variables))  # Keras's own `assign` is several times slower.
        self._last_pass = Backup([])
        self._trackers = compile_internals.loss_trackers(self.model)
        self.steps_per_execution = self.model.steps_per_execution
        self._optimizers = held_parts(self.model)
        held = set(map(id, self._optimizers))
        self.uses_own_optimizer = all(id(member.template) in held for member in learner.optimizers.members)

    def logs(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Also rejoins a vector or matrix metric into one entry, and restores Keras's names."""
        logs = super().logs(values)
        for name, value in self._module.latest.items():
            if np.ndim(value):
                stable = self._module.names.stable(name)
                logs = {key: each for key, each in logs.items() if not key.startswith(f"{stable}/")}
                logs[stable] = np.asarray(value) if np.size(value) > 1 else float(np.ravel(value)[0])
        return dict(sorted((self._module.names.original(name), value) for name, value in logs.items()))

    def step_logs(self, values: Mapping[str, float]) -> dict[str, Any]:
        """Batch hooks get what a model's own `train_step` returned."""
        if not self._module.takes_own_steps:
            return self.logs(values)
        returned = self._module.step_logs[True].of_last_step()
        return {name: value.numpy() if value.shape.rank else float(value) for name, value in sorted(returned.items())}

    def saved_name(self, name: str) -> str:
        bare = name.removeprefix("val_")
        return name.removesuffix(bare) + self._module.names.stable(bare)

    def present_name(self, saved: str) -> str:
        bare = saved.removeprefix("val_")
        return saved.removesuffix(bare) + self._module.names.original(bare).removeprefix("model/")

    @contextlib.contextmanager
    def with_last_metrics(self, shown: bool) -> Iterator[None]:
        """Shows the last pass's metrics if `shown`. Always restores them, as a hook may call `model.evaluate`."""
        with Backup(self._totals):
            if shown:
                self.show_last_metrics()
            yield

    @contextlib.contextmanager
    def undoing_late_unfreezes(self) -> Iterator[None]:
        """Undoes a hook's unfreezing under a custom `train_step`, whose optimizers raise on unknown weights."""
        known = {id(weight) for each in self._optimizers for weight in compile_internals.trained_by(each)}
        if not known or not self._module.takes_own_steps:
            yield
            return
        known.update(map(id, self.model.trainable_weights))
        flags = self._built.trainable_flags()
        before = flags.get_state()
        yield
        if thawed := [weight.path for weight in self.model.trainable_weights if id(weight) not in known]:
            flags.set_state(before)
            warn(
                f"A Keras callback made {thawed[0]} trainable, but train_step's optimizer was built without it, so "
                "that has no effect, as under fit. Fit in two stages, and compile in between."
            )

    def check_unchanged(self) -> None:
        if compile_internals.loss_trackers(self.model)[0] is not self._trackers[0]:
            raise ValueError(
                "A Keras callback compiled the model again, but the run keeps the loss and the optimizer that it "
                "started with. Set `trainable` and `optimizer.learning_rate` with no compile, or fit in two stages."
            )

    def note_metrics(self, logs: Mapping[str, Any]) -> None:
        """Snapshots the metrics after a pass. The Trainer resets them at once; `model.fit` waits for the next epoch."""
        with Backup(self._totals):
            for tracker in self._trackers:
                if tracker.name in logs and not self._module.takes_own_steps:  # The Trainer's step keeps its own means.
                    raw(tracker.total).assign(logs[tracker.name])
                    raw(tracker.count).assign(1)
            self._last_pass = Backup(self._totals)

    def show_last_metrics(self) -> None:
        self._last_pass.restore()


class _Models(keras.Model):
    def __init__(self, models: dict[str, keras.Model]) -> None:
        super().__init__(name="models")
        self.models = dict(models)
        for key, model in models.items():
            if not hasattr(self, key):
                setattr(self, key, model)
        self.built = True


def view_of(built: Built, learner: Any) -> View:
    module = built.module
    return _CompiledView(built, module, learner) if isinstance(module, CompiledModel) else View(built)
