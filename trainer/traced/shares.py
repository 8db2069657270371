"""Which rows of a global batch each replica gets. No replica is ever empty, and no row is made up."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import tensorflow as tf

from trainer.data.stream import HostRows, PodRows, cut, rows


class Share(NamedTuple):
    """One replica's part of a batch."""

    batch: Any
    counted: Any
    """0 where an earlier replica has the same rows, as when a batch has fewer rows than there are replicas."""
    global_rows: Any
    replica: Any
    spare_rows: Any = ()
    """1 if the last row is borrowed from the next replica to equalize shapes, else 0. () if no share needs one."""
    copies: Any = ()
    """Its length is the number of replicas with these rows. A TPU's compiler knows shapes, but not values."""
    replica_rows: Any = ()
    """Each replica's row count, if hosts may have uneven batches. A replica with no rows gets padding."""

    @property
    def busy(self) -> Any:
        """For each replica, whether it has any rows. () if all are known to."""
        return self.replica_rows > 0 if tf.is_tensor(self.replica_rows) else ()


@attrs.frozen
class Division:
    """Splits a global batch among replicas. Sizes are ints where static, so that static shapes stay static."""

    replicas: int
    one_shape: bool
    """A TPU's cores run one program. TensorFlow would pad their shares to dynamic shapes, which XLA may get wrong."""
    has_collectives: bool
    """Whether the user's code runs collectives, as synchronized BatchNormalization does."""

    def share(self, batch: Any, replica: int) -> Share:
        """`batch` is a global one, the `HostRows` of the replica's host, or `PodRows`."""
        if isinstance(batch, PodRows):
            host = replica * len(batch.parts) // self.replicas
            with tf.device(batch.devices[host]):
                counts = tf.constant([rows(part) for part in batch.parts])
                return self._share_of_host(HostRows(batch.parts[host], counts, is_even=True), replica)
        if isinstance(batch, HostRows):
            return self._share_of_host(batch, replica)
        size = rows(batch)
        start, stop, counted = self._place(size, replica)
        spare_rows: Any = ()
        if self._needs_spare_rows(size):
            spare_rows = self._widest(size) - (stop - start)
            stop += spare_rows
            spare_rows = tf.convert_to_tensor(spare_rows)

        copies = tf.zeros([self.replicas // self._parts(size)], tf.int32)
        counted, size = tf.convert_to_tensor(counted), tf.convert_to_tensor(size)
        return Share(cut(batch, start, stop), counted, size, tf.constant(replica), spare_rows, copies)

    def _share_of_host(self, host_rows: HostRows, replica: int) -> Share:
        batch, counts, is_even = host_rows
        local = self.replicas // counts.shape[0]
        host, place = divmod(replica, local)
        size = rows(batch) if is_even else counts[host]
        start, stop = size * place // local, size * (place + 1) // local
        counted, replica_rows = tf.constant(1), ()
        if not is_even:
            edges = counts[:, None] * tf.range(local + 1) // local
            replica_rows = tf.reshape(edges[:, 1:] - edges[:, :-1], [-1])
            counted = _one_if(stop > start)
            if not self.has_collectives:  # Much code fails on an empty batch, but padding would reach other replicas.
                stop = tf.maximum(stop, start + 1)
        copies, total = tf.zeros([1], tf.int32), tf.reduce_sum(counts)
        return Share(cut(batch, start, stop), counted, total, tf.constant(replica), (), copies, replica_rows)

    def without_repeats(self, outputs: tf.Tensor, size: Any, replica_rows: Any = ()) -> tf.Tensor:
        """Drops the outputs of repeated and padding rows from the replicas' concatenated outputs."""
        if tf.is_tensor(replica_rows):
            given = replica_rows if self.has_collectives else tf.maximum(replica_rows, 1)
            is_own = tf.repeat(replica_rows > 0, given * (tf.shape(outputs)[0] // tf.reduce_sum(given)))
            return tf.boolean_mask(outputs, is_own)
        if not self._needs_spare_rows(size):
            copies = self.replicas // self._parts(size)
            return outputs[: tf.shape(outputs)[0] // copies]
        kept = []
        for replica, output in enumerate(tf.split(outputs, self.replicas)):
            start, stop, counted = self._place(size, replica)
            kept.append(output[: tf.shape(output)[0] * counted * (stop - start) // self._widest(size)])
        return tf.concat(kept, 0)

    def _parts(self, size: Any) -> Any:
        """Into how many parts the batch is cut. Each goes to equally many replicas."""
        if self.one_shape and self.has_collectives:  # Cores in different branches would deadlock.
            return _greatest_common_divisor(size, self.replicas)
        return 1 + (self.replicas - 1) * _one_if(size >= self.replicas)

    def _place(self, size: Any, replica: int) -> tuple[Any, Any, Any]:
        """Where the replica's rows start and stop, and whether they are counted."""
        parts = self._parts(size)
        part = replica % parts
        return size * part // parts, size * (part + 1) // parts, _one_if(replica < parts)

    def _widest(self, size: Any) -> Any:
        parts = self._parts(size)
        return (size + parts - 1) // parts

    def _needs_spare_rows(self, size: Any) -> bool:
        if not self.one_shape or self.has_collectives:
            return False
        return tf.is_tensor(size) or size % self._parts(size) != 0


def on_own_rows(compute: Callable[[Share], Any], share: Share) -> Any:
    """Runs `compute` on a share without its spare row. Both cases are traced, so that shapes stay static."""
    if tf.is_tensor(share.replica_rows):
        return tf.nest.map_structure(lambda result: _zero_unless(share.counted > 0, result), compute(share))
    if not tf.is_tensor(share.spare_rows):
        return compute(share)
    size = rows(share.batch)
    shorter = share._replace(batch=cut(share.batch, 0, size - _one_if(size > 1)))
    return tf.cond(share.spare_rows > 0, lambda: compute(shorter), lambda: compute(share))


def _zero_unless(condition: tf.Tensor, result: Any) -> Any:
    """Uses `tf.where`, as padding may give NaN, which multiplying by zero would keep."""
    if isinstance(result, tf.IndexedSlices):
        return tf.IndexedSlices(_zero_unless(condition, result.values), result.indices, result.dense_shape)
    return None if result is None else tf.where(condition, result, tf.zeros_like(result))


def _one_if(condition: Any) -> Any:
    return tf.cast(condition, tf.int32) if tf.is_tensor(condition) else int(condition)


def _greatest_common_divisor(size: Any, count: int) -> Any:
    if not tf.is_tensor(size):
        return math.gcd(size, count)
    return tf.gather([math.gcd(remainder, count) for remainder in range(count)], size % count)
