"""`keras.Model.fit`, on top of `Module.from_keras` and `Trainer.fit`."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer import arguments, keras_callbacks, tracebacks
from trainer.backend import compile_internals
from trainer.backend.held_optimizers import parts_of
from trainer.backend.internals import all_layers
from trainer.backend.subclassing import is_stock
from trainer.callback import Callback
from trainer.data.tf_data.mistakes import check_batches
from trainer.fitting.own_step import NEED_THE_TRAINERS_STEP
from trainer.from_keras import batches, fit_data, own_fit
from trainer.from_keras.compiled_model import check_compiled, overrides
from trainer.history import History
from trainer.keras_callbacks.adapter import KerasCallbacks
from trainer.keras_callbacks.stock import resets_metrics
from trainer.messages import warn
from trainer.module import KerasModule
from trainer.trainer import Trainer

_NEED_A_DIRECTORY = ("checkpoint_every", "log_every", "max_time", "start_from")
_paused_in: weakref.WeakKeyDictionary[keras.Model, str] = weakref.WeakKeyDictionary()


class KerasHistory(keras.callbacks.History):
    """What `Model.fit` returns. It also has the attributes of the Trainer's `History`, such as `steps` and `plot`."""

    of_run: History | None = None

    def __getattr__(self, name: str) -> Any:
        if self.of_run is None or name.startswith("_"):
            raise AttributeError(f"History has no attribute {name!r}.")
        return getattr(self.of_run, name)


@tracebacks.shortened
@own_fit.honoured(attrs.fields_dict(Trainer))
def fit_keras(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    **options: Any,
) -> Any:
    """Trains a compiled model as `model.fit` does. `options` are the Trainer's, and `run_dir` makes it safe to kill.

    Example: `history = fit_keras(model, x, y, epochs=20, validation_split=0.2, run_dir="runs/a")`
    """
    if not compile_internals.is_model(model):
        raise TypeError(f"fit_keras takes a compiled keras.Model first; got {model!r}.")
    check_compiled(model)
    if overrides(model, "make_train_function"):
        raise ValueError(
            f"fit_keras compiles its own loop, and would never call {type(model).__name__}.make_train_function. "
            "Move what that does into train_step or a callback, or use model.fit."
        )
    if "max_epochs" in options:
        raise TypeError("fit_keras takes epochs, as Model.fit does, and not max_epochs.")
    epochs = arguments.to_count(epochs, "epochs", least=0)
    epochs = min(epochs, keras.config.max_epochs() or epochs)
    initial_epoch = arguments.to_count(initial_epoch, "initial_epoch", least=0)
    if not isinstance(validation_freq, list | tuple | range):
        validation_freq = arguments.to_count(validation_freq, "validation_freq")

    training, validation = fit_data.splits((x, y, sample_weight), validation_data, validation_split)
    train = fit_data.Split.of(training, batch_size, steps_per_epoch)
    validation_batch_size, own_evaluate = validation_batch_size or batch_size, None
    if validation is not None and _has_own_evaluate(model) and options.get("overfit_batches") is None:
        own_evaluate, validation = fit_data.evaluation(model, validation, validation_batch_size, validation_steps), None
    val = fit_data.Split.of(validation, validation_batch_size, validation_steps)
    splits = {"train": fit_data.as_fit_begins(train.data), "val": val.data}
    unbatched = {split: batches.whole(data) for split, data in splits.items() if _is_taken_unbatched(data, model)}

    given = keras_callbacks.flattened(callbacks or [])
    if not any(isinstance(callback, keras.callbacks.History) for callback in given):
        given.append(KerasHistory())
    if own_evaluate:  # Keras's callbacks go first: they add the validation names that ours check in `on_start`.
        given.sort(key=lambda callback: isinstance(callback, Callback))
    params = {"verbose": verbose, "epochs": epochs, "steps": train.nominal_steps}
    if epochs <= initial_epoch:
        return _without_training(model, given, params)
    adapted = keras_callbacks.adapted(
        given, initial_epoch=initial_epoch, validation_freq=validation_freq, params=params, own_evaluate=own_evaluate
    )
    of_keras = next(each for each in adapted if isinstance(each, KerasCallbacks))

    shows_own_bar = any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in given)
    settings: dict[str, Any] = {
        "max_epochs": epochs - initial_epoch,
        "steps_per_epoch": train.steps,
        "validation_steps": val.steps,
        "shuffle": bool(shuffle),
        "progress": bool(verbose) and not shows_own_bar,
        "callbacks": adapted,
    }
    has_own_callbacks = any(isinstance(callback, Callback) for callback in given)
    with _directory(options, initial_epoch, has_own_callbacks) as where:
        trainer = Trainer(**settings | options | where)
        if options.get("run_dir") is not None and trainer.start_from is None:
            _warn_of_a_paused_stage(model, str(trainer.run_dir))
        if trainer.start_from is None:  # In a branch, the callbacks must see the parent's weights first.
            shows_true_rate = trainer.schedule is None and "optimizer" not in options
            of_keras.begin_before_tracing(model, begins_epoch=shows_true_rate, seed=trainer.seed)
        needs_keras_step = bool(unbatched) or _needs_keras_step(model) or any(map(resets_metrics, given))
        module = KerasModule(
            model,
            splits | unbatched,
            class_weight,
            batch_sizes={"train": train.batch_size, "val": val.batch_size},
            uses_train_step=needs_keras_step and options.keys().isdisjoint(NEED_THE_TRAINERS_STEP),
            allows_nan=True,
        )
        of_run = trainer.fit(module)
    _paused_in.pop(model, None)
    if of_keras.was_paused and options.get("run_dir") is not None:
        _paused_in[model] = str(trainer.run_dir)
    model.history = of_keras.history
    model.history.of_run = of_run
    return model.history


