"""Temporary monkey-patching. All of the package's patches go through here.

A wrapped function behaves differently only for the thread that wrapped it. Threads may enter and leave patches of one
attribute in any order: the last to leave puts the original back.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import attrs

_ABSENT = object()


@attrs.define(eq=False)
class _Patch:
    owner: Any
    name: str
    value: Any


_lock = threading.RLock()
_stacks: dict[tuple[int, str], list[_Patch]] = {}  # The values of each patched attribute, the original first.
_wrappers: contextvars.ContextVar[tuple[_Patch, ...]] = contextvars.ContextVar("wrappers", default=())


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable) -> Iterator[None]:
    """Routes this thread's calls of a function, method or property of an instance, class or module through `wrapper`.

    `wrapper` takes the original, and then the arguments of the call.
    """
    patch = _Patch(owner, name, wrapper)
    with _installed(owner, name, _dispatcher):
        _wrappers.set((*_wrappers.get(), patch))
        try:
            yield
        finally:
            _wrappers.set(tuple(other for other in _wrappers.get() if other is not patch))


def replaced(instance: Any, name: str, value: Any) -> contextlib.AbstractContextManager:
    """Temporarily sets an instance's attribute. Every thread sees the change, so do not use on classes or modules."""
    return _installed(instance, name, lambda *_: value)


def carried(function: Callable) -> Callable:
    """Binds `function` to the wrappers active now, so that they apply later and on other threads, as a replica's."""
    patches = _wrappers.get()

    @functools.wraps(function)
    def with_wrappers(*arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(_installed(patch.owner, patch.name, _dispatcher))
            stack.callback(_wrappers.reset, _wrappers.set(patches))
            return function(*arguments, **options)

    return with_wrappers


def _dispatcher(owner: Any, name: str) -> Any:
    """Builds the attribute's replacement, which applies the calling thread's wrappers to the original."""
    current = getattr(owner, name)
    if (id(owner), name) in _stacks and current is _stacks[id(owner), name][-1].value:
        return current
    original: Any = current.fget if isinstance(current, property) else current

    @functools.wraps(original)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        function = original
        for patch in _wrappers.get():
            if patch.owner is owner and patch.name == name:
                function = functools.partial(patch.value, function)
        return function(*arguments, **options)

    return current.getter(dispatch) if isinstance(current, property) else dispatch


@contextlib.contextmanager
def _installed(owner: Any, name: str, make_value: Callable[[Any, str], Any]) -> Iterator[None]:
    if not hasattr(owner, name):
        raise AttributeError(
            f"{owner!r} has no {name!r} in this version of Keras or TensorFlow, and tf-trainer counts on it. "
            "Upgrade tf-trainer, or go back to an earlier version of those."
        )
    key = id(owner), name
    with _lock:
        patch = _Patch(owner, name, make_value(owner, name))
        stack = _stacks.setdefault(key, [_Patch(owner, name, vars(owner).get(name, _ABSENT))])
        stack.append(patch)
        _set(patch)
    try:
        yield
    finally:
        with _lock:
            stack.remove(patch)
            _set(stack[-1])
            if len(stack) == 1:
                del _stacks[key]


def _set(patch: _Patch) -> None:
    if isinstance(patch.owner, type):
        if patch.value is _ABSENT:
            delattr(patch.owner, patch.name)
        else:
            setattr(patch.owner, patch.name, patch.value)
    elif patch.value is _ABSENT:
        del vars(patch.owner)[patch.name]
    else:
        vars(patch.owner)[patch.name] = patch.value  # Not setattr, which Keras tracks.
