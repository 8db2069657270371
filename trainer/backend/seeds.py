"""The process's global RNGs: Python's, NumPy's, TensorFlow's and Keras's. No other file writes them.

There is only one of each, and a split's Python code draws from them on other threads. So each split has a `SplitRng`,
whose state is swapped in while that code runs. `lock` keeps splits and other threads' runs out.
"""

import contextlib
import random
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import attrs
import keras
import numpy as np
import tensorflow as tf

from trainer.backend import internals, seed_internals

_STUCK_SECONDS = 10.0


class _State(NamedTuple):
    python: Any
    numpy: Any
    tensorflow: seed_internals.TensorFlowSeed


@attrs.define(eq=False)
class _Saved:
    """The RNG state that an open `preserved` will restore."""

    state: _State
    thread: int = attrs.Factory(threading.get_ident)


_changed = threading.Condition()
_this_thread = threading.local()
_holders: list[int] = []  # The id of the thread that holds `lock`, repeated for each nested entry.
_active: "SplitRng | None" = None
_saved: list[_Saved] = []  # Oldest first.
_seeds_drawn: weakref.WeakKeyDictionary[random.Random, int] = weakref.WeakKeyDictionary()


class _Lock:
    """Gives one thread the RNGs, and pauses the input threads of every stream that was opened outside it.

    Reading such a stream inside it deadlocks. Input threads pass through, so that their code may call the Trainer.
    """

    def __enter__(self) -> None:
        if _runs_input():
            return
        with _changed:
            _changed.wait_for(lambda: _holders[:1] in ([], [threading.get_ident()]))
            _holders.append(threading.get_ident())
            try:
                while _is_taken():
                    _changed.wait(0.2)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        if not _runs_input():
            with _changed:
                _holders.pop()
                _changed.notify_all()


lock = _Lock()


class SplitRng:
    """The RNG state of one split. Any number of threads may be inside `swapped_in`."""

    def __init__(self) -> None:
        self.patience = _STUCK_SECONDS
        """Seconds without a heartbeat before the split's code counts as stuck and can lose the RNGs."""
        self._alive_at = time.monotonic()
        self._state: _State | None = None
        self._displaced: _State | None = None
        self._users = 0
        # A split opened inside `lock`, as when `data` calls `predict`, may run while the lock is held to that depth.
        self._opened_under = [holder for holder in _holders if holder == threading.get_ident()]

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        with _changed:
            self._users += 1
        try:
            self.activate()
            yield
        finally:
            with _changed:
                self._users -= 1
                if self._users == 0:
                    self.deactivate()

    def activate(self) -> None:
        """Swaps this split's RNG state in, also after it was evicted for seeming stuck."""
        global _active
        self.heartbeat()
        if _active is self or not self._users:
            return
        with _changed:
            while _active is not self and self._users:
                if _is_taken() or _holders != self._opened_under[: len(_holders)]:
                    _changed.wait(0.2)
                    continue
                self._displaced = _get_state()
                _set_state(self._state or self._displaced)
                _active = self
                self.heartbeat()

    def deactivate(self) -> None:
        global _active
        with _changed:
            if _active is self and self._displaced:
                self._state = _get_state()
                _set_state(self._displaced)
                _active = None
                _changed.notify_all()

    def heartbeat(self) -> None:
        self._alive_at = time.monotonic()

    @property
    def seems_stuck(self) -> bool:
        return time.monotonic() - self._alive_at > self.patience

    @property
    def is_active(self) -> bool:
        return _active is self


def _is_taken() -> bool:
    if _active is not None and _active.seems_stuck:
        _active.deactivate()
    return _active is not None


def _runs_input() -> bool:
    return getattr(_this_thread, "runs_input", False)


