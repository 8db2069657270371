"""The devices of a run, and all that differs from one kind of device to another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import tensorflow as tf

from trainer.backend.workers import Team

HOST = "CPU:0"


@attrs.frozen
class Hardware:
    """Where work runs: on `device` alone, or under `strategy`."""

    kind: str
    device: str = HOST
    strategy: Any = None

    def __str__(self) -> str:
        text = f"{self.replicas} {self.kind.upper()}"
        if self.replicas > 1:
            text += "s"
        if self.workers > 1:
            text += f" on {self.workers} workers"
        return text

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    @property
    def workers(self) -> int:
        if isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return self.replicas // len(self.strategy.extended.worker_devices)
        return 1

    @property
    def team(self) -> Team:
        return Team(self.strategy if self.workers > 1 else None)

    @property
    def always_xla(self) -> bool:
        """Whether the strategy applies XLA to each replica itself, so that `jit_compile` must not be added."""
        return self.kind == "tpu"

    @property
    def needs_one_shape(self) -> bool:
        """Whether every replica's share of a batch must have the same shape."""
        return self.kind == "tpu"

    @property
    def sums_int64(self) -> bool:
        """Whether its all-reduce takes int64."""
        return self.kind != "tpu"

    @property
    def checks_indices(self) -> bool:
        """Whether its kernels raise on an index out of range. XLA's never do."""
        return self.kind == "cpu"

    @property
    def convolves_slowly_under_xla(self) -> bool:
        """Whether XLA's code for some convolutions is several times slower than TensorFlow's own kernels."""
        return self.kind == "cpu"

    @property
    def takes_shortcuts(self) -> bool:
        """Whether the ops in traced/shortcuts/ are known to be faster on this device."""
        return self.kind == "cpu"

    @property
    def batches_at_once(self) -> int:
        """Concurrent batches in inference. A second one fills the cores that small ops leave idle, but takes memory."""
        return 2 if self.kind == "cpu" and self.strategy is None else 1

    @property
    def page_bytes(self) -> int:
        """The byte budget of a page: small on a CPU to fit its cache, large on an accelerator to save calls."""
        return 4 << 20 if self.kind == "cpu" else 64 << 20

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.strategy.scope() if self.strategy else tf.device(self.device))
            if self.workers > 1:
                stack.enter_context(tf.variable_creator_scope(self._make_alike))
            yield

    def _make_alike(self, create: Callable, initial_value: Any = None, **options: Any) -> Any:
        """Checks that all workers create the same variable. The chief's broadcast would hang on a mismatch."""

        def making_a_variable() -> tf.Tensor:
            value = initial_value() if callable(initial_value) else initial_value
            value = tf.convert_to_tensor(value, options.get("dtype"))
            facts = {"a variable": f"{value.dtype.name} of shape {value.shape}"}
            self.team.require_same(facts, "Build the same model on each.")
            return value

        return create(initial_value=making_a_variable, **options)
