"""Describes a run: the contents of `run.settings`, and the messages printed at its start."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

import attrs
import keras

from trainer.backend import optimizer_internals
from trainer.backend.variables import unique
from trainer.callback import Callback, Run
from trainer.fitting.learner import Learner
from trainer.logs.console import Console
from trainer.masking import masked
from trainer.model import hyperparameters, optimizer_templates
from trainer.model.built import Built
from trainer.model.optimizers import Member
from trainer.model.rates import Length
from trainer.settings import DEFAULT_OPTIMIZER, Settings


def as_json(settings: Settings, built: Built, learner: Learner, seed: int, batch_size: int | None) -> dict[str, Any]:
    optimizers, mode = learner.optimizers, learner.mode
    arguments = arguments_of(settings)
    configs = {}
    for group in optimizers.groups:
        members = [_config(member, settings.schedule is None) for member in group.members]
        configs[group.key] = members[0] if len(members) == 1 else dict(enumerate(members))
    if settings.optimizer is DEFAULT_OPTIMIZER:  # A compiled model may have brought its own.
        arguments["optimizer"] = type(optimizers.groups[0].optimizer).__name__.lower()
    described = {
        "trainer": arguments | {"seed": seed, "batch_size": batch_size},
        "optimizer": _shown(configs.get("", configs)),
        "module": hyperparameters.values(built.module, built.past.hyperparameter_names),
        "run": {"module": type(built.module).__name__, "hardware": str(built.hardware), "compile": mode},
    }
    return masked(described)


def arguments_of(settings: Settings) -> dict[str, Any]:
    return {field.name: _shown(getattr(settings, field.name)) for field in attrs.fields(Settings)}


def _config(member: Member, has_own_rate: bool) -> dict[str, Any]:
    config = optimizer_internals.config_without_rate(member.optimizer) | {"name": type(member.optimizer).__name__}
    del config["learning_rate"]
    if has_own_rate:
        config["learning_rate"] = optimizer_templates.own_schedule(member.template)
    return config


def _shown(value: Any) -> Any:
    """Plain values as they are, and anything else by a name that is the same in every process."""
    if isinstance(value, Mapping):
        return {str(key): _shown(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(member) for member in value]
    if value is None or isinstance(value, int | float | str):
        return hyperparameters.as_json(value)
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        options = ", ".join(f"{name}={each}" for name, each in vars(value).items() if isinstance(each, int | float))
        return f"{type(value).__name__}({options})"
    if hasattr(value, "__name__"):
        return value.__name__
    if isinstance(value, keras.Optimizer | Callback) or " at 0x" in repr(value):
        return type(value).__name__
    return str(value)


def branch(run: Run, parent: Any) -> str:
    """A branch's opening message. It lists the changed settings, as one may have been left out by mistake."""
    changed = [each["setting"] for each in run.settings.get("changes", []) if each["step"] == run.step]
    return f"Branching from {parent}." + (f" These differ from its settings: {', '.join(changed)}." if changed else "")


def announce(console: Console, settings: Settings, built: Built, learner: Learner, step: int, directory: str) -> None:
    optimizers, mode = learner.optimizers, learner.mode
    total = sum(weight.shape.num_elements() for weight in built.weights)
    in_training = unique(weight for group in optimizers.groups for weight in group.variables)
    trained = sum(weight.shape.num_elements() for weight in in_training)
    size = f"{total:,} parameters"
    if trained != total:
        size += f" ({trained:,} trainable)"
    verb = f"Resuming from step {step}:" if step else "Training"
    console.say(
        f"{verb} {type(built.module).__name__} on {built.hardware}, {size}, {built.policy.name}, compile={mode}"
    )

    watch = f"  Watch: tensorboard --logdir {shlex.quote(directory)}" if settings.log_every is not None else ""
    if settings.run_dir is None and settings.checkpoint_every is not None:
        # Also with progress off: nothing else tells the user where the run went.
        console.tell(f"Run directory: {directory} (to resume, pass run_dir={directory!r}){watch}")
    elif settings.checkpoint_every is not None or settings.log_every is not None:
        console.say(f"Run directory: {directory}{watch}")
    if learner.optimizers.tables.slow:
        console.say(
            f"The optimizer moves every row of {learner.optimizers.tables.slow[0]} at each step. "
            "With lazy_embeddings=True it moves only those that the step has read, which is far faster."
        )


def already_finished(run: Run, length: Length, changes: str) -> str:
    message = f"The run in {run.history.run_dir} is already finished, at step {run.step}, so nothing was trained."
    if run.epoch > (length.max_epochs or math.inf):
        message += f" It has had {run.epoch} epochs, which is more than max_epochs={length.max_epochs}."
    if run.step > (length.max_steps or math.inf):
        message += f" That is past max_steps={length.max_steps}."
    if changes:
        message += f" Its results are not those of the present settings: {changes}."
    if run.stopped:
        return f"{message} A callback stopped it. Use a new run_dir to start again, and with start_from to go on."
    return f"{message} Raise max_epochs or max_steps to extend it, or use a new run_dir to start again."
