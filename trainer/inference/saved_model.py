"""Writes an endpoint as a SavedModel that needs only TensorFlow, and checks the result against the model."""

import gc
import re
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import files, graphs, internals, saved_model_internals
from trainer.backend.variables import Backup, raw, unique
from trainer.inference import endpoints
from trainer.inference.endpoints import Endpoint
from trainer.model.built import Built

_TOLERANCE, _TOLERANCE_16_BIT = 1e-3, 5e-2  # Relative to the largest output: eager and graph code round differently.
_MOST_TIES = 0.1  # The share of integer outputs that rounding may flip, as under an argmax.


def write(built: Built, endpoint: Endpoint, folder: str) -> None:
    graph = endpoints.trace(built, endpoint.function, endpoint.specs).graph
    if in_python := graphs.PYTHON & graphs.op_types(graph):
        raise ValueError(
            f"The model runs Python code ({graphs.named(set(in_python), graph)}), which a SavedModel cannot hold. "
            "Write that part with TensorFlow's ops, or export the rest with call=."
        )
    root = tf.train.Checkpoint()  # A plain object that tracks its attributes.
    owners = _owners(built, graph)
    root.variables = [owner for owner in owners if isinstance(owner, tf.Variable)]
    root.trainable_variables = [variable for variable in root.variables if variable.trainable]
    root.non_trainable_variables = [variable for variable in root.variables if not variable.trainable]
    root.captured = tf.train.Checkpoint(owners=owners)
    root.itself = root  # A reference cycle, so that `load(path).signatures[name](...)` does not free the weights.
    exact = tf.function(endpoint.function, input_signature=endpoint.specs, autograph=False)
    root.serve = _with_overloads(endpoint) or exact
    saved_model_internals.keep_alive(root.serve, root.captured)
    for_servers = _with_flat_names(exact, endpoint.specs)
    options = tf.saved_model.SaveOptions(experimental_io_device=_this_host())
    tf.saved_model.save(root, folder, {"serve": for_servers, "serving_default": for_servers}, options)
    _check(built, endpoint, graph, folder)


def _this_host() -> str:
    """This machine's device for file I/O. A pod's hosts hold the variables, but the folder is here."""
    with files.on_this_host():
        return tf.zeros([]).device


def _owners(built: Built, graph: tf.Graph) -> list[Any]:
    """The variables, lookup tables and tokenizers that the graph uses, be they in a layer, a closure or a global."""
    handles = [id(tensor) for tensor in graph.external_captures if tensor.dtype == tf.resource]
    known = [*graphs.variables(graph), *map(raw, built.variables().values())]  # A graph does not list TPU variables.
    owners = {id(handle): variable for variable in known for handle in internals.handles(variable)}
    if not owners.keys() >= set(handles):
        for each in gc.get_objects():
            if issubclass(type(each), tf.saved_model.experimental.TrackableResource):
                owners |= dict.fromkeys(map(id, vars(each).values()), each)
    return unique(owners[handle] for handle in handles if handle in owners)


def _with_overloads(endpoint: Endpoint) -> Any:
    """Where the data and the model's `Input`s differ, as uint8 pixels and a float32 `Input` do, `serve` takes both.

    A single signature would reject one of them, or silently round a NumPy array of floats to integers.
    """

    def key(specs: list[Any]) -> str:
        return repr(tf.nest.map_structure(lambda spec: (type(spec), spec.shape, spec.dtype), specs))

    if endpoint.declared is None or key(endpoint.declared) == key(endpoint.specs):
        return None
    forms = [endpoint.specs, endpoint.declared]
    forms += [tf.nest.map_structure(_as_numpy_makes_it, specs) for specs in forms]
    serve = tf.function(endpoint.function, autograph=False)
    for specs in {key(specs): specs for specs in forms}.values():
        serve.get_concrete_function(*specs)
    return serve


