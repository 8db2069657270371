"""Calls a module's `build` in its strategy scope, and stores the resulting `Built` on the module."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer import traits
from trainer.backend import compile_internals, internals, variables
from trainer.backend.hardware import Hardware
from trainer.backend.variables import raw, unique
from trainer.model import hyperparameters, inventory, trainable
from trainer.module import Module
from trainer.scheduled import Scheduled


class _GlobalSeeds(keras.random.SeedGenerator):
    def next(self, ordered: bool = True) -> Any:
        return super().next()  # An unordered update would drop the offset that makes each replica's seeds differ.


@attrs.define
class TrainingRecord:
    """A module's training history. It holds only plain values, so that a deep copy of the module keeps it."""

    precision: str
    hyperparameter_names: list[str]
    seed: int
    """The seed of the run that trained it. `data` must get the same one to make the same splits."""
    trained: bool = False
    """False while its weights are the random ones that a failed `restore` or `fit` left."""
    run_dir: str | None = None
    """The directory of the run in which it last took a step."""
    dataframe_columns: list[list[str]] = attrs.Factory(list)
    """The column labels of each DataFrame that it was trained on."""
    first_rows: list[list[int]] = attrs.Factory(list)
    """Checksums of the first rows that it was trained on, if `data` drew random numbers."""
    predictions: int = 0
    """The number of `predict` calls so far, so that each call gets its own random numbers."""
    chosen_checkpoint: str | None = None
    """The checkpoint that `restore` was asked for by name or step, until the module trains again."""
    trainable: dict[str, list[int]] | None = None
    """The `trainable` flags that hooks set in the run that the module was loaded from, until it trains again."""


@attrs.define(eq=False)
class Built:
    """A built module with its devices, policy and seeds. It is stored on the module, under `inventory.RECORD`."""

    module: Module
    hardware: Hardware
    past: TrainingRecord
    policy: Any
    seeds: Any = None
    traced: dict = attrs.Factory(dict)
    """A cache of the compiled loops of `evaluate` and `predict`."""
    autograph: bool = False
    """Whether to use AutoGraph. Only if tracing fails without it: it is slow, and obscures tracebacks."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices and traces cannot be copied, so a deep copy of the module gets only the `TrainingRecord`."""
        return TrainingRecord, attrs.astuple(self.past, recurse=False)

    @property
    def traits(self) -> traits.Traits:
        return traits.of(self.module)

    @property
    def models(self) -> dict[str, keras.Model]:
        """The models by key. A lone model has the key ""."""
        model = self.module.model
        return dict(model) if isinstance(model, Mapping) else {"": model}

    @property
    def layers(self) -> list[keras.Layer]:
        return unique(layer for model in self.models.values() for layer in internals.all_layers(model))

    @property
    def weights(self) -> list[keras.Variable]:
        return unique(weight for model in self.models.values() for weight in model.weights)

    @property
    def statistics(self) -> list[keras.Variable]:
        """The moving statistics of `BatchNormalization` layers, which any call with training=True updates."""
        layers = [layer for layer in self.layers if isinstance(layer, keras.layers.BatchNormalization)]
        return [weight for layer in layers for weight in layer.non_trainable_weights]

    @property
    def metrics(self) -> dict[str, keras.Metric]:
        """The metrics of the module and of its layers, each under the name of its attribute."""
        if (own := self.traits.own_metrics) is not None:
            return own
        found = inventory.members(self.module, keras.Metric)
        for name, metric in inventory.metrics_of_layers(self.layers, found.values()).items():
            found[f"model/{name}" if name in found else name] = metric
        return found

    @property
    def scheduled(self) -> dict[str, Scheduled]:
        return inventory.members(self.module, Scheduled)

    def variables(self) -> dict[str, Any]:
        """Every variable, under the name that it has in a checkpoint.

        Names go by position: a Keras path holds counters that depend on what else the process has built.
        """
        weights = self.weights
        seen = {id(weight) for weight in weights} | {id(raw(weight)) for weight in weights}
        groups = {"weights": weights, "global_seeds": [self.seeds.state]}
        for group, holders in self.traits.variable_groups().items():  # Before `layer_state` claims these.
            members = [member for holder in holders for member in getattr(holder, "variables", [holder])]
            groups[group] = [variable for member in members for variable in inventory.variables_under(member, seen)]
            seen |= set(map(id, holders))
        groups["layer_state"] = list(inventory.variables_under(list(self.models.values()), seen))
        for name, value in inventory.attributes(self.module).items():
            groups[f"attributes/{name}"] = list(inventory.variables_under(value, seen))
        return {f"{group}/{i}": variable for group, found in groups.items() for i, variable in enumerate(found)}

    def trainable_flags(self) -> trainable.Flags:
        return trainable.Flags(self.layers, self.weights)

    def loss(self, batch: Any, training: bool) -> Any:
        return self.call(self.module.loss, batch, training)

    @property
    def _shares_metrics_with_keras(self) -> bool:
        """Whether metrics must stay usable by `model.evaluate` in the user's strategy, which needs a single worker."""
        return self.traits.strategy is not None and len(self.hardware.team.names) == 1

    def call(self, function: Callable, *arguments: Any, **options: Any) -> Any:
        """Runs the user's code under the module's policy and seeds. Both are thread-local in Keras.

        The arguments' dicts and lists are copied, so the code may mutate them, as `batch.pop("label")` does.
        """
        arguments = tf.nest.map_structure(lambda leaf: leaf, arguments)
        if self.autograph and not tf.executing_eagerly():
            function = internals.with_autograph(function)
        policy = keras.config.dtype_policy()
        seeds = internals.global_seed_generator(self.seeds)
        keras.config.set_dtype_policy(self.policy)
        try:
            with variables.made_locally(but_not_metrics=self._shares_metrics_with_keras):
                return function(*arguments, **options)
        finally:
            keras.config.set_dtype_policy(policy)
            internals.global_seed_generator(seeds)


