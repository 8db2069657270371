"""What `adapt` leaves in preprocessing layers outside any variable: vocabularies, bins and input shapes."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.backend import internals, variables
from trainer.messages import warn
from trainer.model import inventory

_LOOKUPS = keras.layers.StringLookup | keras.layers.IntegerLookup  # A TextVectorization has one inside.
_TABLES = _LOOKUPS | keras.layers.Discretization


def tables(module: Any) -> dict[str, Any]:
    found = {name: _table_of(layer) for name, layer in _layers(module, _TABLES)}
    return {name: table for name, table in found.items() if table}


def load_tables(module: Any, saved: dict[str, Any], warns: bool = True) -> None:
    """The saved vocabularies and bins replace the layers' own, as the weights were trained with them."""
    for name, layer in _layers(module, _TABLES):
        if name not in saved:
            continue
        ours, theirs = _table_of(layer), saved[name]
        if ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours):
            continue
        if ours and warns:
            warn(f"{layer.name} was adapted to other data than in the checkpoint. It now has the checkpoint's state.")
        values = {key: tensor.numpy() for key, tensor in theirs.items()}
        if "bin_boundaries" in values:
            layer.bin_boundaries = values["bin_boundaries"].tolist()
        else:
            layer.set_vocabulary(_words(values["vocabulary"]), values.get("idf_weights"))


@contextlib.contextmanager
def preserved(module: Any) -> Iterator[None]:
    """On exit, undoes any new `adapt` of layers that were already adapted."""
    own_tables = tables(module)
    try:
        with variables.Backup(weight for layer in normalizations(module) for weight in layer.weights):
            yield
    finally:
        load_tables(module, own_tables, warns=False)
        finalize(module)


def _words(vocabulary: np.ndarray) -> np.ndarray:
    """Decodes the vocabulary, as Keras recognizes its special tokens only as str. Invalid UTF-8 stays bytes."""
    words = vocabulary.copy()
    if words.dtype == object:
        for index, word in enumerate(words):
            with contextlib.suppress(UnicodeDecodeError):
                words[index] = word.decode()
    return words


def input_shapes(module: Any) -> dict[str, list[int | None]]:
    """The input shape of each built `Normalization`, without which it cannot create the weights to load."""
    layers = _layers(module, keras.layers.Normalization)
    return {name: internals.built_shape(layer) for name, layer in layers if layer.built}


def load_input_shapes(module: Any, saved: dict[str, list[int | None]]) -> None:
    for name, layer in _layers(module, keras.layers.Normalization):
        if name in saved and not layer.built:
            layer.build(tuple(saved[name]))


def awaits_adapt(module: Any, saved_variables: Container[str]) -> bool:
    """Whether the checkpoint has weights for a `Normalization` attribute that is not built yet."""
    layers = _layers(module, keras.layers.Normalization)
    unbuilt = [name.partition("/")[0] for name, layer in layers if not layer.built]
    return any(f"attributes/{attribute}/0" in saved_variables for attribute in unbuilt)


def normalizations(module: Any) -> list[Any]:
    """The `Normalization` layers that are built."""
    return [layer for _, layer in _layers(module, keras.layers.Normalization) if layer.built]


def finalize(module: Any) -> None:
    """Call it after assigning weights: a `Normalization` caches its mean and variance outside its variables."""
    for layer in normalizations(module):
        layer.finalize_state()


def _table_of(layer: Any) -> dict[str, tf.Tensor]:
    if isinstance(layer, keras.layers.Discretization):
        bounds = layer.bin_boundaries
        return {} if bounds is None else {"bin_boundaries": tf.constant(np.float64(bounds))}
    words = internals.vocabulary(layer)
    if not words:
        return {}
    table = {"vocabulary": tf.constant(words, tf.string if isinstance(layer, keras.layers.StringLookup) else tf.int64)}
    if layer.output_mode == "tf_idf":
        table["idf_weights"] = tf.convert_to_tensor(layer.idf_weights)[: len(words)]
    return table


def _layers(module: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    """The layers of a kind, in the models and in the module's other attributes."""
    for name, holder in inventory.members(module, keras.Layer).items():
        of_kind = [layer for layer in internals.all_layers(holder) if isinstance(layer, kind)]
        for index, layer in enumerate(of_kind):
            yield f"{name}/{index}", layer