def _warn_of_a_paused_stage(model: keras.Model, run_dir: str) -> None:
    if (paused := _paused_in.get(model, run_dir)) != run_dir:
        warn(
            f"max_time paused the run in {paused}, so this stage starts from unfinished weights, and a rerun will not "
            f"redo it. Once that run has finished, delete {run_dir} and run the script again."
        )


def _has_own_evaluate(model: keras.Model) -> bool:
    """Whether to validate with the model's own `evaluate`. Not keras-hub's, and never on several workers."""
    if isinstance(compile_internals.strategy_of(model), tf.distribute.MultiWorkerMirroredStrategy):
        return False
    if overrides(model, "make_test_function"):
        return True
    return overrides(model, "evaluate") and not getattr(model.evaluate, "__module__", "").startswith("keras_hub.")


def _is_taken_unbatched(data: Any, model: keras.Model) -> bool:
    """Whether the dataset's elements have no batch axis, like whole graphs. `model.fit` passes them on as they are."""
    if not isinstance(data, tf.data.Dataset) or hasattr(model, "preprocess_samples"):
        return False
    try:
        with contextlib.suppress(TypeError):  # An input that is None.
            check_batches(data, "")
    except ValueError:
        return bool(model.distribute_strategy.num_replicas_in_sync == 1)
    return False


def _needs_keras_step(model: keras.Model) -> bool:
    """Whether the Trainer's step would differ from `fit`, so that Keras's stock `train_step` must run in the loop."""
    if model.optimizer is None:
        return False
    optimizers = [model.optimizer, *parts_of(model.optimizer)]
    return (
        bool(model.run_eagerly)  # A hook may then change any Python attribute, even the optimizer's.
        or any(overrides(model, method) for method in ("compute_loss", "compute_metrics", "get_metrics_result"))
        or type(model).metrics is not keras.Model.metrics
        or _is_frozen(model)
        or any(not is_stock(each) or each.use_ema or each.gradient_accumulation_steps for each in optimizers)
    )


def _is_frozen(model: keras.Model) -> bool:
    stock_builds = (keras.Layer.build, keras.Model.build)
    will_add_weights = any(not each.built and type(each).build not in stock_builds for each in all_layers(model))
    return not model.trainable or not (model.trainable_weights or will_add_weights)


def _without_training(model: keras.Model, callbacks: list[Any], params: dict[str, Any]) -> Any:
    of_keras = [callback for callback in callbacks if isinstance(callback, keras.callbacks.Callback)]
    together = keras.callbacks.CallbackList(of_keras, model=model, **params)
    together.on_train_begin()
    together.on_train_end()
    return model.history


@contextlib.contextmanager
def _directory(options: dict[str, Any], initial_epoch: int, has_own_callbacks: bool) -> Iterator[dict[str, Any]]:
    """The Trainer's arguments for the run's directory. Like `model.fit`, it leaves no files unless asked to."""
    if options.get("run_dir") is not None:
        # A script's later stage, with another optimizer or other trainable weights, is a run of its own.
        yield {"run_dir": os.path.join(options["run_dir"], f"from-epoch-{initial_epoch}")} if initial_epoch else {}
    elif has_own_callbacks or any(options.get(name) is not None for name in _NEED_A_DIRECTORY):
        yield {}
    else:
        scratch = tempfile.mkdtemp(prefix="fit-keras-")
        try:
            yield {"run_dir": scratch, "checkpoint_every": None, "log_every": None}
        except FloatingPointError:  # Its message names the file that holds the bad batch.
            scratch = ""
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
