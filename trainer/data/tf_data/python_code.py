"""The user's Python code inside a pipeline: generators, and the functions of `numpy_function` and `py_function`.

TensorFlow calls it on threads of its own. The Trainer's copy of the pipeline calls it through a wrapper, so that it
draws the split's own random numbers, its results are copied before it can reuse their buffers, and its exception is
kept.
"""

import collections
import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import data_internals, seeds
from trainer.data.stream import checksum

_TRIAL_CALLS = 64
_TIMEOUT_WITH_DRAWS = 300.0  # Seconds. Long, as code given up as stuck may draw from another split's RNG.


class PythonCode:
    """Wraps all the Python functions of one pipeline."""

    def __init__(self, rng: seeds.SplitRng) -> None:
        self.calls_to_repeat = 0
        """How many upcoming calls to repeat and compare, to detect `has_own_state`."""
        self.has_own_state = False
        self.draws_concurrently = False
        """Whether concurrent generators have drawn from the global RNGs."""
        self._rng = rng
        self._patches = contextlib.ExitStack()
        self._errors: collections.deque[BaseException] = collections.deque(maxlen=16)
        self._has_generator = self._has_seeded_calls = False
        self._one_at_a_time = threading.RLock()
        self._changed = threading.Condition()
        self._is_paused = self._is_read = self._is_closed = False

    def wrapped(self, function: Callable, salt: int | None, is_parallel: bool) -> Callable:
        """With a `salt`, the wrapper takes the element's key first, and seeds the global RNGs from the two.

        The RNGs are global, so seeded calls run one at a time. A parallel stage whose first calls draw
        nothing is not seeded from then on, and so stays parallel.
        """
        self._has_seeded_calls |= salt is not None
        self._has_generator |= salt is None
        trials_left, draws = _TRIAL_CALLS, False

        def call(*arguments: Any) -> Any:
            nonlocal trials_left, draws
            keys: tuple[int, ...] = ()
            if salt is not None:
                keys, arguments = (*divmod(int(arguments[0]), 2**32), salt), arguments[1:]
            if keys and is_parallel and not (trials_left or draws):
                return self._call(function, *arguments)
            with self._own_rngs(keys):
                undrawn = seeds.fingerprint() if trials_left else None
                result = self._call(function, *arguments)
                if trials_left and seeds.fingerprint() != undrawn:
                    draws, self._rng.patience = True, _TIMEOUT_WITH_DRAWS
                    self.draws_concurrently |= is_parallel and not keys
                trials_left = max(trials_left - 1, 0)
                return result

        return call

    def wrap_in_place(self, tokens: set[str]) -> None:
        """Wraps the functions of uncopied stages, as before a cache. No locking, as other iterators may call them."""
        for token in tokens:
            call = functools.partial(self._call, data_internals.python_function(token))
            self._patches.enter_context(data_internals.python_function_replaced(token, call))

    def own_error(self, error: tf.errors.OpError) -> BaseException | None:
        """The user's original exception behind a TensorFlow error, or None."""
        for raised in reversed(self._errors):
            if type(raised).__name__ in error.message and str(raised) in error.message:
                return raised
        return None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Blocks the calls that stages make to prefetch, unless the Trainer's reader is waiting on them."""
        with self._with_flag("_is_paused"):
            with seeds.lock:  # Waits for the calls that are under way.
                pass
            yield

    def being_read(self) -> contextlib.AbstractContextManager[None]:
        return self._with_flag("_is_read")

    def close(self) -> None:
        self._patches.close()
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    @contextlib.contextmanager
    def _with_flag(self, flag: str) -> Iterator[None]:
        before = getattr(self, flag)
        try:
            with self._changed:
                setattr(self, flag, True)
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                setattr(self, flag, before)
                self._changed.notify_all()

    @contextlib.contextmanager
    def _own_rngs(self, keys: tuple[int, ...]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._changed:
                self._changed.wait_for(lambda: self._is_read or self._is_closed or not self._is_paused)
            stack.enter_context(seeds.running_input())
            stack.enter_context(self._rng.swapped_in())
            if self._has_seeded_calls:
                stack.enter_context(self._one_at_a_time)
            if keys and self._has_generator:  # Restore the RNGs afterwards, for the generator's own draws.
                stack.enter_context(seeds.temporarily_seeded(*keys))
            elif keys:
                seeds.reseed(*keys)
            yield

    def _call(self, function: Callable, *arguments: Any) -> Any:
        self._rng.heartbeat()
        try:
            if self.calls_to_repeat > 0:
                self.calls_to_repeat -= 1
                self.has_own_state |= _checksum(function, arguments) != _checksum(function, arguments)
            return tf.nest.map_structure(_copied, function(*arguments))
        except BaseException as error:
            self._errors.append(error)
            raise


def _checksum(function: Callable, arguments: tuple[Any, ...]) -> int:
    with seeds.temporarily_seeded(0):
        return checksum(function(*copy.deepcopy(arguments)))


def _copied(value: Any) -> Any:
    """Copies an array. TensorFlow would share the memory of one that happens to be aligned."""
    return value.copy() if isinstance(value, np.ndarray) else value
