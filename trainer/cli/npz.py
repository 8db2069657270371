"""Writes batches of outputs as one .npz file, with one batch in memory at a time."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import keras
import numpy as np

from trainer.backend import files


def write(path: str, batches: Iterable[Any]) -> dict[str, tuple[int, ...]]:
    """Writes the file atomically, and returns each array's shape by name."""
    with files.replacing(path) as scratch, contextlib.ExitStack() as stack:
        columns: dict[str, _Column] = {}
        folder = os.path.dirname(scratch)  # Spool next to the output, as the temporary folder may be in RAM.
        for batch in batches:
            outputs = {_name(place): array for place, array in keras.tree.flatten_with_path(batch)}
            if len(outputs) < len(keras.tree.flatten(batch)):
                raise ValueError(f"Two outputs would have one name in the file, among {list(outputs)}. Rename a key.")
            for name, array in outputs.items():
                if name not in columns:
                    columns[name] = _Column(name, stack.enter_context(tempfile.TemporaryFile(dir=folder)))
                columns[name].add(array)
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, column in columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    column.copy_to(file)
    return {name: column.shape for name, column in columns.items()}


def _name(place: tuple) -> str:
    if not place:
        return "predictions"
    name = ".".join(map(str, place))
    return name if isinstance(place[0], str) else f"output_{name}"


class _Column:
    """Spools one array's batches to a file, as its .npy header needs the final length and string width."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self._name, self._spool = name, spool
        self._dtype: Any = None
        self._batches = 0
        self.shape: tuple[int, ...] = ()

    def add(self, array: np.ndarray) -> None:
        if array.dtype.kind == "O":  # Text, which NumPy would pickle.
            array = array.astype(bytes)
        elif array.dtype.isbuiltin == 2:  # Such as bfloat16, which NumPy cannot read back.
            array = array.astype(np.float32)
        if not self._batches:
            self.shape, self._dtype = (0, *array.shape[1:]), array.dtype
        if array.shape[1:] != self.shape[1:]:
            raise ValueError(
                f"The rows of {self._name!r} have the shape {self.shape[1:]} and then {array.shape[1:]}, so they do "
                "not make one array. Pad all inputs to one length, or use Trainer.predict_batches."
            )
        self.shape = (self.shape[0] + len(array), *self.shape[1:])
        self._dtype = np.promote_types(self._dtype, array.dtype)
        self._batches += 1
        np.save(self._spool, array, allow_pickle=False)

    def copy_to(self, file: IO[bytes]) -> None:
        header = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(file, header)
        self._spool.seek(0)
        for _ in range(self._batches):
            file.write(np.load(self._spool, allow_pickle=False).astype(self._dtype).tobytes())
        self._spool.truncate(0)
