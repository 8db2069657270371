"""`Sharded` on a TPU pod: one stream per host. Their pages are combined without moving data between hosts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend.hardware import Hardware
from trainer.data import hosts, pages, pod
from trainer.data.batches import Batches
from trainer.data.sharded import Shard
from trainer.data.source import Batch, Description, with_rows
from trainer.data.stream import Form, OtherData, Page


class PodShards:
    state_is_local = False

    def __init__(self, open_shard: Callable[[Shard], Batches], name: str, hardware: Hardware) -> None:
        self._open_shard, self._name, self._hardware = open_shard, name, hardware
        self._shards: list[Batches] = []
        self._open(pod.host_devices(hardware))

    def _open(self, devices: tuple[str, ...]) -> None:
        self.close()
        self._devices, self._shards = devices, []
        for index, device in enumerate(devices):
            with tf.device(device):
                self._shards.append(self._open_shard(Shard(index, len(devices))))
        first = self._shards[0]
        facts = [(shard.length, shard.batch_size, shard.endless) for shard in self._shards]
        self.length, self.batch_size, self.endless = hosts.whole(facts)
        self.spec = tf.nest.map_structure(
            lambda spec: with_rows(spec, spec.shape[0] and self.batch_size) if spec.shape.rank else spec, first.spec
        )
        self.dataframe_columns, self.uses_batch_size = first.dataframe_columns, first.uses_batch_size

    @property
    def waited_seconds(self) -> float:
        return sum(shard.waited_seconds for shard in self._shards)

    @property
    def batches_left(self) -> int | None:
        return self.length and max(shard.batches_left or 0 for shard in self._shards)

    def peek(self) -> Any:
        return tf.nest.pack_sequence_as(self.spec, self._joined(self._each(Batches.first)))

    def preview(self) -> Page:
        return self._page(self._each(Batches.preview), [[first] for first in self._each(Batches.first)])

    def take(self, limit: int) -> Page:
        offers = self._each(Batches.offer, repeat(limit))
        agreed = hosts.agreed([hosts.offer(batches) for batches in offers], 1, self._name)
        if (changes := np.flatnonzero((agreed.counts != agreed.counts[0]).any(axis=1))).size:
            agreed = agreed._replace(counts=agreed.counts[: changes[0]], ends_pass=False)
        parts = self._each(Batches.accept, offers, repeat(agreed))
        return self._page(parts, [batches[: len(agreed.counts)] for batches in offers])

    def commit(self) -> None:
        for shard in self._shards:
            shard.commit()

    def finish_pass(self) -> None:
        for shard in self._shards:
            shard.finish_pass()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for shard in self._shards:
                stack.enter_context(shard.hold())
            yield

    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for caveats in self._each(Batches.caveats) for caveat in caveats))

    def describe(self) -> Description:
        return self._shards[0].describe()

    def batch_checksum(self) -> int | None:
        return None

    def get_state(self, unread: int = 0) -> dict[str, Any]:
        states = self._each(Batches.get_state, repeat(unread))
        if len(states) == 1:
            return states[0]
        common = {"passes": states[0]["passes"], "position": states[0]["position"]}
        return common | {"shards": len(states), "hosts": states}

    def set_state(self, state: dict[str, Any], progress: bool = False, strict: bool = False) -> None:
        """A run that began with one shard, as on a single host, resumes with one shard."""
        count = state.get("shards", 1)
        if count == 1:
            self._open(self._devices[:1])
        elif count != len(self._shards):
            raise (OtherData if strict else ValueError)(hosts.other_shards(self._name, count, len(self._shards)))
        common = {"passes": state["passes"], "position": state["position"]}  # The part that holds for every shard.
        states = state.get("hosts") or [state if count == 1 else common] * count
        self._each(Batches.set_state, states, repeat(progress), repeat(strict))

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _each(self, method: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        """Calls `method` on each shard, on that shard's host. Each of `arguments` has one value per shard."""
        results = []
        for device, *own in zip(self._devices, self._shards, *arguments, strict=False):
            with tf.device(device):
                results.append(method(*own))
        return results

    def _page(self, parts: list[Page], batches: list[list[Batch]]) -> Page:
        """Combines the shards' pages. Batches that do not divide evenly over the cores go through the first host."""
        first, cores = parts[0], self._hardware.replicas // len(parts)
        if len(parts) == 1:
            return first
        is_even = all(each and each[0].own_rows and not each[0].own_rows % cores for each in batches)
        if is_even and first.form.layout == "stacked" and all(part.form == first.form for part in parts):
            tensors = [tensor for part in parts for tensor in part.tensors]
            return Page(Form("stacked", first.form.spec, pod=self._devices), tensors, 0, first.count, first.ends_pass)
        joined = [self._joined(list(line)) for line in zip(*filter(None, batches), strict=True)]
        spec = tf.nest.pack_sequence_as(self.spec, [tf.type_spec_from_value(leaf) for leaf in joined[0]])
        return Page(Form("boxed", spec), pages.box(joined), 0, first.count, first.ends_pass)

    def _joined(self, batches: list[Batch]) -> list[Any]:
        columns = list(zip(*(batch.leaves for batch in batches if batch.own_rows), strict=True))
        if not columns:
            raise ValueError(f"{self._name} is empty on every host. Check its files and filters.")
        if any(len({tuple(leaf.shape[1:]) for leaf in column}) > 1 for column in columns):
            raise ValueError(
                f"The shards of {self._name} give batches of different shapes, and a TPU's cores need one. Pad them "
                "to one length, as padded_batch does when given padded_shapes."
            )
        return [tf.concat(column, 0) if column[0].shape.rank else column[0] for column in columns]
