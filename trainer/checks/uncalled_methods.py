"""Methods of a module that another framework would call, and that nothing calls here."""

import dis
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from trainer import messages

_WHERE_IT_GOES = {
    "configure_optimizers|configure_gradient_clipping|lr_scheduler_step": "Give optimizer=, schedule= and clip_norm= "
    "to the Trainer.",
    "(train|training|validation|val|test|eval)_step|compute_loss|compute_metrics": "loss(batch, training) serves for "
    "training and validation alike.",
    "optimizer_step|backward": "Give the Trainer an update=.",
    "predict_step": "Give it to Trainer.predict as call=.",
    "(train|val|test|predict)_dataloader|prepare_data": "Return the data from data(split).",
    "configure_callbacks": "Give callbacks= to the Trainer.",
    r"on_(start|step|validation|log|end|close)|on_\w+_(start|begin|end|checkpoint)|on_(before|after)_\w+"
    r"|(training|validation|test)_epoch_end": "Hooks belong to a trainer.Callback, which has the module as run.module.",
}


def methods(module: Any, callbacks: Iterable[Any], functions: Iterable[Any]) -> Iterator[str]:
    """`functions` are the Trainer's arguments that may be, or may call, a method of the module."""
    callbacks = list(callbacks)
    suspects = {
        name: advice
        for name in dir(type(module))
        for pattern, advice in _WHERE_IT_GOES.items()
        if re.fullmatch(pattern, name) and callable(getattr(type(module), name))
    }
    if not suspects or any(callback is module for callback in callbacks):
        return
    functions = [*functions, *_members(module)]
    for callback in callbacks:
        functions += [*_members(callback), *getattr(callback, "__dict__", {}).values()]
    used = _names_used_by(functions)
    for name, advice in suspects.items():
        if name not in used:
            yield f"{type(module).__name__}.{name} is never called: a Module has only build, loss and data. {advice}"


def _members(instance: Any) -> list[Any]:
    return [member for base in type(instance).__mro__ for member in vars(base).values()]


def _names_used_by(functions: list[Any]) -> set[str]:
    """And by the code that called the Trainer."""
    names = {function.__name__ for function in functions if isinstance(function, types.MethodType)}
    pending = [
        function.__code__ for function in functions if isinstance(function, types.FunctionType | types.MethodType)
    ]
    frame, _ = messages.users_frame()
    if frame is not None:
        pending.append(frame.f_code)
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        names.update(each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return names
