"""What an export serves: a function, its input specs, and an example batch to test it on."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import graphs
from trainer.backend.variables import Backup
from trainer.data.source import with_rows
from trainer.inference import model_calls
from trainer.model.built import Built
from trainer.traced import inference_mode

_ADVICE = "Say what it takes, as in input_signature=[tf.TensorSpec([None, 8], tf.float32)]."
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")


@attrs.frozen(eq=False)
class Endpoint:
    function: Callable
    specs: list[Any]
    """A structure of specs for each positional argument. The batch dimension is None."""
    example: list[Any] | None = None
    """Real values for those arguments, where the data has them."""
    declared: list[Any] | None = None
    """The specs of the model's `Input`s, which the export also accepts."""


@attrs.frozen(eq=False)
class Sample:
    """The first batch of a split, and the spec of all its batches."""

    batch: Any
    spec: Any


def trace(built: Built, function: Callable, specs: list[Any]) -> Any:
    """The concrete function, with AutoGraph if the code branches on tensors."""
    try:
        return tf.function(function, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        if built.autograph:
            raise
        built.autograph = True
        try:
            return tf.function(function, autograph=False).get_concrete_function(*specs)
        except Exception:
            built.autograph = False
            raise


def _in_inference(built: Built, function: Callable) -> Callable:
    def serve(*inputs: Any) -> Any:
        with inference_mode.by_default():
            return built.call(function, *inputs)

    return serve


def signature(given: Any) -> list[Any]:
    """The user's `input_signature`, as TensorFlow's specs."""

    def spec(leaf: Any) -> tf.TypeSpec:
        if isinstance(leaf, tf.TypeSpec):
            return leaf
        if getattr(leaf, "shape", None) is None or getattr(leaf, "dtype", None) is None:
            raise TypeError(f"input_signature must hold specs with a shape and a type; got {leaf!r}. {_ADVICE}")
        if isinstance(leaf, keras.InputSpec):
            return tf.TensorSpec(leaf.shape, leaf.dtype, leaf.name)
        return tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)

    return tf.nest.map_structure(spec, list(given) if isinstance(given, list | tuple) else [given])


def with_signature(built: Built, function: Callable, specs: list[Any], sample: Sample | None) -> Endpoint:
    examples = (endpoint.example for endpoint in _candidates(built, function, sample))
    return Endpoint(_in_inference(built, function), specs, next((e for e in examples if _fits(e, specs)), None))


def of_model(built: Built, model: keras.Model, sample: Sample | None) -> Endpoint:
    """An endpoint for the inputs that `loss` gives the model, or else for its `Input`s or a part of the batch."""
    declared = _declared(model)
    found = _as_called_by_loss(built, model, sample)
    if found is not None:
        found = _without_unused_keys(built, found)
        return attrs.evolve(found, specs=_with_declared_sizes(found.specs, declared), declared=declared)
    if declared is not None:
        return Endpoint(_in_inference(built, model), declared)
    return of_function(built, model, sample, f"the model {model.name!r}")


def of_function(built: Built, function: Callable, sample: Sample | None, name: str = "call") -> Endpoint:
    """The first candidate signature on which `function` traces, preferring one with a batch dimension in an output."""
    rowless, errors = [], []
    for endpoint in _candidates(built, function, sample):
        try:
            outputs = trace(built, endpoint.function, endpoint.specs).structured_outputs
        except Exception as error:
            errors.append((endpoint.specs, error))
            continue
        if any(leaf.shape.rank != 0 and tf.compat.dimension_value(leaf.shape[0]) is None for leaf in _tensors(outputs)):
            return _without_unused_keys(built, endpoint)
        rowless.append(endpoint)
    if rowless:
        return rowless[0]
    if not errors:
        raise ValueError(f"export cannot tell what {name} takes, as there is no data to look at. {_ADVICE}")
    specs, first = errors[0]
    raise ValueError(f"export gave {name} {specs}, and it raised {type(first).__name__}: {first}\n{_ADVICE}") from first


