"""The one way in which the package changes an object that is not its own, for the length of a trace.

Enter these outside `strategy.run`. Replicas are threads that take turns, so inside it the contexts would not nest.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()
lock = threading.RLock()
"""Hold it around a patch of a class or a module, which other threads see too."""


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an instance, a class or a module another value for an attribute that it has."""
    if not hasattr(owner, name):
        raise AttributeError(
            f"{owner!r} has no {name!r} in this version of Keras or TensorFlow, and tf-trainer counts on it. "
            "Upgrade tf-trainer, or go back to an earlier version of those."
        )
    own = vars(owner).get(name, _ABSENT)
    _set(owner, name, value)
    try:
        yield
    finally:
        _set(owner, name, own)


def wrapped(owner: Any, name: str, wrapper: Callable) -> contextlib.AbstractContextManager:
    """`wrapper` takes the method, and then the arguments of each call to it."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def in_its_place(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    return replaced(owner, name, in_its_place)


def carried(function: Callable) -> Callable:
    """The function under the caller's wrappers, on whichever thread it runs. `strategy.run` needs this."""
    context = contextvars.copy_context()

    @functools.wraps(function)
    def in_context(*arguments: Any, **options: Any) -> Any:
        return context.copy().run(function, *arguments, **options)

    return in_context


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value  # Not setattr, which Keras tracks.
