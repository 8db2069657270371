"""The in-graph loop over a page's batches, with no return to Python between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import tensorflow as tf

from trainer.data import Form
from trainer.traced.replicas import Replicas, Share
from trainer.traced.staging import Staging

Work = Callable[[Share, tf.Tensor], tuple[list[tf.Tensor], Any]]
"""(the replicas' shares of a batch, its line of the plan) -> (outputs, whether to go on)"""


class Result(NamedTuple):
    done: tf.Tensor
    """How many batches have run."""
    outputs: list[tf.Tensor]
    """Each output of those batches, joined on the first axis."""


@attrs.frozen(eq=False)
class PageLoop:
    form: Form
    work: Work
    replicas: Replicas
    outputs: Sequence[tf.TensorSpec]
    """The specs of one batch's outputs."""
    capacity: int | None = None
    """The maximum number of batches, for XLA, which needs buffers of a fixed size."""
    at_once: int = 1

    def __call__(self, tensors: Sequence[tf.Tensor], plan: tf.Tensor, start: tf.Tensor, count: tf.Tensor) -> Result:
        devices, pod = self.replicas.devices if self.replicas.count > 1 else [], self.form.pod
        if pod:
            devices = [pod[place * len(pod) // len(devices)] for place in range(len(devices))]
        staging = Staging(devices) if devices and not tf.executing_eagerly() else None

        def shares_of(index: Any) -> list[Share]:
            with self.replicas.on_host():  # Or the gather goes to the first accelerator, and the whole page with it.
                return self.replicas.shares(self.form.to_divide(tensors, start + index))

        def next_batch(done: tf.Tensor, _: Any, lists: list[tf.TensorArray]) -> Any:
            shares = staging.take() if staging else shares_of(done)
            outputs, go_on = self.work(self.replicas.distribute(shares), tf.gather(plan, done))
            if staging:
                staging.put(shares_of(tf.minimum(done + 1, count - 1)))
            written = [each.write(done, output) for each, output in zip(lists, outputs, strict=True)]
            return done + 1, tf.convert_to_tensor(go_on), written

        first = tf.constant(0)
        if staging:
            staging.clear()  # An earlier call that failed may have left a batch staged.
            with tf.control_dependencies(staging.put(shares_of(0))):
                first = tf.identity(first)
        size = self.capacity or count
        lists = [tf.TensorArray(spec.dtype, size, element_shape=spec.shape, infer_shape=False) for spec in self.outputs]
        # A `for` over tf.range(count) would make XLA compile again for each count.
        done, _, lists = tf.while_loop(
            lambda done, go_on, _: (done < count) & go_on,
            next_batch,
            (first, tf.constant(True), lists),
            parallel_iterations=self.at_once,
        )
        if staging:
            with tf.control_dependencies([done]):
                staging.clear()
        return Result(done, [each.concat() for each in lists])
