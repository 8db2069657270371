"""Whether a checkpoint belongs to the run that finds it, and what has changed since."""

import os
from collections.abc import Iterator
from typing import Any

from trainer.backend import optimizer_internals
from trainer.backend.workers import Team
from trainer.checkpoints import format
from trainer.checks.hooks import plain_attributes
from trainer.data import Stream
from trainer.masking import masked
from trainer.messages import difference, warn
from trainer.model import hyperparameters, loading, optimizer_templates
from trainer.model.built import Built
from trainer.model.optimizers import Optimizers
from trainer.model.rates import Rates
from trainer.resuming.state import Checkpoint
from trainer.settings import DEFAULT_OPTIMIZER, Settings

_NOT_SETTINGS = ("name", "seed", "autocast", "supports_jit")

# Checkpoints store the keys of `identity` and `circumstances`, so a key that is reworded is no longer compared.
_VALIDATED = "number of examples that validation_steps covers"
_TRAINABLE, _GROUPING = "set of trainable weights", "split of the weights among the optimizers"
_CONTENTS = "contents of the "  # Begins the key of each split's digest.


def identity(settings: Settings, built: Built, optimizers: Optimizers, stream: Stream, seed: int) -> dict[str, Any]:
    """The settings that a resume refuses to change, as the saved state would then mean something else."""
    groups = optimizers.groups
    by_member = [_positions(built, member.variables) for member in optimizers.members]
    kinds = [f"{group.key} {type(member.optimizer).__name__}".strip() for group in groups for member in group.members]
    return {
        "model": loading.architecture(built.layers),
        _TRAINABLE: sorted(set().union(*by_member)),
        "optimizer": kinds,
        **({_GROUPING: by_member} if len(by_member) > len(groups) else {}),  # Slots are stored by their position.
        **stream.describe().identity,
        "steps_per_epoch": settings.steps_per_epoch,
        "overfit_batches": settings.overfit_batches,
        "seed": seed,
    }


def _positions(built: Built, weights: list[Any]) -> list[int]:
    ids = set(map(id, weights))
    return [index for index, weight in enumerate(built.weights) if id(weight) in ids]


def circumstances(
    settings: Settings, built: Built, optimizers: Optimizers, streams: dict[str, Stream], mode: str
) -> dict[str, Any]:
    """The settings that a resume may change, with a warning that the results will differ."""
    batch_size = streams["train"].batch_size
    found = {
        "number of examples in a step": batch_size and batch_size * settings.accumulate,
        "devices": str(built.hardware),
        "compile mode": mode,
        "precision": built.policy.name,
        "clip_norm": settings.clip_norm,
        "update": [getattr(turn, "__name__", turn if isinstance(turn, str) else "") for turn in settings.update or ()],
        "lazy_embeddings": settings.lazy_embeddings,
        "validation_steps": settings.validation_steps,
        "list of validation splits": [split for split in streams if split != "train"],
    }
    if settings.overfit_batches:
        found["size of the batches that overfit_batches counts"] = batch_size
    elif settings.validation_steps:
        sizes = [stream.batch_size or 0 for split, stream in streams.items() if split != "train"]
        found[_VALIDATED] = settings.validation_steps * sum(sizes)
    found.update(_optimizer_settings(settings, built, optimizers))
    for split, stream in streams.items():
        found |= _contents(split, stream)
    return found | _of_the_module(built, hyperparameters.comparable(built.module, built.past.hyperparameter_names))


def _optimizer_settings(settings: Settings, built: Built, optimizers: Optimizers) -> Iterator[tuple[str, Any]]:
    """Numeric optimizer settings. A MultiOptimizer's member is named by its first weight, as unfreezing moves it."""
    for index, group in enumerate(optimizers.groups):
        for member in group.members:
            config = optimizer_internals.config_without_rate(member.optimizer)
            suffix = f" ({index + 1})" if index else ""
            if member.optimizer is not group.optimizer:
                suffix = f" (in the group of weight {_positions(built, member.variables)[0]})"
                # A compiled model's rate is whatever callbacks assigned.
                if settings.optimizer is not DEFAULT_OPTIMIZER:
                    config["learning_rate"] = optimizer_templates.own_schedule(member.template)
            for key, value in config.items():
                if isinstance(value, int | float | None):
                    yield f"optimizer's {key}{suffix}", value


def _contents(split: str, stream: Stream) -> dict[str, Any]:
    return {f"{_CONTENTS}{'training' if split == 'train' else repr(split)} data": stream.describe().checksum()}


def warn_of_another_module(built: Built, checkpoint: Checkpoint) -> None:
    """Warns if the module's settings differ, for the read-only verbs. Data attributes may change, so are skipped."""
    saved = checkpoint.saved
    plain = masked(hyperparameters.values(built.module, built.past.hyperparameter_names))
    was_plain = saved.settings.get("module", plain)  # Formats 1 and 2 stored no settings, and compared only plain ones.
    attributes = {
        name: now
        for name, now in plain.items()
        if name in was_plain and not _is_data(saved.circumstances.get(f"module's {name}"), now)
    }
    if found := differences(saved.circumstances, _of_the_module(built, attributes)):
        warn(
            f"The module differs from the one that {checkpoint.path} was trained with: {'; '.join(found)}. "
            "For the results of that run, make it with the same arguments."
        )


