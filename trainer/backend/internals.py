"""The private names of TensorFlow and Keras that the package uses, each with its reason.

Optimizers, `tf.data` and the like have `*_internals.py` files of their own. A test fails when a name moves, and
`compatibility.py` checks at run time the names that would fail silently.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import tensorflow as keras_backend
from keras.src.backend.common import global_state
from keras.src.losses import loss as keras_loss
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.distribute import distribute_utils, tpu_values
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels

from trainer.backend import patching

_CROSS_ENTROPIES = getattr(keras_backend, "ops", keras_backend).nn  # Keras 3.16 has moved it under `ops`.
KERAS_OWN_METRICS = ("_metrics/", "_loss_tracker", "_compile_")
"""Attribute paths under which Keras tracks a layer's metrics a second time, and those of `compile`."""


def all_layers(model: Any) -> list[Any]:
    """The model and every layer under it. `Model.layers` stops at a layer that is not a model."""
    return model._flatten_layers()


def sublayers(layer: Any) -> list[Any]:
    """The layer's direct children."""
    return layer._flatten_layers(include_self=False, recursive=False)


def count_of_automatic_names(stem: str) -> int:
    """How many names Keras has made from this stem on this thread: "dense", "dense_1" and so on."""
    return global_state.get_global_attribute("object_name_uids", {}).get(stem, 0)


def clear_losses(model: Any) -> None:
    """Drops `add_loss` tensors. Keras keeps them until the model's next call, so they may belong to another trace."""
    model._clear_losses()


class _ListByThread(threading.local, collections.UserList):
    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


@contextlib.contextmanager
def losses_by_thread(layers: Iterable[Any]) -> Iterator[None]:
    """Makes `add_loss` lists thread-local, as interleaved replica threads would clear each other's terms."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            losses = layer._losses if isinstance(layer._losses, _ListByThread) else _ListByThread()
            stack.enter_context(patching.replaced(layer, "_losses", losses))
        yield


def added_losses(layers: Iterable[Any]) -> list[Any]:
    """What `add_loss` and activity regularizers gave. `model.losses` mixes in the regularizers of the weights."""
    return [term for layer in layers for term in layer._get_own_losses()]


def set_own_trainable(layer: Any, trainable: bool) -> None:
    """Sets `trainable` on this layer alone. The public setter also sets all sublayers and weights."""
    vars(layer)["_trainable"] = trainable


def built_shape(normalization: Any) -> list[int | None]:
    """The input shape from which a `Normalization` made its weights."""
    return list(normalization._build_input_shape)


def vocabulary(lookup: Any) -> list[Any]:
    """The vocabulary with special tokens; empty before `adapt`. Words are bytes, as they may be invalid UTF-8."""

    def decoded(_: Callable, words: tf.Tensor) -> list[str]:
        return [word.decode(lookup.encoding, "surrogateescape") for word in words.numpy()]

    if not int(lookup.lookup_table.size()):
        return []
    if not isinstance(lookup, keras.layers.StringLookup):
        return lookup.get_vocabulary()
    with patching.wrapped(lookup, "_tensor_vocab_to_numpy", decoded):
        return [word.encode("utf-8", "surrogateescape") for word in lookup.get_vocabulary()]


def mask_of(tensor: Any) -> Any:
    """The mask that Keras has attached to a tensor, or None."""
    return getattr(tensor, "_keras_mask", None)


def read_only_inputs(op: tf.Operation) -> list[int]:
    """The indices of the resource inputs that a call, a branch or a loop only reads."""
    if "_read_only_resource_inputs" not in op.node_def.attr:
        return []
    return op.get_attr("_read_only_resource_inputs")


def whole_variable(variable: Any) -> Any:
    """The mirrored variable of which this is one replica's copy, or else itself."""
    return distribute_utils.value_container(variable)


