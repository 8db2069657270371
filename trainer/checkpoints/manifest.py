"""One checkpoint's folder: its tensors, and the manifest that lists and checksums the rest. See docs/formats.md."""

import json
import os
from typing import Any

from trainer.backend import files
from trainer.checkpoints import bundles
from trainer.checkpoints.bundles import Damaged
from trainer.checkpoints.encoding import Snapshot, decode
from trainer.checkpoints.migration import FORMAT, upgraded_manifest
from trainer.checkpoints.shared import Shared, files_used

FILE = "checkpoint.json"


def write_part(folder: str, rank: int, snapshot: Snapshot) -> dict[str, Any]:
    """Writes one host's own tensors, and returns its entry for the manifest."""
    return bundles.write(_part_prefix(folder, rank), snapshot.tensors) | {"state": snapshot.tree}


def write(folder: str, snapshot: Snapshot, shared: Shared, parts: list[dict[str, Any]]) -> None:
    """`parts` are the entries of the hosts' own parts, which are already on the disk."""
    frozen = shared.write_frozen(snapshot.frozen)
    lists = shared.write_lists(snapshot.lists)
    body = {
        "format": FORMAT,
        "shared": files_used(frozen, lists),
        **bundles.write(os.path.join(folder, "tensors"), snapshot.tensors),
        "frozen": frozen,
        "lists": lists,
        "hosts": parts,
        "state": snapshot.tree,
    }
    files.write(os.path.join(folder, FILE), json.dumps({"sha256": _checksum(body), **body}))


def read(folder: str, shared: Shared, tensors: bool) -> Any:
    """The state, with the hosts' own parts under "hosts" if it has any."""

    def snapshot_of(prefix: str, entry: dict[str, Any]) -> Snapshot:
        return Snapshot(entry["state"], bundles.read(prefix, entry) if tensors else {})

    try:
        body = _read_body(folder)
        snapshot = snapshot_of(os.path.join(folder, "tensors"), body)
        snapshot.lists = shared.read_lists(body["lists"])
        snapshot.frozen = shared.read_frozen(body["frozen"]) if tensors else {}
        parts = [decode(snapshot_of(_part_prefix(folder, rank), entry)) for rank, entry in enumerate(body["hosts"])]
    except FileNotFoundError as error:
        raise Damaged(str(error)) from error
    return decode(snapshot) | {"hosts": parts} if parts else decode(snapshot)


def _part_prefix(folder: str, rank: int) -> str:
    return os.path.join(folder, f"host-{rank}")


def shared_files(folder: str) -> list[str]:
    """The shared files that a checkpoint needs; none if its manifest is missing or damaged."""
    try:
        return _read_body(folder)["shared"]
    except (FileNotFoundError, Damaged):
        return []


def _read_body(folder: str) -> dict[str, Any]:
    try:
        body = json.loads(files.read(os.path.join(folder, FILE)))
    except ValueError as error:
        raise Damaged(f"{FILE} is not JSON: {error}") from error
    if not isinstance(body, dict) or not isinstance(body.get("format"), int):
        raise Damaged(f"{FILE} names no format")
    if body["format"] > FORMAT:
        raise RuntimeError(
            f"{folder} has checkpoint format {body['format']}, and this tf-trainer reads up to format {FORMAT}. "
            "Upgrade tf-trainer."
        )
    checksum = body.pop("sha256", None)
    if checksum != _checksum(body):
        raise Damaged(f"{FILE} fails its checksum")
    return upgraded_manifest(body)


def _checksum(body: dict[str, Any]) -> str:
    return bundles.digest(json.dumps(body).encode())
