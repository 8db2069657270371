"""The `build`, `loss` and `data` of a compiled Keras model, and its traits."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import compile_internals, optimizer_internals, subclassing
from trainer.backend.held_optimizers import held_optimizers, held_parts, parts_of
from trainer.from_keras import batches, class_weights, losses
from trainer.from_keras.metrics import ModelMetrics, StepLogs
from trainer.from_keras.names import Names
from trainer.traits import Traits

_PREPROCESSED = "preprocessed_batch"


class CompiledModel(Traits):
    model: Any

    def __init__(
        self,
        model: Any,
        splits: dict[str, Any],
        class_weight: Mapping[Any, float] | None,
        batch_sizes: dict[str, int | None] | None = None,
        uses_train_step: bool = False,
        allows_nan: bool = False,
    ) -> None:
        """`uses_train_step` runs the model's `train_step` even if that is Keras's stock one."""
        if compile_internals.is_model(model):
            check_compiled(model)
        elif isinstance(model, keras.Layer) or not callable(model):
            raise TypeError(f"from_keras takes a compiled keras.Model, or a function that returns one; got {model!r}.")
        if splits["train"] is None:
            raise TypeError("from_keras needs training data, such as (x, y) or a dataset; got None.")
        self._source, self._splits = model, splits
        self._batch_sizes, self._uses_train_step, self._allows_nan = batch_sizes or {}, uses_train_step, allows_nan
        self.class_weight = class_weights.checked(class_weight)

    def build(self) -> keras.Model:
        model = self._model()
        if isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):  # One worker must read totals alone.
            compile_internals.keep_totals_on_each_replica(model.metrics_variables)
        self.names = Names(model)
        self.latest: dict[str, Any] = {}
        self.metrics = ModelMetrics(model, self.names, self.latest)
        self.step_logs: dict[bool, StepLogs] = {}
        """By the value of `training`, for each mode that runs the model's own `train_step` or `test_step`."""
        if self._uses_train_step or overrides(model, "train_step"):
            self.step_logs[True] = StepLogs(model, self.names, self.latest)
        if self.step_logs or overrides(model, "test_step"):
            self.step_logs[False] = StepLogs(model, self.names, self.latest)
        # Checkpoint formats 1 and 2 lack both variables, so these initial values must be right for them.
        self._steps_before = tf.Variable(self._steps_taken(model), dtype=tf.int64, trainable=False)
        self._order_offset = tf.Variable(0, dtype=tf.int64, trainable=False)
        return model

    def loss(self, batch: Any, training: bool) -> Any:
        if isinstance(batch, dict) and batches.WHOLE in batch:
            try:
                return self.loss(batch[batches.WHOLE], training)
            except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
                error.add_note("The dataset was never batched. If its elements are single examples, add .batch(n).")
                raise
        batch = self._prepared(batch)
        if training in self.step_logs:
            return self._own_step(batch, training)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = compile_internals.called(self.model, x, training)
        sample_weight = batches.by_output(sample_weight, self.model, y_pred)
        if training and self.class_weight:
            sample_weight = class_weights.of_labels(self.class_weight, y, y_pred, sample_weight)
        if self.loss_has_penalties:
            values = {"loss": compile_internals.own_loss(self.model, x, y, y_pred, sample_weight, training)}
        else:
            values = self._compiled_losses(y, y_pred, sample_weight)
        if self.metrics.reported() or overrides(self.model, "compute_metrics"):
            self.metrics.update_state(x, y, y_pred, sample_weight)
        return values

    def data(self, split: str) -> Any:
        data = self._splits.get(split)
        if callable(data) and not hasattr(data, "__getitem__"):
            data = data()
        if isinstance(data, tuple):
            return batches.as_fit_reads(data)
        if not isinstance(data, tf.data.Dataset):
            return data
        if not all(hasattr(spec, "dtype") for spec in tf.nest.flatten(data.element_spec)):  # None's spec has no dtype.
            data = data.map(lambda *parts: batches.without_nones(parts))
        if self._has_preprocessor:
            # Preprocess in the pipeline, so that the step gets no strings and XLA can compile it.
            return data.map(lambda *batch: {_PREPROCESSED: self._prepared(batch)})
        return data

    @property
    def strategy(self) -> Any:
        return compile_internals.strategy_of(self._source) if compile_internals.is_model(self._source) else None

    @property
    def runs_eagerly(self) -> bool:
        return bool(self.model.run_eagerly)

    @property
    def loss_has_penalties(self) -> bool:
        """A model's own `compute_loss` decides whether to add `model.losses`."""
        return overrides(self.model, "compute_loss")

    @property
    def allows_nan(self) -> bool:
        return self._allows_nan

    @property
    def takes_own_steps(self) -> bool:
        return True in self.step_logs

    @property
    def own_optimizer(self) -> Any:
        return self.model.optimizer

    @property
    def steps_before(self) -> Any:
        return self._steps_before

    @property
    def order_offset(self) -> int:
        return int(self._order_offset.numpy())

    @property
    def own_metrics(self) -> dict[str, Any]:
        own = {"train_step" if training else "test_step": logs for training, logs in self.step_logs.items()}
        return {"": self.metrics} | own

    @property
    def predict_call(self) -> Callable[[Any], Any] | None:
        if self._has_preprocessor or overrides(self.model, "predict_step"):
            return lambda batch: self.model.predict_step(self._prepared(batch))
        return None

    def batch_size_of(self, split: str) -> int | None:
        return self._batch_sizes.get(split)

    def variable_groups(self) -> dict[str, list[Any]]:
        held = held_optimizers(self.model) if self.takes_own_steps else {}
        return {
            **{f"optimizer/{key}": _state_of(optimizer) for key, optimizer in held.items()},
            "metrics": compile_internals.compiled_holders(self.model),
            "step_logs": self.step_logs[True].last_values if self.takes_own_steps else [],
            "steps_before": [self._steps_before, self._order_offset],
        }

    def begin_run(self, resumes: bool) -> None:
        self.model.train_function = None  # A trace by an earlier `model.fit` would keep the optimizer's old variables.
        if not resumes:
            for variable in (self._steps_before, self._order_offset):
                variable.assign(self._steps_taken(self.model))

    def end_run(self, history: Any) -> None:
        self.model.history = history

    @property
    def _has_preprocessor(self) -> bool:
        """True for a keras-hub task, whose `fit` and `predict` take raw text or images."""
        return hasattr(self.model, "preprocess_samples") and getattr(self.model, "preprocessor", None) is not None

    def _model(self) -> keras.Model:
        if not compile_internals.is_model(self._source):
            model = self._source()
            if not compile_internals.is_model(model):
                raise TypeError(f"The function given to from_keras must return a keras.Model; it returned {model!r}.")
            check_compiled(model)
            return model
        if (tf.distribute.get_strategy() if tf.distribute.has_strategy() else None) is not self.strategy:
            raise ValueError(
                "This model's variables are already made, so the Trainer cannot move them to its devices. Make and "
                "compile it in the scope of a strategy, and leave out devices. Or give from_keras a function that "
                "makes and compiles the model, or loads it, with no scope: Module.from_keras(make_model, ...). "
                "Or train on one device, with devices=1."
            )
        return self._source

    def _steps_taken(self, model: keras.Model) -> int:
        if model.optimizer is not None and compile_internals.is_for_other_weights(model.optimizer, model.weights):
            return 0
        if self.takes_own_steps:
            parts = held_parts(model)
        else:
            parts = [] if model.optimizer is None else parts_of(model.optimizer)
        return max((int(part.iterations.numpy()) for part in parts), default=0)

    def _own_step(self, batch: Any, training: bool) -> dict[str, Any]:
        if training and self.class_weight:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
            outputs = getattr(self.model, "outputs", None) or [None]
            batch = x, y, class_weights.of_labels(self.class_weight, y, outputs[0], sample_weight)
        step = self.model.train_step if training else self.model.test_step
        with compile_internals.divided_losses():
            self.step_logs[training].update_state(step(batch))
        return {}

    def _compiled_losses(self, y: Any, y_pred: Any, sample_weight: Any) -> dict[str, Any]:
        compiled = compile_internals.compiled_loss(self.model)
        if compiled is None:
            if not self.model.losses:
                raise ValueError("No loss to compute. Give compile() a loss, or call add_loss in a layer.")
            return {"loss": 0.0}  # The Trainer adds the terms of `add_loss`.
        if y is None:
            raise ValueError("The model's loss needs targets. Give data of the form (x, y).")
        values = losses.values(compile_internals.outputs(compiled, y, y_pred, sample_weight))
        return {self.names.stable(name): value for name, value in values.items()}

    def _prepared(self, batch: Any) -> Any:
        if isinstance(batch, dict) and _PREPROCESSED in batch:
            return batch[_PREPROCESSED]
        batch = batches.with_nones(batch)
        if self._has_preprocessor:
            return self.model.preprocess_samples(*keras.utils.unpack_x_y_sample_weight(batch))
        return batch


def _state_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The optimizer's variables without the learning rates, which come from the script, not the checkpoint."""
    rates = set(map(id, optimizer_internals.rate_variables(parts_of(optimizer))))
    return [variable for variable in optimizer.variables if id(variable) not in rates]


def overrides(model: keras.Model, method: str) -> bool:
    return subclassing.overrides(model, method, keras.Model)


def check_compiled(model: keras.Model) -> None:
    if not model.compiled:
        raise ValueError("The model is not compiled. Call model.compile(loss=...) first.")
