"""Calls Keras's hooks, in Keras's order, from the Trainer's."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import keras
import numpy as np

from trainer.backend import callback_internals, compile_internals, seeds
from trainer.backend.held_optimizers import held_parts
from trainer.callback import LoopCallback, Run
from trainer.checks.hooks import plain_attributes
from trainer.keras_callbacks import early, stock
from trainer.keras_callbacks.group import CallbackGroup
from trainer.keras_callbacks.view import view_of
from trainer.messages import warn
from trainer.model.built import Built

_NEVER = sys.maxsize


@attrs.define
class _Position:
    """Which hooks have been called, so that a resumed run calls each once."""

    first_epoch: int
    """Keras's number for the run's epoch 0."""
    epoch: int | None = None
    """The run's epoch that has begun and not yet ended."""
    epoch_start: int = 0
    """The step at which it began."""
    batch: int | None = None
    """The batch that has begun and not yet ended, counted from the epoch's start."""
    bad_loss: float | None = None


class KerasCallbacks(LoopCallback):
    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        initial_epoch: int = 0,
        validation_freq: int | Sequence[int] = 1,
        params: dict[str, Any] | None = None,
        own_evaluate: Callable[..., dict[str, Any]] | None = None,
    ) -> None:
        """The arguments are those of `Model.fit`. `params` override those derived from the Trainer's settings.

        `own_evaluate(callbacks=...)` validates in place of the Trainer, and returns Keras's logs.
        """
        self.callbacks = list(callbacks)
        self._initial_epoch, self._validation_freq, self._given_params = initial_epoch, validation_freq, params or {}
        self._own_evaluate, self.every = own_evaluate, _NEVER
        self._wrappers: list[stock.Wrapper] = []
        self._begun_epoch: early.BegunEpoch | None = None
        self.was_paused = False

    def begin_before_tracing(self, model: keras.Model, begins_epoch: bool, seed: int | None) -> None:
        """Calls `on_train_begin`, and with `begins_epoch` begins the first epoch and batch, as `fit` would."""
        self._wrap(model)
        if model.built or compile_internals.strategy_of(model) is None:  # Under a strategy, `fit` builds it first.
            callbacks = early.begin_training(self._wrappers, model, self._given_params)
            if begins_epoch and early.knows_first_epoch(self._wrappers):
                self._begun_epoch = early.begin_epoch(callbacks, model, self._initial_epoch, seed)

    def _wrap(self, model: keras.Model) -> None:
        histories = [each for each in self.callbacks if isinstance(each, keras.callbacks.History)]
        self.history = histories[-1] if histories else keras.callbacks.History()
        self._wrappers = list(map(stock.wrapped, self.callbacks if histories else [*self.callbacks, self.history]))
        model.history, model.stop_training = self.history, False

    def attach(self, built: Built, learner: Any) -> None:
        self._built, self._learner, self._view = built, learner, view_of(built, learner)
        self._position, self.every = _Position(self._initial_epoch), _NEVER
        self._epoch_logs: dict[str, Any] | None = None  # From validation until the epoch's end.
        if not self._wrappers:
            self._wrap(self._view.model)
        self._group, self._wrappers = CallbackGroup(self._wrappers, self._view, learner), []

    def own_members(self) -> list[str]:
        return [type(each).__name__ for each in self.callbacks if stock.own_hooks(each)]

    def get_state(self) -> dict[str, Any]:
        return {"place": attrs.asdict(self._position)} | self._group.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._position = _Position(**state["place"])
        self._set_batch(self._position.batch)
        self._group.set_state(state)

    def check_parent(self, state: dict[str, Any] | None) -> None:
        first = state["place"]["first_epoch"] if state else 0
        if self._given_params and first != self._initial_epoch:
            raise ValueError(
                "A branch counts on from its parent's epochs, and `epochs` includes those. So give it the parent's "
                f"initial_epoch={first}, and not {self._initial_epoch}."
            )

    def on_start(self, run: Run) -> None:
        model, length = self._view.model, self._learner.length
        epochs = length.max_epochs or math.ceil((length.steps or 1) / (length.epoch_steps or math.inf)) or 1
        verbose = int(run.settings["trainer"]["progress"])
        self.params = {"verbose": verbose, "epochs": epochs, "steps": length.epoch_steps} | self._given_params
        if self._own_evaluate:  # So that the Trainer's own callbacks can monitor these names.
            run.names += [f"val_{name}" for name in run.names if name not in self._learner.planner.reported_names]
        if not model.compiled:
            stock.choose_modes(self.callbacks, self._built.metrics)
        self._group.epoch = max(run.epoch - 1, 0) if self._position.epoch is None else self._position.epoch
        self._traced_constants = self._constants() if run.step == 0 else {}
        self._group.begin(run, self.params)
        self._last_logs = {name: column[-1] for name, column in self.history.history.items() if column and run.step}
        self._follow_backup(run)

    def _follow_backup(self, run: Run) -> None:
        """Adopts the epoch that `BackupAndRestore` may just have restored."""
        epoch = callback_internals.restored_epoch(self._view.model)
        if epoch:
            self._position.first_epoch = epoch
            self._built.traits.begin_run(resumes=False)
            if epoch >= self.params["epochs"]:
                run.stop()

    def is_due_before_steps(self, run: Run) -> bool:
        self._group.rates.apply()
        position = self._position
        begins_batch = position.batch is None and bool(self._group.batch_listeners["train"])
        if position.epoch is not None and begins_batch and not self._group.has_batch_begin_hook():
            self._set_batch(run.step - position.epoch_start)  # Saves a hook call at each step.
            return False
        return position.epoch is None or begins_batch

    def before_steps(self, run: Run) -> None:
        position, begun = self._position, self._begun_epoch if run.step == 0 else None
        called = begun.callbacks if begun else []
        if position.epoch is None:
            position.epoch, position.epoch_start, self._group.epoch = run.epoch, run.step, run.epoch
            if begun:
                with self._group.calling_any(run):
                    begun.rates.restore()
            self._group.call(run, "on_epoch_begin", position.first_epoch + run.epoch, {}, but_not=called)
        # Keras reads `stop_training` only after a batch, so one more step is due.
        if self._group.batch_listeners["train"] or self._view.model.stop_training:
            self._set_batch(run.step - position.epoch_start)
            self._group.call_for_batch(run, "train", "begin", run.step - position.epoch_start, {}, but_not=called)
        self._view.check_unchanged()
        if run.step == 0 and self._learner.mode != "eager":
            self._warn_of_missed_changes()

    def _constants(self) -> dict[str, str]:
        owners = [*self._built.layers, *held_parts(self._view.model)]
        return {
            f"{each.name}.{name}": repr(value)
            for each in owners
            for name, value in (plain_attributes(type(each)) | plain_attributes(each)).items()
        }

    def _warn_of_missed_changes(self) -> None:
        """Warns of hooks that changed a constant after the trace. `model.fit` traces later, and would see that."""
        now = self._constants()
        if changed := [name for name, value in self._traced_constants.items() if now.get(name) != value]:
            warn(
                f"A Keras callback set {changed[0]} before the first step, but the step was already traced and does "
                "not see it. Set it before training, or make it a variable."
            )

    def on_step(self, run: Run) -> None:
        """Calls the batch-end hooks. Also used at an epoch's end, for a short last `steps_per_execution` group."""
        batch = self._position.batch
        if batch is not None:
            self._set_batch(None)
            last = batch + self._view.steps_per_execution - 1
            self._group.call_for_batch(
                run, "train", "end", last, self._with_bad_loss(self._view.step_logs(run.metrics))
            )
            if self._view.model.stop_training:
                run.stop()

    def stops_at_bad_step(self, run: Run, loss: float) -> bool:
        is_spike = math.isfinite(loss) and run.settings["trainer"]["spike_factor"]
        if is_spike or not self._group.terminators:
            return False
        self._position.bad_loss = math.nan if math.isfinite(loss) else loss
        return True

    def validate(self, run: Run, evaluate: Callable[..., dict[str, float]]) -> dict[str, float]:
        ends_epoch = self._ends_epoch(run)
        results: dict[str, float] = {}
        logs = self._training_logs(run) if ends_epoch else {}
        splits = tuple(f"{split}_" for split in run.settings["trainer"]["validate_on"])
        if self._is_validated(run) and (self._own_evaluate or any(name.startswith(splits) for name in run.names)):
            results, test_logs = self._evaluated_by_model(run) if self._own_evaluate else self._validated(run, evaluate)
            logs |= {name: value for name, value in results.items() if not name.startswith("val_")}
            logs |= {f"val_{name}": value for name, value in test_logs.items()}
        self._epoch_logs = logs if ends_epoch else None
        return results

    def on_validation(self, run: Run) -> None:
        """Calls Keras's `on_epoch_end` here if it is due, while the model still has the validated weights."""
        if self._epoch_logs is not None:
            if (tested := _of_validation(self._epoch_logs)) and not self._own_evaluate:
                self._view.note_metrics(tested)  # The metrics now hold the validation pass.
            for name, value in self._end_epoch(run, self._epoch_logs).items():
                if name not in run.names and name != "step" and name.isprintable():
                    run.log(name, value)

    def on_epoch_end(self, run: Run) -> None:
        if self._ends_epoch(run):
            self._end_epoch(run, self._training_logs(run))

    def on_end(self, run: Run) -> None:
        self.was_paused = not (run.stopped or self._learner.length.reached(run.step, run.epoch))
        self.on_epoch_end(run)
        self._view.show_last_metrics()
        self._group.call(run, "on_train_end", self._last_logs)

    def on_close(self, run: Run, error: BaseException | None) -> None:
        self._group.close()
        del self._built, self._learner, self._view, self._group  # The Trainer outlives the run.

    def _set_batch(self, batch: int | None) -> None:
        """Records the open batch, and sets `every` so that `on_step` is next due when that batch ends."""
        self._position.batch = batch
        self.every = _NEVER if batch is None else self._position.epoch_start + batch + self._view.steps_per_execution

    def _ends_epoch(self, run: Run) -> bool:
        epoch = self._position.epoch
        is_last_step = run.stopped or self._learner.length.reached(run.step, run.epoch)
        return epoch is not None and (run.epoch > epoch or is_last_step)

    def _is_validated(self, run: Run) -> bool:
        number = self._position.first_epoch + (run.epoch if self._position.epoch is None else self._position.epoch) + 1
        frequency = self._validation_freq
        return number % frequency == 0 if isinstance(frequency, int) else number in frequency

    def _training_logs(self, run: Run) -> dict[str, Any]:
        logs = self._with_bad_loss(self._view.logs(run.metrics))
        self._view.note_metrics(logs)
        self.on_step(run)
        if self._position.bad_loss is not None:
            for callback in self._group.terminators:
                if callback not in self._group.batch_listeners["train"]:
                    callback.on_train_batch_end(run.step - self._position.epoch_start - 1, logs=dict(logs))
        return logs

    def _with_bad_loss(self, logs: dict[str, Any]) -> dict[str, Any]:
        return logs if self._position.bad_loss is None else logs | {"loss": self._position.bad_loss}

    def _validated(self, run: Run, evaluate: Callable[..., dict[str, float]]) -> tuple[dict[str, float], dict]:
        """Returns the Trainer's validation results, and Keras's logs for the "val" split."""
        model, group = self._view.model, self._view.steps_per_execution
        unfinished: list[tuple[int, dict[str, Any]]] = []

        def each_batch(index: int, run_batch: Callable[[], dict[str, float]]) -> bool:
            first = index - index % group
            if index == first:
                self._group.call_for_batch(run, "test", "begin", first, {})
            unfinished[:] = [(first + group - 1, self._view.logs(run_batch()))]
            if index == first + group - 1:
                self._group.call_for_batch(run, "test", "end", *unfinished.pop())
            return bool(unfinished) or not model.stop_evaluating

        model.stop_evaluating = False
        self._group.call(run, "on_test_begin", {})
        results = evaluate(each_batch if self._group.batch_listeners["test"] else None)
        if unfinished:
            self._group.call_for_batch(run, "test", "end", *unfinished.pop())
        logs = self._view.logs(_of_validation(results))
        self._group.call(run, "on_test_end", dict(logs))
        return results, logs

    def _evaluated_by_model(self, run: Run) -> tuple[dict[str, float], dict]:
        """As `_validated`, but Keras's own loop runs, and calls the test hooks."""
        assert self._own_evaluate is not None
        with (
            seeds.temporarily_seeded(self._built.past.seed, run.step),
            self._group.calling_any(run),
            self._view.with_last_metrics(False),
        ):
            logs = self._own_evaluate(callbacks=keras.callbacks.CallbackList(self._group.callbacks))
            self._view.note_metrics({})
        scalars = {name: value for name, value in logs.items() if _is_scalar(value)}
        return {self._view.saved_name(f"val_{name}"): float(value) for name, value in scalars.items()}, logs

    def _end_epoch(self, run: Run, logs: dict[str, Any]) -> dict[str, float]:
        """Returns the numbers that the callbacks have added to the logs."""
        position, logs = self._position, dict(sorted(logs.items()))
        given, number = set(logs), position.first_epoch + (position.epoch or 0)
        self._group.call(run, "on_epoch_end", number, logs)
        position.epoch, self._epoch_logs, self._last_logs = None, None, logs
        is_cut_short = position.first_epoch != self._initial_epoch and number + 1 >= self.params["epochs"]
        if self._view.model.stop_training or is_cut_short:
            run.stop()
        added = {name: value for name, value in logs.items() if name not in given}
        return {name: float(value) for name, value in added.items() if isinstance(value, numbers.Real)}


def _of_validation(values: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("val_"): value for name, value in values.items() if name.startswith("val_")}


def _is_scalar(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf"
