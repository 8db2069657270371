"""Runs a model's overridden `fit`, and redirects its `super().fit` to `fit_keras`."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable, Collection
from typing import Any

from trainer.backend import patching
from trainer.messages import warn

_LIBRARIES = ("keras.", "keras_hub.")  # keras-hub's `fit` only preprocesses, which `CompiledModel` does too.


def honoured(option_names: Collection[str]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates `fit_keras`. Arguments in `option_names` bypass the model's `fit`, unless that declares them."""

    def decorated(fit: Callable[..., Any]) -> Callable[..., Any]:
        only_ours = set(option_names) - set(inspect.signature(fit).parameters)

        @functools.wraps(fit)
        def dispatch(model: Any, *arguments: Any, **given: Any) -> Any:
            owners: list[Any] = [kind for kind in type(model).__mro__ if "fit" in vars(kind)]
            stock = next((kind for kind in owners if kind.__module__.startswith(_LIBRARIES)), None)
            if stock is None or stock is owners[0] or _is_inside_fit(model):
                return fit(model, *arguments, **given)
            named = {name for kind in owners[: owners.index(stock)] for name in inspect.signature(kind.fit).parameters}
            options = {name: given.pop(name) for name in (only_ours - named) & given.keys()}
            calls = 0

            def routed(original: Callable[..., Any], self: Any, *data: Any, **passed: Any) -> Any:
                nonlocal calls
                if self is not model:
                    return original(self, *data, **passed)
                calls += 1
                return fit(model, *data, **_for_call(calls, options) | passed)

            with patching.wrapped(stock, "fit", routed):
                result = model.fit(*arguments, **given)
            if not calls:
                warn(
                    f"{type(model).__name__}.fit never called super().fit, so it ran without the Trainer and its "
                    "arguments, such as run_dir. If it fits an inner model, call fit_keras on that one."
                )
            return result

        return dispatch

    return decorated


def _is_inside_fit(model: Any) -> bool:
    """Whether the model's `fit` is on the call stack. One that calls `fit_keras(self, ...)` must not run again."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "fit")
    return any(frame.f_locals.get("self") is model for frame in frames)


def _for_call(number: int, options: dict[str, Any]) -> dict[str, Any]:
    """The options for the nth `super().fit`. Each later call is a separate run, from the last one's weights."""
    if number == 1:
        return options
    run_dir = options.get("run_dir")
    return options | {"run_dir": run_dir and os.path.join(run_dir, f"call-{number}"), "start_from": None}