def _as_numpy_makes_it(spec: Any) -> Any:
    if not isinstance(spec, tf.TensorSpec) or not (spec.dtype.is_floating or spec.dtype.is_integer):
        return spec
    return tf.TensorSpec(spec.shape, tf.float64 if spec.dtype.is_floating else tf.int64)


def _with_flat_names(serve: Any, specs: list[Any]) -> Any:
    """Wraps `serve` for a serving signature, whose inputs and outputs are named dense tensors."""
    flat = tf.nest.flatten(specs, expand_composites=True)
    names = [re.sub(r"\W", "_", name) for name in _names(specs[0] if len(specs) == 1 else specs, "input")]

    def serving(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = serve(*tf.nest.pack_sequence_as(specs, tensors, expand_composites=True))
        leaves = tf.nest.flatten(outputs, expand_composites=True)
        return {name: leaf for name, leaf in zip(_names(outputs, "output"), leaves, strict=True) if leaf is not None}

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(flat, names, strict=True)]
    return tf.function(serving, input_signature=named, autograph=False)


def _names(structure: Any, stem: str) -> list[str]:
    """A name for each dense tensor: its dict key, its spec's name, or `stem` and its position."""
    if isinstance(structure, dict):
        names = []
        for key in sorted(structure):
            count = len(tf.nest.flatten(structure[key], expand_composites=True))
            names += [str(key)] if count == 1 else [f"{key}_{index}" for index in range(count)]
        return names
    leaves = enumerate(tf.nest.flatten(structure, expand_composites=True))
    return [(isinstance(leaf, tf.TensorSpec) and leaf.name) or f"{stem}_{index}" for index, leaf in leaves]


def _check(built: Built, endpoint: Endpoint, graph: tf.Graph, folder: str) -> None:
    """Loads the export, and compares it on one batch with the Python code."""
    loaded = tf.saved_model.load(folder, options=tf.saved_model.LoadOptions(experimental_io_device=_this_host()))
    example = endpoint.example
    with Backup(graphs.written_variables(graph)):  # Such as RNG state, which must match the export's.
        try:
            example = example or tf.nest.map_structure(_made_up, endpoint.specs)
            expected = endpoint.function(*example)
        except Exception:
            if endpoint.example:
                raise
            return  # Synthetic input may be invalid, as for a JPEG decoder.
    served = loaded.serve(*example)
    is_16_bit = any(layer.compute_dtype in ("float16", "bfloat16") for layer in built.layers)
    tolerance = _TOLERANCE_16_BIT if is_16_bit else _TOLERANCE
    is_random = bool(graphs.UNSAVED_RANDOM & graphs.op_types(graph))
    ours, theirs = (tf.nest.flatten(outputs, expand_composites=True) for outputs in (expected, served))
    for name, one, other in zip(_names(served, "output"), ours, theirs, strict=True):
        if one is not None and not is_random and not _agree(np.asarray(one), np.asarray(other), tolerance):
            raise ValueError(
                f"The export's {name} differs from the model's on the same batch, so it was not put in place. "
                "Look for Python or NumPy values in the model or in call that change from one call to the next: "
                "the export keeps those that it was traced with."
            )


def _made_up(spec: Any) -> Any:
    shape = [2 if size is None else size for size in spec.shape]
    if spec.dtype.is_floating:
        dense = tf.cast(tf.random.stateless_uniform(shape, [0, 0]), spec.dtype)
    else:
        dense = tf.fill(shape, "a") if spec.dtype == tf.string else tf.ones(shape, spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(dense, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype)
    return tf.sparse.from_dense(dense) if isinstance(spec, tf.SparseTensorSpec) else dense


def _agree(expected: np.ndarray, served: np.ndarray, tolerance: float) -> bool:
    if expected.shape != served.shape:
        return False
    if expected.dtype.kind not in "fV":  # NumPy's kind for bfloat16 is V.
        return int(np.count_nonzero(expected != served)) <= _MOST_TIES * expected.size
    expected, served = expected.astype("float64"), served.astype("float64")
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    return np.allclose(served, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
