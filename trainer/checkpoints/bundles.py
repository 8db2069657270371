"""Tensors on disk, as the two files of a TensorFlow tensor bundle."""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.backend import files

_INDEX, _DATA = ".index", ".data-00000-of-00001"


class Damaged(Exception):
    """What was read is not what was written. A failure to read is an OSError instead."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def describe(prefix: str) -> dict[str, Any]:
    """The index's digest and the data file's size, by file name. The index has a checksum for each tensor."""
    name = os.path.basename(prefix)
    return {name + _INDEX: digest(files.read(prefix + _INDEX)), name + _DATA: files.size(prefix + _DATA)}


def write(prefix: str, tensors: dict[str, tf.Tensor]) -> dict[str, Any]:
    """Writes and fsyncs a bundle. Returns a record of its files and its tensors' dtypes."""
    if not tensors:
        return {"files": {}, "tensors": {}}
    files.make_folder(os.path.dirname(prefix))
    with files.on_this_host():
        tf.raw_ops.SaveV2(
            prefix=os.fsencode(prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
    files.sync(prefix + _DATA)
    files.sync(prefix + _INDEX)
    return {"files": describe(prefix), "tensors": {name: tensor.dtype.name for name, tensor in tensors.items()}}


def read(prefix: str, record: dict[str, Any]) -> dict[str, tf.Tensor]:
    types = record["tensors"]
    if not types:
        return {}
    if describe(prefix) != record["files"]:
        raise Damaged(f"the files {os.path.basename(prefix)}.* have changed")
    try:
        with _without_globs(prefix) as plain_prefix, files.on_this_host():
            tensors = tf.raw_ops.RestoreV2(
                prefix=os.fsencode(plain_prefix),
                tensor_names=list(types),
                shape_and_slices=[""] * len(types),
                dtypes=[tf.as_dtype(name) for name in types.values()],
            )
    except tf.errors.OpError as error:
        if _is_damage(error):
            raise Damaged(_reason(error)) from error
        raise OSError(f"Cannot read {prefix}: {_reason(error)}") from error
    return dict(zip(types, tensors, strict=True))


@contextlib.contextmanager
def _without_globs(prefix: str) -> Iterator[str]:
    """Yields an alias if the prefix has glob characters. RestoreV2 uses it both as a glob and as a literal path."""
    if not re.search(r"[*?\[\\]", prefix.replace(os.sep, "/")):
        yield prefix
        return
    can_link = files.is_local(prefix) and sys.platform != "win32"
    with tempfile.TemporaryDirectory() as folder:
        alias = os.path.join(folder, "tensors")
        for suffix in (_INDEX, _DATA):
            if can_link:
                os.symlink(prefix + suffix, alias + suffix)
            else:
                files.copy(prefix + suffix, alias + suffix)
        yield alias


def _is_damage(error: tf.errors.OpError) -> bool:
    if isinstance(error, tf.errors.InternalError):
        return "decode variant" in error.message  # A saved iterator is decoded before its checksum is compared.
    return isinstance(error, tf.errors.DataLossError | tf.errors.OutOfRangeError)


def _reason(error: tf.errors.OpError) -> str:
    return re.sub(r"\{\{.*?\}\} ?", "", error.message)[:300]
