"""What a run's checkpoints have in common, stored once: frozen weights, and the older parts of growing lists.

Files are content-addressed, so rewriting one never corrupts a checkpoint that uses it.
"""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import files
from trainer.checkpoints import bundles

FOLDER = "shared"
_SHORTEST_PIECE = 256


class _Piece(NamedTuple):
    numbers: list[Any]
    file: str


class Shared:
    def __init__(self, root: str) -> None:
        self._folder = os.path.join(root, FOLDER)
        # The files that the last checkpoint used. Any other file here is unchecked, and may be damaged.
        self._bundles: dict[str, Any] = {}
        self._pieces: dict[tuple[str, int], _Piece] = {}

    def write_frozen(self, tensors: dict[str, tf.Tensor]) -> dict[str, Any]:
        """Writes the tensors not stored yet. Returns a record for each bundle that holds some of `tensors`."""
        names = {key: _name_by_content(tensor) for key, tensor in tensors.items()}
        missing = {names[key]: tensor for key, tensor in tensors.items()}
        records = {}
        for bundle, record in self._bundles.items():
            held = {name: dtype for name, dtype in record["tensors"].items() if name in missing}
            if held and self._is_intact(bundle, record["files"]):
                records[bundle] = {"files": record["files"], "tensors": held}
                missing = {name: tensor for name, tensor in missing.items() if name not in held}
        if missing:
            missing = dict(sorted(missing.items()))
            bundle = "frozen-" + _short_digest(" ".join(missing).encode())
            records[bundle] = bundles.write(self._path(bundle), missing)
            files.sync(self._folder)
        for record in records.values():
            record["keys"] = {key: name for key, name in names.items() if name in record["tensors"]}
        self._bundles = records
        return records

    def read_frozen(self, records: dict[str, Any]) -> dict[str, tf.Tensor]:
        tensors: dict[str, tf.Tensor] = {}
        for bundle, record in records.items():
            held = bundles.read(self._path(bundle), record)
            tensors |= {key: held[name] for key, name in record["keys"].items()}
        self._bundles = records
        return tensors

    def write_lists(self, lists: dict[str, list[Any]]) -> dict[str, Any]:
        """Stores each list as shared pieces. Returns each list's piece files, and its short tail to store inline."""
        present = set(files.entries(self._folder))
        known, records = {}, {}
        for key, numbers in lists.items():
            piece_files, start = [], 0
            for length in _piece_lengths(len(numbers)):
                part = numbers[start : start + length]
                piece = self._pieces.get((key, start))
                if piece is None or piece.numbers != part or piece.file not in present:
                    piece = self._write_piece(part)
                known[key, start] = piece
                piece_files.append(piece.file)
                start += length
            records[key] = {"pieces": piece_files, "rest": _plain(numbers[start:])}
        self._pieces = known
        return records

    def read_lists(self, records: dict[str, Any]) -> dict[str, list[Any]]:
        lists = {}
        for key, record in records.items():
            beginning = [number for file in record["pieces"] for number in self._read_piece(file)]
            lists[key] = beginning + record["rest"]
        return lists

    def stored(self) -> list[str]:
        """The names of the shared files, including partial ones that a killed write left."""
        return [name for name in files.entries(self._folder) if name.startswith(("frozen-", "list-", files.PARTIAL))]

    def remove(self, file: str) -> None:
        files.remove(self._path(file))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _is_intact(self, bundle: str, description: dict[str, Any]) -> bool:
        try:
            return bundles.describe(self._path(bundle)) == description
        except FileNotFoundError:
            return False

    def _write_piece(self, numbers: list[Any]) -> _Piece:
        text = json.dumps(_plain(numbers))
        file = _piece_file(text.encode())
        files.write(self._path(file), text)
        return _Piece(numbers, file)

    def _read_piece(self, file: str) -> list[Any]:
        content = files.read(self._path(file))
        if _piece_file(content) != file:
            raise bundles.Damaged(f"{FOLDER}/{file} has changed")
        return json.loads(content)


def files_used(frozen: dict[str, Any], lists: dict[str, Any]) -> list[str]:
    names = [name for record in frozen.values() for name in record["files"]]
    names += [name for record in lists.values() for name in record["pieces"]]
    return sorted(set(names))


def _name_by_content(tensor: tf.Tensor) -> str:
    with files.on_this_host():
        fingerprint = tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy()
    return f"{tensor.dtype.name}{tensor.shape.as_list()}-{fingerprint.tobytes().hex()}"


def _piece_lengths(total: int) -> Iterator[int]:
    """Splits `total` into decreasing powers of two, so that there are few pieces and the long ones rarely change."""
    while total >= _SHORTEST_PIECE:
        length = 2 ** (total.bit_length() - 1)
        yield length
        total -= length


def _plain(numbers: list[Any]) -> list[Any]:
    return [number.item() if hasattr(number, "item") else number for number in numbers]


def _piece_file(content: bytes) -> str:
    return f"list-{_short_digest(content)}.json"


def _short_digest(content: bytes) -> str:
    return bundles.digest(content)[:24]
