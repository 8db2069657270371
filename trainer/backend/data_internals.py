"""The private names of `tf.data` that the package uses, each with its reason.

`tf.data` has no public way to look at the stages of a pipeline, or to make one again with another input.
`data/tf_data/probe.py` checks at run time the names that would fail silently.
"""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import nest, structure
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry, random_seed
from tensorflow.python.ops import script_ops

from trainer.backend import patching

_WRAPPED = ("_impl", "_mapped_dataset", "_dataset")  # Where file readers and ragged batches keep their real stages.
_NOT_KEPT = {"log_warning": False, "sloppy": False, "deterministic": None}  # Defaults for arguments not stored.
_DETERMINISTIC = {"default": None, "true": True, "false": False}
_stand_ins: dict[str, list[Any]] = {}  # Replacement Python functions, by their py_func token.


def wrapped_stage(stage: Any) -> Any:
    """The inner dataset to which a wrapper stage delegates, or None."""
    found = [each for name in _WRAPPED if isinstance(each := getattr(stage, name, None), tf.data.Dataset)]
    return next((each for each in found if each._variant_tensor is stage._variant_tensor), None)


def stage_inputs(stage: Any) -> list[Any]:
    wrapped = wrapped_stage(stage)
    return stage._inputs() if wrapped is None else [wrapped]


def stage_functions(stage: Any) -> list[Any]:
    """The stage's user functions, such as a map's. Each has its trace in `.function`."""
    return stage._functions() if wrapped_stage(stage) is None else []


def stage_tensors(stage: Any) -> list[tf.Tensor]:
    """What `from_tensor_slices` was given."""
    return getattr(stage, "_tensors", [])


def stage_setting(stage: Any, name: str) -> Any:
    """An argument that a stage was made with, such as its seed, buffer_size, batch_size or filename, or None."""
    value = getattr(stage, f"_{name}", None)
    return tf.get_static_value(value) if tf.is_tensor(value) else value


def stage_arguments(stage: Any) -> dict[str, Any] | None:
    """The constructor arguments that rebuild the stage, or None if one is lost. Stages store them as `_<name>`."""
    arguments = {}
    for name, parameter in inspect.signature(type(stage)).parameters.items():
        kept = [key for key in (f"_{name}", f"_{name}_t", f"_input_{name}") if key in vars(stage)]
        if kept:
            value = vars(stage)[kept[0]]
            if name == "buffer_size":  # In TensorFlow 2.19, prefetch accepts no tensor inside a graph.
                value = tf.get_static_value(value).item() if tf.is_tensor(value) else value
            arguments[name] = _DETERMINISTIC.get(value, value) if name == "deterministic" else value
        elif name in _NOT_KEPT:
            arguments[name] = _NOT_KEPT[name]
        elif parameter.default is parameter.empty:
            return None
    return arguments


def flat_structure(spec: Any) -> dict[str, Any]:
    """The `output_types` and `output_shapes` attributes of a raw dataset op."""
    types, shapes = structure.get_flat_tensor_types(spec), structure.get_flat_tensor_shapes(spec)
    return {"output_types": types, "output_shapes": shapes}


def call_in_place_of(function: Any, name: str, arguments: tuple[Any, ...], *extra: tf.Tensor) -> Any:
    """Calls the registered function `name` as its stage would call `function`, with `extra` after the captures."""
    spec, traced = function._input_structure, function.function
    flat = structure.to_tensor_list(spec, arguments if type(spec) is tuple else arguments[0])
    call = tf.raw_ops.StatefulPartitionedCall if is_stateful(traced) else tf.raw_ops.PartitionedCall
    types = [output.dtype for output in traced.outputs]
    results = call(args=[*flat, *traced.captured_inputs, *extra], Tout=types, f=name)
    return structure.from_compatible_tensor_list(function.output_structure, list(results))


def is_stateful(traced: Any) -> bool:
    return traced.function_def.signature.is_stateful


def python_of(function: Any) -> Callable:
    return function._func


def traced_again(function: Any) -> tf.Graph:
    wrapper = structured_function.StructuredFunctionWrapper
    return wrapper(function._func, "Dataset.map()", input_structure=function._input_structure).function.graph


def map_elements(function: Callable, *structures: Any) -> Any:
    """Like `tf.nest.map_structure`, but with `tf.data`'s nesting rules."""
    return nest.map_structure(function, *structures)


def living_variables(graph: tf.Graph) -> list[tf.Variable]:
    """`graph.variables` without the freed ones, on which it raises. `set_random_seed` frees Keras's generator."""
    return [variable for reference in graph._weak_variables if (variable := reference()) is not None]


