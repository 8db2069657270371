"""Errors for the arguments of Keras's and Lightning's callbacks, which people pass to ours by habit."""

import difflib
import functools
import inspect
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

_RENAMED = {
    "min_rate": ("min_lr",),
    "min_delta": ("threshold", "epsilon"),
    "keep": ("save_top_k", "max_to_keep", "exports_to_keep"),
    "path": ("filepath", "filename", "dirpath", "export_dir"),
    "every": ("histogram_freq", "save_freq", "every_n_train_steps", "every_n_epochs", "period"),
    "on_start": ("on_train_begin",),
    "on_end": ("on_train_end",),
    "on_step": ("on_batch_end", "on_train_batch_end"),
    "on_validation": ("on_test_end",),
    "first": ("profile_batch",),
}
_NOT_NEEDED = {
    "verbose": "Leave it out: Trainer(progress=...) sets what is printed.",
    "save_best_only": "Leave it out: only the best is kept.",
    "save_weights_only": "Use BestCheckpoint, which needs no .keras file.",
    "filepath": "Give name=. The files go in the run's directory.",
    "append": "Leave it out: a resumed run always has each row once.",
    "log_dir": "Logs go in the Trainer's run_dir.",
}


def explained(cls: _Class) -> _Class:
    """Makes a callback answer an unknown keyword with what to write instead."""
    init = cls.__init__  # type: ignore[misc]
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(self: Any, *arguments: Any, **options: Any) -> None:
        for name in options:
            if name not in known:
                raise TypeError(f"{cls.__name__} has no argument {name!r}. {_hint(name, known)}")
        init(self, *arguments, **options)

    cls.__init__ = checked  # type: ignore[misc]
    return cls


def _hint(name: str, known: list[str]) -> str:
    for ours in known:
        if name in _RENAMED.get(ours, ()):
            return f"Here that is {ours}."
    if name in _NOT_NEEDED:
        return _NOT_NEEDED[name]
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        return f"Did you mean {nearest[0]!r}?"
    return f"It takes {', '.join(known)}. Keras's own callbacks can also stand in callbacks=, as they are."
