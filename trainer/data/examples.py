"""Arrays as a stream. The compiled loop gathers each batch from them, so no Python runs for a batch."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.data import pod
from trainer.data.arrays import Column
from trainer.data.order import Order
from trainer.data.source import START, Description, Place, with_rows
from trainer.data.sparse import RaggedColumn
from trainer.data.stream import FIRST_ROWS, Form, OtherData, Page, checksum
from trainer.messages import warn

RESIDENT_BYTES = 1 << 30  # Up to this size the arrays are held on the device. Beyond it they stream from the host.
_CHUNK_BYTES, _ALIGNMENT = 1 << 22, 64


@attrs.frozen(eq=False)
class _Window:
    """A run of batches to cut pages from: a pass's full batches, as many as stream at once, or its short batch."""

    key: int | None
    """The pass's `Order.key`."""
    starts: range
    """The example at which each batch starts."""
    form: Form
    order: np.ndarray
    tensors: list[tf.Tensor]


class Examples:
    endless = False
    uses_batch_size = True
    state_is_local = False

    def __init__(self, columns: Any, name: str, hardware: Hardware, order: Order, training: bool) -> None:
        self._structure = columns
        self._all: list[Column | RaggedColumn] = tf.nest.flatten(columns)
        self._columns = [column for column in self._all if isinstance(column, Column)]
        self._name, self._device, self._order, self._training = name, hardware.device, order, training
        self.batch_size: int | None = order.batch_size
        self.length: int | None = order.length
        self.dataframe_columns = [column.labels for column in self._columns if column.labels]
        self.waited_seconds = 0.0
        self.spec = self._spec(order.size)
        self._usual = pod.spread(Form("gathered", self.spec), hardware)

        self._is_resident = is_resident(self._columns)
        self._resident: list[list[tf.Tensor]] = []  # On a pod, a copy for each host.
        self._window_batches = order.examples // order.size
        if self._is_resident:
            whole = tf.nest.flatten([_whole(column) for column in self._all], expand_composites=True)
            self._resident = [[_on(device, array) for array in whole] for device in self._devices(self._usual)]
        else:
            batch_bytes = _row_bytes(self._columns) * order.size
            self._window_batches = min(max(hardware.page_bytes // batch_bytes, 1), self._window_batches)

        self._origin = START  # The place at which this process started or resumed.
        self._taken = 0  # Batches taken since `_origin`, over all passes.
        self._window: _Window | None = None
        self._reader = futures.ThreadPoolExecutor(1, "read arrays")  # For arrays that stream from the host.
        self._coming: dict[tuple[int | None, int], futures.Future[_Window]] = {}  # Keyed by (order key, start).

    @property
    def batches_left(self) -> int | None:
        return self._order.batches_from(self._place().examples)

    def peek(self) -> Any:
        page = self._page(self._place(), limit=0)
        return page.form.batch(page.tensors, tf.constant(page.start))

    def preview(self) -> Page:
        place = self._place()
        is_short = self._order.examples - place.examples < self._order.size
        return self._page(place._replace(examples=0) if is_short else place, limit=0)

    def take(self, limit: int) -> Page:
        began = time.monotonic()
        page = self._page(self._place(), limit)
        self._taken += page.count
        self.waited_seconds += time.monotonic() - began
        return page

    def commit(self) -> None:
        """Nothing to release: any place can be computed from the count of batches."""

    def finish_pass(self) -> None:
        """Arrays have no hook to call."""

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        futures.wait(self._coming.values())
        yield

    def caveats(self) -> list[str]:
        return []

    def describe(self) -> Description:
        return Description(
            identity={"shuffle": self._order.shuffle},
            checksum=lambda: self._checksum,
            first_rows=lambda: [column.array[:FIRST_ROWS] for column in self._columns],
        )

    def batch_checksum(self) -> int | None:
        return self._checksum

    def get_state(self, unread: int = 0) -> dict[str, Any]:
        place = self._place(unread)
        if not self._training:
            return {"passes": place.passes, "position": 0}
        return {**place._asdict(), "batch_size": self.batch_size, "source": self._order.get_state(place.passes)}

    def set_state(self, state: dict[str, Any], progress: bool = False, strict: bool = False) -> None:
        examples = state.get("examples", state["position"] * state.get("batch_size", 0))
        self._origin = self._order.resume(Place(state["passes"], state["position"], examples), state.get("source"))
        for message in self._order.change(self._name, self._origin, state.get("source")):
            if strict:
                raise OtherData(message)
            warn(message)

    def close(self) -> None:
        self._reader.shutdown(wait=False)
        self._resident = []
        self._window = None
        self._coming = {}

    @functools.cached_property
    def _checksum(self) -> int | None:
        return checksum_of(self._all)

    def _place(self, unread: int = 0) -> Place:
        order, origin, taken = self._order, self._origin, self._taken - unread
        first_pass = order.batches_from(origin.examples)
        if taken < first_pass:
            return order.place(origin.passes, origin.examples + taken * order.size)
        passes, position = divmod(taken - first_pass, order.length)
        return Place(origin.passes + 1 + passes, position, position * order.size)

    def _spec(self, rows: int) -> Any:
        def spec(column: Column | RaggedColumn) -> tf.TypeSpec:
            if isinstance(column, RaggedColumn):
                return with_rows(column.tensor, rows)
            return tf.TensorSpec((rows, *column.array.shape[1:]), tf.as_dtype(column.dtype))

        return tf.nest.map_structure(spec, self._structure)

    def _devices(self, form: Form) -> tuple[str, ...]:
        return form.pod or (self._device,)

    def _page(self, place: Place, limit: int) -> Page:
        window = self._window
        if window is None or window.key != self._order.key(place.passes) or place.examples not in window.starts:
            window = self._window = self._next_window(place)
        start = window.starts.index(place.examples)
        count = min(limit, len(window.starts) - start)
        ends_pass = count > 0 and place.examples + count * self._order.size >= self._order.examples
        return Page(window.form, window.tensors, start, count, ends_pass, window.order[start : start + count])

    def _next_window(self, place: Place) -> _Window:
        """The window at `place`. For arrays that stream from the host, it also prefetches the following one."""
        futures.wait(self._coming.values())
        wanted = self._order.key(place.passes), place.examples
        window = self._coming[wanted].result() if wanted in self._coming else self._read_window(*wanted)
        if not self._is_resident:
            following = window.key, window.starts.stop
            if window.starts.stop >= self._order.examples:
                following = self._order.key(place.passes + 1), 0
            self._coming = {following: self._reader.submit(self._read_window, *following)}
        return window

    def _read_window(self, key: int | None, start: int) -> _Window:
        size, left = self._order.size, self._order.examples - start
        if left < size:
            form, lines, count, size = Form("gathered", self._spec(left), usual=False), 1, 1, left
        else:
            form, lines, count = self._usual, self._window_batches, min(left // size, self._window_batches)
        starts = range(start, start + count * size, size)
        # Pad every window of a form to one shape, or XLA would recompile. The padding is never run.
        order = np.resize(self._order.indices(key)[start : starts.stop], (lines, size))
        tensors, devices = [], self._devices(form)
        for host, (device, own) in enumerate(zip(devices, np.split(order, len(devices), axis=1), strict=True)):
            if self._is_resident:
                tensors += [*self._resident[host], _on(device, own)]
            else:
                tensors += [_on(device, column.read(own.ravel())) for column in self._columns]
                tensors.append(_on(device, np.arange(own.size).reshape(own.shape)))
        return _Window(key, starts, form, order, tensors)


def _on(device: str, array: Any) -> tf.Tensor:
    holds_strings = array.dtype is np.dtype(object)
    with tf.device(device), tf.device("CPU:0" if holds_strings else device):
        return tf.identity(array) if tf.is_tensor(array) else tf.constant(array)


def can_gather(columns: list[Any], hardware: Hardware) -> bool:
    """Whether `Examples` can serve these columns. Ragged ones need all arrays resident on a single CPU device."""
    dense = [column for column in columns if isinstance(column, Column)]
    takes_ragged = hardware.strategy is None and hardware.kind == "cpu" and is_resident(dense)
    kinds = (Column, RaggedColumn) if takes_ragged else Column
    return hardware.workers == 1 and all(isinstance(column, kinds) for column in columns)


def is_resident(columns: list[Column]) -> bool:
    return not columns or _row_bytes(columns) * len(columns[0]) <= RESIDENT_BYTES


def checksum_of(columns: list[Any]) -> int | None:
    """A checksum of the columns, sampling 256 rows of arrays too large to be resident. None if no column has one."""
    dense = [column for column in columns if isinstance(column, Column)]
    sums = [column.checksum() for column in columns if not isinstance(column, Column)]
    if not is_resident(dense):
        sample = np.linspace(0, len(dense[0]) - 1, 256).astype(int)
        sums.append(checksum([column.read(sample) for column in dense]))
    elif dense:
        sums.append(checksum([column.array for column in dense]))
    known = [each for each in sums if each is not None]
    return sum(known) if known else None


def _row_bytes(columns: list[Column]) -> int:
    return max(sum(math.prod(column.array.shape[1:]) * column.dtype.itemsize for column in columns), 1)


def _whole(column: Column | RaggedColumn) -> Any:
    """All of a column's rows. A large column becomes a tensor with one copy, where `tf.constant` would make two."""
    if isinstance(column, RaggedColumn):
        return column.tensor
    rows, size = len(column.array), column.array.size * column.dtype.itemsize
    if size < _CHUNK_BYTES or column.dtype.kind not in "iuf":
        return column.read()
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    array = memory[offset : offset + size].view(column.dtype).reshape(column.array.shape)
    step = max(_CHUNK_BYTES * rows // size, 1)
    for start in range(0, rows, step):
        array[start : start + step] = column.read(np.arange(start, min(start + step, rows)))
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