def variable_shape(handle: tf.Tensor) -> list[int] | None:
    """The shape of the variable behind a handle, or None for another kind of resource."""
    found = getattr(getattr(handle, "_handle_data", None), "shape_and_type", None)
    return [axis.size for axis in found[0].shape.dim] if found else None


def automatic_seeds(name: str, graph: tf.Graph) -> dict[str, int]:
    """How many op seeds TensorFlow auto-assigned (0, 1, ...) in this function and each nested one, by name."""
    found = {name: random_seed._graph_to_seed_dict.get(graph, 0)}
    for inner in graph._functions.values():
        if inner._cached_graph is not None:
            found |= automatic_seeds(tf.compat.as_text(inner.name), inner._cached_graph)
    return found


def op_signature(op_type: str) -> Any:
    return op_def_registry.get(op_type)


def register_function(definition: Any) -> None:
    """Adds a FunctionDef to the runtime, so that ops can call it by name."""
    context.context().add_function_def(definition)


def unregister_function(name: str) -> None:
    with contextlib.suppress(tf.errors.OpError, TypeError, AttributeError):  # The runtime may have been shut down.
        context.remove_function(name)


def python_function(token: str) -> Callable:
    """The user's function behind a `numpy_function` or a `py_function`."""
    registered = script_ops._py_funcs._funcs[token]
    return registered._func if isinstance(registered, script_ops.EagerFunc) else registered


@contextlib.contextmanager
def python_function_replaced(token: str, function: Callable) -> Iterator[None]:
    """Swaps the function behind a py_func token, on every thread. TensorFlow looks the token up at each call."""
    stand_in = function
    if isinstance(registered := script_ops._py_funcs._funcs[token], script_ops.EagerFunc):
        stand_in = copy.copy(registered)
        vars(stand_in)["_func"] = function
    _stand_ins.setdefault(token, []).append(stand_in)
    try:
        with patching.replaced(script_ops._py_funcs, "get", _look_up):
            yield
    finally:
        _stand_ins[token].remove(stand_in)


def _look_up(token: str, default: Any = None) -> Any:
    return next(reversed(_stand_ins.get(token, [])), None) or script_ops._py_funcs._funcs.get(token, default)


def next_of(handle: tf.Tensor, specs: list[tf.TensorSpec]) -> Callable[[], list[tf.Tensor]]:
    """A fast `IteratorGetNext`: its attributes are converted once, not for each batch as in the public op."""
    types = [spec.dtype.as_datatype_enum for spec in specs]
    shapes = [None if spec.shape.rank is None else spec.shape.as_list() for spec in specs]
    attributes = ("output_types", types, "output_shapes", shapes)
    return functools.partial(
        execute.quick_execute, b"IteratorGetNext", len(specs), [handle], attributes, context.context()
    )


def shape_of(leaf: Any) -> tuple[int | None, ...]:
    """The shape of a dense, sparse or ragged tensor. Avoids `TensorShape`, whose cost per batch slows small models."""
    return leaf._shape_tuple() if isinstance(leaf, tf.Tensor) else tuple(leaf.shape)


def state_parts(iterator_state: tf.Tensor) -> Iterator[Any]:
    """Splits a saved iterator into a proto per stage, whose `metadata` is the stage's path and keys joined by "@@"."""
    for part in tf.unstack(iterator_state):
        content = tensor_pb2.TensorProto.FromString(tf.io.serialize_tensor(part).numpy()).tensor_content
        start = next(index for index, byte in enumerate(content) if byte < 0x80) + 1  # Skip the varint length prefix.
        yield tensor_pb2.VariantTensorDataProto.FromString(content[start:])


def state_from_parts(parts: list[Any]) -> tf.Tensor:
    proto = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=parts)
    proto.tensor_shape.dim.add(size=len(parts))
    return tf.io.parse_tensor(proto.SerializeToString(), tf.variant)


def is_restorable(iterator_state: tf.Tensor, shuffles: int = 0) -> bool:
    """Whether restoring a saved iterator would continue exactly as the live one does, judged from its keys.

    Not if it stores an error met while prefetching, which would be raised again even after the data is fixed. Nor if it
    holds fewer than `shuffles` shuffles: one that has just run out is omitted, with its count of passes.
    """
    for part in tf.unstack(iterator_state):
        encoded = tf.io.serialize_tensor(part).numpy()
        if re.search(rb"@@[ -?A-~]*(error_message|status_msg)", encoded):
            return False
        shuffles -= b"@@epoch_num_random_samples" in encoded
    return shuffles <= 0