@contextlib.contextmanager
def running_input() -> Iterator[None]:
    """Marks this thread as one that runs a split's code."""
    before = _runs_input()
    _this_thread.runs_input = True
    try:
        yield
    finally:
        _this_thread.runs_input = before


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores the global RNGs on leaving. It holds no lock in between."""
    kept = [] if _runs_input() else _saved
    with lock:
        kept.append(ours := _Saved(_get_state()))
    try:
        with seed_internals.keras_seed_kept():
            yield
    finally:
        with lock:
            index = kept.index(ours)
            del kept[index]
            if index < len(kept):  # Another thread entered later: hand it the state that we were to restore.
                kept[index].state = ours.state
            else:
                _set_state(ours.state)


@contextlib.contextmanager
def temporarily_seeded(*keys: int) -> Iterator[None]:
    """Reseeds, and puts the RNGs back afterwards. The code inside may read datasets and call the Trainer."""
    with preserved():
        with lock:
            reseed(*keys)
        yield


def bookmark() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a factory of contexts that rewind Python's and NumPy's RNGs to now. The caller must own the RNGs."""
    marked = _get_state()

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        present = _get_state()
        _set_state(marked)
        try:
            yield
        finally:
            _set_state(present)

    return rewound


def seed_all(seed: int) -> None:
    """Seeds every global RNG. Call it inside `preserved`."""
    with lock:
        keras.utils.set_random_seed(seed)


def reseed(*keys: int) -> None:
    """Makes the draws that follow depend on these keys alone, so that a resumed run can repeat them."""
    np.random.seed(keys)
    random.seed(seed := int(np.random.randint(2**31)))
    op_seeds = random.Random(seed + 1)
    seed_internals.set_tensorflow_seed(seed_internals.tensorflow_seed()._replace(op_seeds=op_seeds))
    _keras_generator.restart(seed)
    internals.global_seed_generator(_keras_generator)


class _KerasGenerator(threading.local):
    """A lazy stand-in for Keras's global generator: its variable is made at the first draw, which is rare."""

    _generator: Any = None
    _seed = 0

    def restart(self, seed: int) -> None:
        self._seed = seed
        if self._generator is not None:  # A traced function may hold its variable.
            self._generator.state.assign([seed, 0])

    def next(self, ordered: bool = True) -> Any:
        if self._generator is None:
            with tf.init_scope():
                self._generator = keras.random.SeedGenerator(self._seed, name="global")
        return self._generator.next()


_keras_generator = _KerasGenerator()


def derived(*keys: int) -> int:
    """A seed that is a hash of these keys."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1)


def draw() -> int:
    """A seed for a run given none: random, or after `set_random_seed` derived from that seed and a run counter."""
    with lock:
        of_other_runs = [kept.state for kept in _saved if kept.thread != threading.get_ident()]
        seed, op_seeds = (of_other_runs[0] if of_other_runs else _get_state()).tensorflow
        if seed is None or op_seeds is None:
            return secrets.randbelow(2**31)
        _seeds_drawn[op_seeds] = _seeds_drawn.get(op_seeds, 0) + 1
        return derived(int(seed) % 2**64, _seeds_drawn[op_seeds])


@attrs.define
class Draws:
    happened: bool = False


@contextlib.contextmanager
def for_data(seed: int) -> Iterator[Draws]:
    """Locks and seeds the RNGs around `module.data`, and reports whether it drew from them."""
    with lock:
        seed_all(seed)
        undrawn, draws = _whole_fingerprint(), Draws()
        yield draws
        draws.happened = _whole_fingerprint() != undrawn


def fingerprint() -> Hashable:
    """A fingerprint of Python's and NumPy's RNG state, which changes with every draw."""
    with lock:
        python, (_, keys, *rest), _ = _get_state()
        return python, keys.tobytes(), tuple(rest)


def _whole_fingerprint() -> Hashable:
    op_seeds = seed_internals.tensorflow_seed().op_seeds
    return fingerprint(), op_seeds and op_seeds.getstate(), seed_internals.keras_generator() is None


def _get_state() -> _State:
    return _State(random.getstate(), np.random.get_state(), seed_internals.tensorflow_seed())


def _set_state(state: _State) -> None:
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    seed_internals.set_tensorflow_seed(state.tensorflow)
