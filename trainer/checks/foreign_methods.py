"""Methods of a module that another framework would call, and that nothing calls here."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# Each entry: a regex of method names, the Trainer argument that may already use the method, and the advice.
_FOREIGN = [
    ("configure_optimizers", "optimizer", "Give optimizer= and schedule= to the Trainer."),
    ("lr_scheduler_step", "schedule", "Give schedule= to the Trainer."),
    ("configure_gradient_clipping", "update", "Give clip_norm= to the Trainer."),
    ("optimizer_step|backward|train(ing)?_step", "update", "Return the loss from loss(), or give the Trainer update=."),
    ("(validation|val|eval)_step|compute_(loss|metrics)", "", "loss(batch, training) serves for validation too."),
    ("(train|val)_dataloader", "", "Return the data from data(split)."),
    ("configure_callbacks", "callbacks", "Give callbacks= to the Trainer."),
    (
        r"on_(start|step|validation|log|end|close)|on_\w+_(start|begin|end|checkpoint)|on_(before|after)_\w+"
        r"|(training|validation|test)_epoch_end",
        "",
        "Hooks belong to a trainer.Callback, which has the module as run.module.",
    ),
]


def names(module: Any) -> set[str]:
    kind = type(module)
    patterns = "|".join(pattern for pattern, _, _ in _FOREIGN)
    return {name for name in dir(kind) if re.fullmatch(patterns, name) and callable(getattr(kind, name))}


def messages(module: Any, unread: Iterable[str], callbacks: Iterable[Any], given: Collection[str]) -> Iterator[str]:
    """`unread` are the `names` that `loss` and `data` never use. `given` names the Trainer arguments that are set."""
    for callback in callbacks:
        if type(callback).__name__ == "Lambda" or not type(callback).__module__.startswith("callbacks."):
            return  # The user's own code may call any of them.
    kind = type(module).__name__
    for name in sorted(unread):
        for pattern, argument, advice in _FOREIGN:
            if re.fullmatch(pattern, name) and argument not in given:
                yield f"{kind}.{name} is never called: a Module has only build, loss and data. {advice}"
