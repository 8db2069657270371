"""Callbacks that act on one value of the history."""

import math
import re
import warnings
from typing import Any

import attrs
import tensorflow as tf
from attrs import validators

from callbacks.keras_names import explained
from trainer import Callback, Run, TrainerWarning

_LOWER = {"loss", "error", "err", "mse", "rmse", "mae", "mape", "msle", "nll", "perplexity", "ppl", "crossentropy"}
_HIGHER = {"accuracy", "acc", "auc", "auroc", "precision", "recall", "f1", "iou", "miou", "dice", "r2", "bleu"}


def _mode(value: str | None) -> str | None:
    return None if value in (None, "auto") else str(value).lower()


@attrs.define(eq=False, slots=False)
class Monitor(Callback):
    """The base of callbacks that follow the best value of one column of the history."""

    monitor: str = "val_loss"
    mode: str | None = attrs.field(
        default=None,
        kw_only=True,
        converter=_mode,
        validator=validators.in_([None, "min", "max"]),
    )
    min_delta: float = attrs.field(default=0.0, kw_only=True, converter=float, validator=validators.ge(0))
    _state: dict[str, Any] = attrs.field(init=False, repr=False, factory=dict)
    _resumed: bool = attrs.field(init=False, repr=False, default=False)
    _sign: int = attrs.field(init=False, repr=False, default=1)
    """1 where lower is better, and -1 where higher is."""

    def on_start(self, run: Run) -> None:
        if self.monitor not in run.names and not self._may_be_logged(run):
            raise self._unknown_name(run.names)
        self._sign = self._direction()
        earlier = self._state if self._resumed else {}  # One instance may serve several runs.
        self._resumed = False
        if not earlier or (earlier["watches"] != [self.monitor, self._sign] and not run.already_finished):
            self._state = {"watches": [self.monitor, self._sign], "best": None, "waited": 0}
            self._start_counting(run, earlier)

    def _start_counting(self, run: Run, earlier: dict[str, Any]) -> None:
        """Called when this monitor has no best yet. `earlier` is the state from another monitor, or empty."""

    def _may_be_logged(self, run: Run) -> bool:
        """Whether a callback before this one could add a name to the row. None of this package's does but `Lambda`."""
        for callback in run.callbacks:
            if callback is self:
                break
            module = getattr(callback.on_validation, "__module__", None) or ""
            if module.partition(".")[0] not in ("trainer", "callbacks"):
                return True
        return False

    def _unknown_name(self, names: list[str]) -> ValueError:
        return ValueError(
            f"{type(self).__name__} monitors {self.monitor!r}, but this run reports only {', '.join(names)}. "
            "A callback that gives a value to run.log must stand before those that watch it."
        )

    def _direction(self) -> int:
        if self.mode is not None:
            return 1 if self.mode == "min" else -1
        if self.monitor.lower().endswith("_loss"):  # Such as "dice_loss".
            return 1
        words = set(re.split(r"[^a-z0-9]+", self.monitor.lower()))
        is_lower, is_higher = bool(words & _LOWER), bool(words & _HIGHER)
        if is_lower == is_higher:
            raise ValueError(
                f'{type(self).__name__} cannot tell which way {self.monitor!r} improves. Give mode="min" or mode="max".'
            )
        return 1 if is_lower else -1

    def _value(self, run: Run) -> float | None:
        """The monitored value in the row that has just ended, or None if this row lacks it."""
        if self.monitor in run.metrics:
            return run.metrics[self.monitor]
        if self.monitor in run.names or self.monitor in run.history.history:
            return None
        raise self._unknown_name(list(run.metrics))

    def _beats(self, value: float, best: float | None) -> bool:
        """NaN is never an improvement."""
        return self._sign * value < (math.inf if best is None else self._sign * best - self.min_delta)

    def _improved(self, run: Run) -> bool:
        value = self._value(run)
        if value is None:
            return False
        if self._beats(value, self._state["best"]):
            self._state |= {"best": value, "waited": 0}
            return True
        self._state["waited"] += 1
        return False

    def get_state(self) -> dict[str, Any]:
        return dict(self._state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._state, self._resumed = dict(state), True

    def fits_state(self, state: dict[str, Any]) -> bool:
        return state["watches"][0] == self.monitor


@explained
@attrs.define(eq=False, slots=False)
class EarlyStopping(Monitor):
    """Stops at the `patience`-th validation in a row that does not beat the best by more than `min_delta`.

    Example: `EarlyStopping("val_loss", patience=3, restore_best_weights=True)`
    """

    patience: int = Callback.count_field(3)
    restore_best_weights: bool = attrs.field(default=False, kw_only=True)
    _restored: bool = attrs.field(init=False, repr=False, default=False)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        self._restored = False
        if self.restore_best_weights and self._state["best"] is not None and not self._state.get("weights"):
            message = (
                "EarlyStopping had no restore_best_weights at this run's best validation so far, so those weights were "
                "not kept. Unless a later one is better, the final model has the last weights."
            )
            warnings.warn(message, TrainerWarning, stacklevel=2)

    def on_validation(self, run: Run) -> None:
        if self._improved(run):
            weights = run.weights if self.restore_best_weights else []
            with tf.device("CPU:0"):  # Tensors and not NumPy, which cannot save bfloat16.
                self._state["weights"] = [tf.identity(weight.value) for weight in weights]
        elif self._state["waited"] >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        self.restore_weights(run)

    def restore_weights(self, run: Run) -> None:
        """Restores the best weights, if asked for. Only the first call does anything."""
        if self.restore_best_weights and not self._restored and self._state.get("weights"):
            self._restored = True
            for weight, best in zip(run.weights, self._state["weights"], strict=True):
                weight.assign(best)


@explained
@attrs.define(eq=False, slots=False)
class ReduceOnPlateau(Monitor):
    """Multiplies the schedule by `factor` at the `patience`-th validation in a row with no improvement.

    It then waits for `cooldown` validations. No cut takes the rate of any group of weights below `min_rate`.

    Example: `ReduceOnPlateau("val_loss", patience=2, factor=0.5, min_rate=1e-5)`
    """

    patience: int = Callback.count_field(3)
    factor: float = attrs.field(default=0.1, converter=float, validator=[validators.gt(0), validators.lt(1)])
    min_rate: float = attrs.field(default=0.0, kw_only=True, converter=float, validator=validators.ge(0))
    cooldown: int = Callback.count_field(0, least=0, kw_only=True)

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        run.min_rate = max(run.min_rate, self.min_rate)  # Also floors lower-rate groups and a decaying schedule.

    def on_validation(self, run: Run) -> None:
        self._improved(run)
        if self._state.get("cooling"):
            self._state |= {"cooling": self._state["cooling"] - 1, "waited": 0}
        elif self._state["waited"] >= self.patience:
            rate = max(value for name, value in run.metrics.items() if name.partition("/")[0] == "learning_rate")
            floor = self.min_rate / rate if rate else 0
            run.rate_scale *= min(max(self.factor, floor), 1)
            self._state |= {"cooling": self.cooldown, "waited": 0}