def _candidates(built: Built, function: Callable, sample: Sample | None) -> Iterator[Endpoint]:
    """Signatures to try: a batch without targets, a whole batch, each model's inputs, and raw text."""
    serve = _in_inference(built, function)
    if sample is not None:
        if type(sample.spec) is tuple and len(sample.spec) in (2, 3):
            yield Endpoint(serve, _any_batch_size([sample.spec[0]]), [sample.batch[0]])
        yield Endpoint(serve, _any_batch_size([sample.spec]), [sample.batch])
    for model in built.models.values():
        if found := _as_called_by_loss(built, model, sample):
            yield Endpoint(serve, found.specs, found.example)
        elif declared := _declared(model):
            yield Endpoint(serve, declared)
    if sample is not None:
        yield Endpoint(serve, [tf.TensorSpec([None], tf.string)])


def _as_called_by_loss(built: Built, model: keras.Model, sample: Sample | None) -> Endpoint | None:
    """An endpoint that calls the model as `loss` does. Tensor arguments become inputs; the others stay fixed."""
    if sample is None:
        return None
    arguments: dict[int | str, Any] = {}

    def inputs_of_model(training: bool, batch: Any) -> list[Any]:
        arguments.clear()
        arguments.update(model_calls.arguments_from_loss(built, model, batch, training))
        return [value for value in arguments.values() if _tensors(value)]

    def serve(*inputs: Any) -> Any:
        keys = [key for key, value in arguments.items() if _tensors(value)]
        return model_calls.call(model, arguments | dict(zip(keys, inputs, strict=True)))

    for training in (False, True):
        with contextlib.suppress(Exception):  # `loss` may not call the model, or only in a branch or on replicas.
            traced = trace(built, functools.partial(inputs_of_model, training), [sample.spec])
            specs = tf.nest.map_structure(tf.type_spec_from_value, traced.structured_outputs)
            with Backup(graphs.written_variables(traced.graph)):
                return Endpoint(_in_inference(built, serve), _any_batch_size(specs), traced(sample.batch))
    return None


def _without_unused_keys(built: Built, endpoint: Endpoint) -> Endpoint:
    """Drops the keys of a dict batch that the function does not use, such as labels, which requests lack."""
    if len(endpoint.specs) != 1 or not isinstance(endpoint.specs[0], dict):
        return endpoint
    used: list[str] = []

    def note_used(batch: dict[str, Any]) -> None:
        needed = graphs.ancestors(_tensors(endpoint.function(batch), expand=True))
        used[:] = [key for key in batch if any(id(leaf) in needed for leaf in _tensors(batch[key], expand=True))]

    with contextlib.suppress(Exception):  # The code may read a key and drop the result.
        trace(built, note_used, endpoint.specs)
        specs = [{key: endpoint.specs[0][key] for key in used}]
        trace(built, endpoint.function, specs)
        example = endpoint.example and [{key: endpoint.example[0][key] for key in used}]
        return attrs.evolve(endpoint, specs=specs, example=example)
    return endpoint


def _declared(model: keras.Model) -> list[Any] | None:
    inputs = getattr(model, "inputs", None) if model.built else None
    if not inputs or any(each.sparse or each.ragged for each in inputs):
        return None
    specs = [
        tf.TensorSpec([None, *each.shape[1:]], each.dtype, None if _AUTOMATIC_NAME.fullmatch(each.name) else each.name)
        for each in inputs
    ]
    if isinstance(model, keras.Sequential):
        return specs if len(specs) == 1 else None
    return [tf.nest.pack_sequence_as(keras.tree.map_structure(lambda _: 0, model.input), specs)]


def _with_declared_sizes(specs: list[Any], declared: list[Any] | None) -> list[Any]:
    """Takes the shapes from the model's `Input`s, so that a variable length stays so even if the data has one size."""

    def merged(ours: Any, theirs: tf.TensorSpec) -> Any:
        if isinstance(ours, tf.TensorSpec) and ours.shape.is_compatible_with(theirs.shape):
            return tf.TensorSpec(theirs.shape, ours.dtype, theirs.name)
        return ours

    try:
        return tf.nest.map_structure(merged, specs, declared, check_types=False)
    except (TypeError, ValueError):  # The structures differ.
        return specs


def _any_batch_size(specs: list[Any]) -> list[Any]:
    return tf.nest.map_structure(with_rows, specs)


def _fits(values: list[Any] | None, specs: list[Any]) -> bool:
    try:
        matches = tf.nest.map_structure(lambda spec, value: spec.is_compatible_with(value), specs, values)
    except (TypeError, ValueError):
        return False
    return all(tf.nest.flatten(matches))


def _tensors(structure: Any, expand: bool = False) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=expand) if tf.is_tensor(leaf)]
