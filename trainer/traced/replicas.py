"""Runs code on each replica's share of a batch, and all-reduces their results and their changes to variables.

Between batches every replica holds the same value of every variable. So a checkpoint needs one copy, and fits any
number of devices.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import graphs, internals, patching
from trainer.backend.hardware import HOST, Hardware
from trainer.backend.variables import Backup, is_seed, is_total, raw, read
from trainer.data.stream import rows
from trainer.traced import gathering
from trainer.traced.shares import Division, Share, on_own_rows

_SEED_OFFSET = 1_000_003
_COLLECTIVES = {"CrossReplicaSum", "AllToAll", "CollectivePermute", "CollectiveReduceV2", "CollectiveGatherV2"}
_LIMB_SHIFTS = (0, 16, 32, 48)
# Bucketing overlaps the all-reduce of the last layers' gradients with the rest of the backward pass.
_IN_BUCKETS = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=32 << 20)


class Replicas:
    def __init__(
        self, hardware: Hardware, layers: Sequence[Any], written: Sequence[Any] = (), graph: tf.Graph | None = None
    ) -> None:
        """`written` are the variables that the user's code may change, and `graph` is a trace of that code."""
        self._strategy, self.count, self._layers = hardware.strategy, hardware.replicas, layers
        self._hardware, self.written = hardware, written
        self._division = Division(self.count, hardware.needs_one_shape, has_collectives(layers, graph))
        local = [variable for variable in written if self._is_local(variable)]
        self._seeds = [raw(variable) for variable in local if is_seed(variable)]
        others = [raw(variable) for variable in local if not is_seed(variable)]
        self._needs_sync = [variable for variable in others if variable.dtype.is_floating or variable.dtype.is_integer]
        plain = [each for each in layers if isinstance(each, keras.layers.BatchNormalization) and each.built]
        plain = [each for each in plain if not getattr(each, "renorm", False)]
        moving = {id(raw(each)) for layer in plain for each in (layer.moving_mean, layer.moving_variance)}
        self.write_only = [variable for variable in self._needs_sync if is_total(variable) or id(variable) in moving]
        """Metrics and moving statistics. No training batch reads them, so their all-reduce can wait for the step's."""

    def _is_local(self, variable: Any) -> bool:
        """Whether a replica's write reaches only its own copy."""
        if self.count == 1 or not self._strategy.extended.variable_created_in_scope(raw(variable)):
            return False
        return raw(variable).aggregation == tf.VariableAggregation.NONE or _is_summed_on_read(variable)

    def each(self, function: Callable, *arguments: Any) -> Any:
        if self._strategy is None:
            return function(*arguments)

        def replica_step(*arguments: Any) -> Any:  # A TPU needs a function with a name.
            with tf.name_scope("replica"):  # Or a TPU refuses the variables of a layer whose name starts with "_".
                return function(*arguments)

        options = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
        with internals.undivided_losses(), internals.losses_by_thread(self._layers), internals.tpu_variables_listed():
            return self._strategy.run(patching.carried(replica_step), args=arguments, options=options)

    def first(self, results: Any) -> Any:
        if self._strategy is None:
            return results
        return self._strategy.experimental_local_results(results)[0]

    def on_host(self) -> contextlib.AbstractContextManager:
        """The device scope for splitting batches. With no strategy it does nothing, as the device holds the data."""
        return tf.device(HOST) if self._strategy else contextlib.nullcontext()

    @property
    def devices(self) -> list[str]:
        """The device that stages each local replica's next share. For TPU cores that is the host."""
        cores = self._strategy.extended.worker_devices
        return [HOST] * len(cores) if self._hardware.always_xla else list(cores)

    def shares(self, batch: Any) -> list[Share]:
        """The shares of this process's replicas."""
        if self.count == 1:
            return [Share(batch, 1, rows(batch), 0)]
        first = self._hardware.team.rank * len(self.devices)
        return [self._division.share(batch, first + place) for place in range(len(self.devices))]

    def distribute(self, shares: list[Share]) -> Any:
        """Packs the shares into one per-replica argument for `each`."""
        if self.count == 1:
            return shares[0]
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: shares[context.replica_id_in_sync_group % len(shares)]
        )

    def if_counted(self, tensor: tf.Tensor, share: Share) -> tf.Tensor:
        """The tensor, or zeros on a replica that only repeats another's rows or has none."""
        if self.count == 1:
            return tensor
        return tf.where(share.counted > 0, tensor, tf.zeros_like(tensor))

    def apart(self, tensor: tf.Tensor, share: Share) -> tf.Tensor:
        """The tensor at this replica's index on a new first axis, with zeros elsewhere. Its all-reduce is a gather."""
        is_ours = tf.reshape(tf.range(self.count) == share.replica, [-1] + [1] * tensor.shape.rank)
        return tf.where(is_ours, tensor[None], tf.zeros_like(tensor)[None])

    def summed(self, compute: Callable[[Share], Any], share: Share) -> Any:
        """On a replica: the all-reduced result of `compute`. It also syncs the variables that `compute` changed."""
        return self._compute(compute, share, sums_results=True)

    def unsummed(self, compute: Callable[[Share], Any], share: Share) -> Any:
        """Like `summed`, but the result and the changes to the `write_only` variables are not all-reduced."""
        return self._compute(compute, share, sums_results=False)

    def _compute(self, compute: Callable[[Share], Any], share: Share, sums_results: bool) -> Any:
        if self.count == 1:
            return compute(share)
        waiting = set() if sums_results else set(map(id, self.write_only))
        drifting = [variable for variable in self._needs_sync if id(variable) not in waiting]
        before = [read(variable) for variable in drifting]
        offset = tf.stack([share.replica * _SEED_OFFSET, 0])  # Or every replica would draw the same dropout mask.
        for seed in self._seeds:
            seed.assign_add(tf.cast(offset, seed.dtype))
        with gathering.of_the_whole_batch(share):
            results = on_own_rows(compute, share)
        for seed in self._seeds:
            seed.assign_sub(tf.cast(offset, seed.dtype))
        changes = [self._change(variable, old, share) for variable, old in zip(drifting, before, strict=True)]
        if sums_results:
            changes, results = self.all_sum((changes, results))
        else:
            changes = self.all_sum(changes)
        for variable, old, change in zip(drifting, before, changes, strict=True):
            variable.assign(old + tf.cast(tf.reduce_max(change, 0), old.dtype))
        return results

    def switch(self, index: tf.Tensor, branches: Sequence[Callable[[], object]], has_collectives: bool) -> None:
        """On a replica: runs one of the branches. `index` must be the same on all replicas."""

        def for_effect(run: Callable, *arguments: Any) -> Callable[[], tuple[()]]:
            return lambda: (run(*arguments), ())[1]

        if not has_collectives or self.count == 1 or self._hardware.always_xla:
            _choose(index, [for_effect(branch) for branch in branches])
            return

        # Each replica is traced on its own thread, and threads cannot join a collective from separate branches.
        def for_all(strategy: tf.distribute.Strategy, index: Any, branches: Sequence[Any]) -> None:
            run = patching.carried(lambda branch: branch())
            _choose(self.first(index), [for_effect(strategy.run, run, (branch,)) for branch in branches])

        tf.distribute.get_replica_context().merge_call(for_all, args=(index, list(branches)))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """On a replica: restores `written` on exit, in cross-replica context so that the writes are not aggregated."""
        context = tf.distribute.get_replica_context()
        backup = context.merge_call(lambda _: Backup(self.written))
        yield
        context.merge_call(lambda _: backup.restore())

    def _change(self, variable: Any, old: tf.Tensor, share: Share) -> tf.Tensor:
        """This replica's change, with a new first axis. The caller all-reduces it and takes the max over that axis.

        A metric's total moves by the sum, and a moving mean by the average. An integer, such as the counter of a
        `tf.random.Generator`, moves as far as on the replica that moved it most.
        """
        new = read(variable)
        change = tf.where(new == old, tf.zeros_like(old), new - old)  # inf - inf is NaN.
        if old.dtype.is_integer:
            change = tf.cast(change, tf.int64)
        if is_total(variable):
            return self.if_counted(change, share)[None]
        if _is_summed_on_read(variable):
            return self.if_counted(change, share)[None] / self.count
        busy = self.count
        if tf.is_tensor(share.busy):  # An idle replica ran on padding, and may hold NaN.
            change, busy = self.if_counted(change, share), tf.reduce_sum(tf.cast(share.busy, change.dtype))
        if old.dtype.is_floating:
            return change[None] / busy
        return self.apart(change, share)

    def joined(self, outputs: Any, shares: Share) -> Any:
        """The replicas' outputs in the order of the batch's rows."""
        if self.count == 1:
            return self.first(outputs)
        size = self.first(shares.global_rows)
        replica_rows = self.first(shares.replica_rows) if tf.nest.flatten(shares.replica_rows) else ()

        def join(output: Any) -> tf.Tensor:
            return self._division.without_repeats(self._strategy.gather(output, axis=0), size, replica_rows)

        return tf.nest.map_structure(join, outputs)

    def all_sum(self, structure: Any) -> Any:
        """On a replica: an all-reduce of the tensors in a structure. Those that come last in it are sent first."""
        flat = tf.nest.flatten(structure)
        dtypes = dict.fromkeys(tensor.dtype for tensor in flat if tensor is not None)
        for dtype in dtypes:  # NCCL packs one type at a time.
            places = [i for i, tensor in enumerate(flat) if tensor is not None and tensor.dtype == dtype]
            tensors = [tf.identity(flat[place]) for place in places]  # A worker refuses a tensor with no device.
            if dtype == tf.int64 and not self._hardware.sums_int64:
                sums = [_sum_in_limbs(tensor) for tensor in tensors]
            else:
                sums = tf.distribute.get_replica_context().all_reduce("sum", tensors, _IN_BUCKETS)
            for place, total in zip(places, sums, strict=True):
                flat[place] = total
        return tf.nest.pack_sequence_as(structure, flat)


