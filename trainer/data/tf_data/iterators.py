"""Fast reading, saving and non-blocking release of `tf.data` iterators."""

import contextlib
import threading
from collections.abc import Generator, Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import data_internals, internals

_IGNORE_EXTERNAL_STATE = 1


def one_pass(dataset: tf.data.Dataset) -> Generator[list[Any], None, None]:
    """Each batch as a list of its leaves."""
    holder = [iter(dataset)]
    finished = False
    try:
        yield from leaves(holder[0])
        finished = True
    finally:
        release(holder, wait=not finished)


def next_or_none(iterator: Any) -> Any:
    """The next element, or None. On a pod it avoids OutOfRangeError, which would also fail other pending ops."""
    if is_local(iterator):
        return next(iterator, None)
    element = iterator.get_next_as_optional()
    return element.get_value() if element.has_value() else None


def is_local(iterator_or_dataset: Any) -> bool:
    """Whether it lives in this process, and not on a pod's host."""
    return internals.is_in_this_process(handle(iterator_or_dataset).device)


def leaves(iterator: Any) -> Iterator[list[Any]]:
    """Yields each element as a flat list. For dense leaves, the raw op halves the cost of a small batch."""
    specs = tf.nest.flatten(iterator.element_spec)
    resource = handle(iterator)
    if not is_local(iterator) or not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        while (element := next_or_none(iterator)) is not None:
            yield tf.nest.flatten(element)
        return
    get_next = data_internals.next_of(resource, specs)
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield get_next()


def save(iterator: Any) -> tf.Tensor:
    with tf.device("CPU:0"):
        return tf.raw_ops.SerializeIterator(
            resource_handle=handle(iterator), external_state_policy=_IGNORE_EXTERNAL_STATE
        )


def load(iterator: Any, state: tf.Tensor) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.DeserializeIterator(resource_handle=handle(iterator), serialized=state)


def release(holder: list[Any], wait: bool) -> None:
    """Destroys an iterator on a new thread, by clearing `holder`, which has its last reference.

    In TensorFlow 2.22 a dying iterator's autotuner can miss its stop signal, and the destructor then blocks for as long
    as the iterator has lived, up to a minute. That is rare from a new thread. `wait` is for an iterator that was
    abandoned mid-pass, which may still be running the user's code or holding the lock of a cache file.
    That code may hang, so the thread is then a daemon.
    """
    thread = threading.Thread(target=holder.clear, name="release iterator", daemon=wait)
    thread.start()
    if wait:
        thread.join()


def handle(iterator_or_dataset: Any) -> tf.Tensor:
    return tf.nest.flatten(iterator_or_dataset, expand_composites=True)[0]
