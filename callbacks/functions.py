"""A callback made from plain functions."""

from collections.abc import Callable

from callbacks.keras_names import explained
from trainer import Callback, Run

Hook = Callable[[Run], object] | None


@explained
class Lambda(Callback):
    """Each function takes what its hook does. Example: `Lambda(on_step=lambda run: print(run.step), every=100)`"""

    def __init__(
        self,
        *,
        on_start: Hook = None,
        on_step: Hook = None,
        on_validation: Hook = None,
        on_epoch_end: Hook = None,
        on_log: Callable[[Run, int, dict[str, float]], object] | None = None,
        on_end: Hook = None,
        on_close: Callable[[Run, BaseException | None], object] | None = None,
        every: int = 1,
    ) -> None:
        self.every = every if on_step else None
        hooks: dict[str, Callable | None] = {
            "on_start": on_start,
            "on_step": on_step,
            "on_validation": on_validation,
            "on_epoch_end": on_epoch_end,
            "on_log": on_log,
            "on_end": on_end,
            "on_close": on_close,
        }
        for name, function in hooks.items():
            if function is None:
                continue
            if not callable(function):
                raise TypeError(f"Lambda's {name} must be a function of the run; got {function!r}.")
            setattr(self, name, function)