def _is_summed_on_read(variable: Any) -> bool:
    """True of a metric made in the user's strategy scope. Each copy holds an equal part of the total."""
    variable = raw(variable)
    is_on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
    return is_on_read and variable.aggregation == tf.VariableAggregation.SUM and variable.dtype.is_floating


def has_collectives(layers: Sequence[Any], graph: tf.Graph | None) -> bool:
    """Whether the user's code runs a collective on a TPU or on workers. With no graph, guesses from the layers."""
    if graph is None:
        return any(getattr(layer, "synchronized", False) for layer in layers)
    return not _COLLECTIVES.isdisjoint(graphs.op_types(graph))


def _sum_in_limbs(tensor: tf.Tensor) -> tf.Tensor:
    """The exact sum of int64 over replicas, through int32. Sixteen bits at a time leave room for the carries."""
    shifts = tf.constant(_LIMB_SHIFTS, tf.int64)
    limbs = tf.bitwise.bitwise_and(tf.bitwise.right_shift(tensor[..., None], shifts), 0xFFFF)
    sums = tf.distribute.get_replica_context().all_reduce("sum", tf.cast(limbs, tf.int32))
    return tf.reduce_sum(tf.bitwise.left_shift(tf.cast(sums, tf.int64), shifts), -1)


def _choose(index: tf.Tensor, branches: Sequence[Callable]) -> Any:
    """Nested `tf.cond`s. With `tf.switch_case`, XLA spends minutes trying to constant-fold the index."""
    *others, last = branches
    if not others:
        return last()
    return tf.cond(tf.equal(index, len(others)), last, lambda: _choose(index, others))