def of(module: Module) -> Built | None:
    """The module's `Built`, or None if it is unbuilt. A shallow copy of a built module counts as unbuilt."""
    if not isinstance(module, Module):
        hint = f"Make one: {module.__name__}()." if isinstance(module, type) else "Subclass it, with build and loss."
        if isinstance(module, keras.Model):
            hint = "For a compiled model, call fit_keras(model, x, y, ...), or pass Module.from_keras(model, (x, y))."
        raise TypeError(f"Expected an instance of trainer.Module; got {module!r}. {hint}")
    record = vars(module).get(inventory.RECORD)
    return record if isinstance(record, Built) and record.module is module else None


def past_of(module: Module) -> TrainingRecord | None:
    """The module's `TrainingRecord`, or None. Unlike `of`, it also works for a deep copy of a built module."""
    if built := of(module):
        return built.past
    record = vars(module).get(inventory.RECORD)
    return record if isinstance(record, TrainingRecord) else None


def given_model(module: Module) -> Any:
    """A model that the user has put in `module.model`, such as a loaded best.keras, or None."""
    model = getattr(module, "model", None)
    return model if inventory.RECORD not in vars(module) and _layer_ids(model) else None


def build(module: Module, hardware: Hardware, precision: str | None, seed: int, adopt: bool = False) -> Built:
    """With `adopt` a model that the user put in `module.model` stays, unless `build()` reuses its layers."""
    past = past_of(module)
    is_copy = past is not None
    if past is None:
        past = TrainingRecord(precision or keras.config.dtype_policy().name, hyperparameters.names(module), seed)
    policy = keras.DTypePolicy(past.precision) if precision or is_copy else keras.config.dtype_policy()
    built = Built(module, hardware, past, policy)
    with hardware.scope():
        built.seeds = _GlobalSeeds(seed % 2**31)
        if not is_copy:
            _call_build(built, adopt)
    vars(module)[inventory.RECORD] = built
    return built


def _call_build(built: Built, adopt: bool) -> None:
    given = given_model(built.module)
    for scheduled in built.scheduled.values():
        scheduled.forget_variable()  # It may be shared with a module on other devices.
    model = built.call(built.module.build)
    if not _layer_ids(model):
        raise TypeError(f"build() must return a keras.Model or a dict of them; it returned {model!r}.")
    if given is not None and _layer_ids(given).isdisjoint(_layer_ids(model)):
        if not adopt:
            raise ValueError(
                "module.model is set, but build() returns another model, which would replace it. "
                "To train a saved model, load it inside build()."
            )
        model = given
        built.past.trained = True
    object.__setattr__(built.module, "model", model)  # The module may be a frozen class.
    for scheduled in built.scheduled.values():
        scheduled.variable.assign(0)


def _layer_ids(model: Any) -> set[int]:
    """The ids of all layers. Empty unless `model` is a model or a dict of models."""
    models = list(model.values()) if isinstance(model, Mapping) else [model]
    if not all(map(compile_internals.is_model, models)):
        return set()
    return {id(layer) for each in models for layer in internals.all_layers(each)}


def stand_in(module: Module) -> Module:
    """The module if it is built, or else a shallow copy to build in its place."""
    if past_of(module):
        return module
    copy = object.__new__(type(module))
    for name, value in inventory.attributes(module).items():
        object.__setattr__(copy, name, value)
    return copy


def seed_of(module: Module, given: int | None) -> int:
    """The seed for a dry run, such as that of `check`, which has no checkpoint to take one from."""
    past = past_of(module)
    if given is None and past is not None:
        return past.seed
    return given or 0