def read_rows(table: tf.Variable, ids: tf.Tensor) -> tf.Tensor:
    """Gathers from the replica's own copy. `tf.gather` on a mirrored variable would copy the whole table."""
    if isinstance(table, tf.distribute.DistributedValues) and not isinstance(table, tpu_values.TPUVariableMixin):
        return tf.gather(table._get(), ids)
    return tf.gather(table, ids)


def handles(variable: Any) -> list[tf.Tensor]:
    """What a graph may capture for a variable: the handle of each copy, and on a TPU one that packs them all."""
    found = [copy.handle for copy in getattr(variable, "values", [variable])]
    packed = getattr(variable, "_packed_var", None)
    return found if packed is None else [*found, packed.packed_handle]


def tpu_variables_listed() -> contextlib.AbstractContextManager:
    """Makes `graph.variables` list every variable used in a TPU computation, not only the trainable ones."""

    def listed_handle(handle: Callable, variable: Any) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        if isinstance(graph, tf.__internal__.FuncGraph):
            graph.watch_variable(whole_variable(variable).values[0])
        return handle(variable)

    return patching.wrapped(tpu_values.TPUVariableMixin, "handle", listed_handle)


@contextlib.contextmanager
def keras_globals(values: dict[str, Any]) -> Iterator[None]:
    """Sets entries of Keras's thread-local state, and restores them on leaving."""
    before = {name: keras_global(name) for name in values}
    try:
        for name, value in values.items():
            global_state.set_global_attribute(name, value)
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


def keras_global(name: str) -> Any:
    return global_state.get_global_attribute(name)


def global_seed_generator(generator: Any) -> Any:
    """Swaps this thread's generator behind `keras.random.*(seed=None)`, and returns the old one."""
    previous = keras_global("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    return previous


def divides_losses_where_expected() -> bool:
    return "scale_loss_for_distribution" in keras_loss.reduce_values.__code__.co_names


def undivided_losses() -> contextlib.AbstractContextManager:
    """Stops Keras loss objects from dividing by the number of replicas, so that every scalar is a plain mean."""
    return patching.wrapped(keras_loss, "scale_loss_for_distribution", lambda _, value: value)


def probabilities_noted(found: list[Any]) -> contextlib.AbstractContextManager:
    """Appends to `found` each tensor that a Keras cross-entropy treats as probabilities with no known logits."""

    def get_logits(plain: Callable, *arguments: Any, **options: Any) -> Any:
        output, are_logits = plain(*arguments, **options)
        if not are_logits:
            found.append(output)
        return output, are_logits

    return patching.wrapped(_CROSS_ENTROPIES, "_get_logits", get_logits)


def with_autograph(function: Callable) -> Callable:
    """AutoGraph for one function inside a trace that has it off. `to_graph` loses the user's lines from errors."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled, user_requested=True)


def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_in_this_process(device: str) -> bool:
    """Whether the device is local. A worker's own devices and a pod's remote ones have names of the same form."""
    return device.startswith(f"{context.context().host_address_space()}/")


def add_logical_cpus(count: int) -> None:
    """Adds logical CPUs even after the runtime has started, when the public call raises. Works only once."""
    context.context().set_logical_cpu_devices(count)


@functools.cache
def _register_xla_kernels() -> None:
    with tf.device("CPU:0"):
        tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.constant(0))


def has_xla_kernel(op_type: str) -> bool:
    """Looks in the kernel registry. Compiling would stop at the first unsupported op, and `check` names them all."""
    _register_xla_kernels()
    return any(kernel.device_type == "XLA_CPU_JIT" for kernel in kernels.get_registered_kernels_for_op(op_type).kernel)


def set_message(error: tf.errors.OpError, message: str) -> None:
    """Edits the read-only `message` in place. A new error would lose the old one's notes and exception chain."""
    error._message = message


def write_event(writer: Any, event: bytes) -> None:
    """Writes a serialized event. `tf.summary` cannot write a session log, or an event with its original time."""
    with tf.device("CPU:0"):
        tf.raw_ops.ImportEvent(writer=writer._resource, event=tf.constant(event))
