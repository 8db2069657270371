"""The metrics that `model.fit` would report. Each class has the part of `keras.Metric` that the Trainer uses."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import compile_internals
from trainer.backend.subclassing import overrides
from trainer.backend.variables import read, unique, zeros
from trainer.from_keras.names import Names
from trainer.traits import FullNames


class _Metrics:
    def __init__(self, model: keras.Model, names: Names, latest: dict[str, Any]) -> None:
        """`latest` is a shared dict that each call of `result` fills with its values, under Keras's names."""
        self._model, self._names, self._latest = model, names, latest

    @property
    def variables(self) -> list[Any]:
        return unique(variable for metric in self._model.metrics for variable in metric.variables)

    def reset_state(self) -> None:
        self._model.reset_metrics()

    def _named(self, results: dict[str, Any]) -> FullNames:
        self._latest.clear()
        self._latest.update(results)
        return FullNames({self._names.stable(name): value for name, value in results.items()})


class ModelMetrics(_Metrics):
    """All of a model's metrics as one. The set is known only after the first batch."""

    def reported(self) -> list[keras.Metric]:
        """The metrics to report. Keras's per-output loss trackers are updated only under a custom `compute_loss`."""
        compiled_loss = compile_internals.compiled_loss(self._model)
        has_own_loss = overrides(self._model, "compute_loss", keras.Model)
        idle = [] if compiled_loss is None or has_own_loss else compiled_loss.metrics
        return [metric for metric in self._model.metrics if metric.name != "loss" and metric not in idle]

    def update_state(self, x: Any, y: Any, y_pred: Any, sample_weight: Any) -> None:
        self._model.compute_metrics(x, y, y_pred, sample_weight=sample_weight)

    def result(self) -> FullNames:
        return self._named(_flat({metric.name: metric.result() for metric in self.reported()}))


class StepLogs(_Metrics):
    """What a model's own `train_step` or `test_step` returns. Variables hold it, so that checkpoints do too."""

    def __init__(self, model: keras.Model, names: Names, latest: dict[str, Any]) -> None:
        super().__init__(model, names, latest)
        self._last: dict[str, tf.Variable] = {}

    @property
    def last_values(self) -> list[tf.Variable]:
        return list(self._last.values())

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self.last_values]

    def update_state(self, logs: Any) -> None:
        if not isinstance(logs, Mapping | None):
            raise TypeError(f'train_step and test_step must return a dict, such as {{"loss": loss}}; got {logs!r}.')
        for name, value in sorted(_flat(logs or {}).items()):
            value = tf.convert_to_tensor(value)
            if value.dtype == tf.string:
                continue
            if name not in self._last:
                self._last[name] = self._variable_for(name, value)
            variable = self._last[name]
            value = tf.cast(value, variable.dtype)
            variable.assign(value if variable.shape.rank else tf.reduce_mean(value))

    def _variable_for(self, name: str, value: tf.Tensor) -> tf.Variable:
        """A vector metric keeps its shape. Any other value, such as a per-example loss, is reported as its mean."""
        keeps_shape = value.shape.rank and value.shape.is_fully_defined() and name in self._of_metrics()
        dtype = tf.float64 if value.dtype == tf.float64 else tf.float32
        return zeros(value.shape if keeps_shape else (), dtype)

    def _of_metrics(self) -> dict[str, Any]:
        built = [metric for metric in self._model.metrics if getattr(metric, "built", True)]
        return _flat({metric.name: metric.result() for metric in built})

    def reset_state(self) -> None:
        super().reset_state()
        for variable in self._last.values():
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def of_last_step(self) -> dict[str, Any]:
        return {name: read(variable) for name, variable in self._last.items()}

    def result(self) -> FullNames:
        """As under `fit`: the metrics if the step returned exactly their names, and else the last step's values."""
        of_metrics, results = self._of_metrics(), self.of_last_step()
        if of_metrics.keys() == results.keys():
            return self._named({name: of_metrics[name] for name in results})
        return self._named(results)


def _flat(results: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested dicts, keeping only the inner keys, as Keras does."""
    found: dict[str, Any] = {}
    for name, value in results.items():
        found |= _flat(value) if isinstance(value, Mapping) else {name: value}
    return found