def _is_data(before: Any, now: Any) -> bool:
    """Whether an attribute looks like data: nested lists, or a list on one side and None on the other."""
    for value, other in ((before, now), (now, before)):
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if any(isinstance(member, list) for member in members) or (isinstance(value, list) and other is None):
            return True
    return False


def _of_the_module(built: Built, attributes: dict[str, Any]) -> dict[str, Any]:
    return {f"module's {name}": value for name, value in attributes.items()} | dict(_layer_settings(built))


def _layer_settings(built: Built) -> Iterator[tuple[str, Any]]:
    """The settings of stock Keras layers, whose attributes stay constant as they run, and of all regularizers."""
    for index, layer in enumerate(built.layers):
        if type(layer).__module__.startswith("keras."):
            label = f"of layer {index} ({type(layer).__name__})"
            for name, value in plain_attributes(layer).items():
                if name not in _NOT_SETTINGS and isinstance(value, int | float | str):
                    yield f"{name} {label}", hyperparameters.as_json(value)
            yield f"activity regularizer {label}", _regularizer(layer.activity_regularizer)
    yield "weights' regularizer", [_regularizer(weight.regularizer) for weight in built.weights]


def _regularizer(regularizer: Any) -> str | None:
    if regularizer is None:
        return None
    factors = ", ".join(f"{name}={value}" for name, value in plain_attributes(regularizer).items())
    return f"{type(regularizer).__name__}({factors})"


def check_workers(team: Team, facts: dict[str, Any]) -> None:
    """Requires all workers to have the same settings, or they would wait for each other at different steps."""
    own_choice = ("progress", "devices", "strategy", "callbacks", "run_dir", "seed")
    shared = {name: value for name, value in facts.items() if name not in own_choice}
    team.require_same(shared, "Run the same script, with the same arguments and data, on each.")


def refuse_another_model(path: str, saved: format.Saved, identity: dict[str, Any], variables: dict[str, Any]) -> None:
    misfits = loading.misfits(saved.variables, variables, format.ESSENTIAL_TO_THE_MODEL)
    found = differences(saved.identity, {"model": identity["model"]})
    found += [text for name, text in misfits.items() if not name.startswith(format.OF_THE_OPTIMIZER)][:1]
    if found:
        raise ValueError(
            f"{path} is from another run: {'; '.join(found)}. Nothing was changed. Put that model back to go on from "
            "it, or use a new run_dir to start again."
        )


def refuse_another_run(path: str, differences: list[str]) -> None:
    """Raises for differences that a resume refuses but a branch allows."""
    if differences:
        run_dir = os.path.dirname(os.path.dirname(path))
        raise ValueError(
            f"{path} is from another run: {'; '.join(differences)}. Nothing was changed. Put that back to resume. To "
            f"go on from its weights with this change, use a new run_dir with start_from={run_dir!r}."
        )


def has_the_same_data(saved: format.Saved, training: Stream, overfit_batches: int | None, seed: int) -> bool:
    """Whether a branch can keep its parent's place. Another seed gives another order."""
    contents = _contents("train", training)
    found = data_differences(saved.identity, training, overfit_batches) + differences(saved.circumstances, contents)
    return not found and seed == saved.identity["seed"]


def keeps_the_optimizer(before: dict[str, Any], now: dict[str, Any], misfits: list[str]) -> bool:
    """Whether a branch can keep its parent's optimizer state."""
    of_the_optimizer = {name: value for name, value in now.items() if name in ("optimizer", _TRAINABLE, _GROUPING)}
    return not misfits and not differences(before, of_the_optimizer)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describes each difference, among the entries that both dicts have."""
    found = []
    for name, value in now.items():
        if before.get(name, value) == value:
            continue
        if not name.startswith(_CONTENTS):
            found.append(f"the {name} {difference(before[name], value)}")
        elif None not in (before[name], value):
            found.append(f"the {name} have changed")
    return found


def data_differences(before: dict[str, Any], stream: Stream, overfit_batches: int | None) -> list[str]:
    now = stream.describe().identity
    found = differences(before, now | {"overfit_batches": overfit_batches})
    if ("shuffle" in before) != ("shuffle" in now):
        found.append("the training data has changed between arrays and a dataset")
    return found


def changes(
    saved: format.Saved,
    now: dict[str, Any],
    rates: dict[str, Rates],
    scheduled: dict[str, Rates],
    variables: dict[str, Any],
) -> list[str]:
    # Same examples, other batch size.
    if now.get(_VALIDATED) and now[_VALIDATED] == saved.circumstances.get(_VALIDATED):
        now = {name: value for name, value in now.items() if name != "validation_steps"}
    found = differences(saved.circumstances, now)
    if not all(each.passes_through(sample) for each, sample in zip(rates.values(), saved.rates, strict=True)):
        found.append("the learning-rate schedule has changed, or a run of another length has reshaped it")
    for name, schedule in scheduled.items():
        if not schedule.passes_through(saved.scheduled.get(name, [])):
            found.append(f"the schedule of {name} has changed, or a run of another length has reshaped it")
    odd = [name for name in saved.variables.keys() ^ variables.keys() if not name.startswith(format.MAY_COME_AND_GO)]
    if odd:
        found.append(f"only one of the two has the variables {', '.join(sorted(odd))}")
    return found
