"""The state of a run: all that a checkpoint holds, as one record.

`fitting/parts.py` fills it, and `fitting/assembly.py` resumes from it. Every entry is the same on all hosts and is
written by the chief, except the two that `Saved` marks as per host. To add an entry, add a field whose default is
the right value for older checkpoints.
"""

import json
from typing import Any

import attrs
import tensorflow as tf

from trainer.backend import files
from trainer.checkpoints import migration
from trainer.checkpoints.encoding import Growing

ESSENTIAL_TO_THE_MODEL = ("weights/", "layer_state/")
ESSENTIAL_TO_THE_RUN = (*ESSENTIAL_TO_THE_MODEL, "optimizer/")
"""Prefixes in `Saved.variables` whose variables must match between the checkpoint and the live run."""
OF_THE_OPTIMIZER = ("optimizer/", "thawed/", "averages/")
"""Prefixes of the variables that mean nothing to another optimizer."""
MAY_COME_AND_GO = ("spikes/", "steps_before/", "averages/", "thawed/")
"""Prefixes of variables that keep their initial value where a checkpoint lacks them, with no warning."""

HISTORY_FILE = "history.json"


@attrs.frozen(kw_only=True)
class Tally:
    row: dict[str, list[float]]
    """For each name, the total and the weight of each of its terms since the last row of the history."""
    point: dict[str, list[float]]
    """The same since the last point in TensorBoard."""
    rates: dict[str, float]
    results: dict[str, float]
    norms: dict[str, float]
    skipped: int
    has_steps: bool


@attrs.frozen(kw_only=True)
class Progress:
    step: int
    epoch: int
    step_epoch: int
    epoch_steps: int | None
    extra_steps: int = 0
    """`epoch_steps` and `extra_steps` are as in `Length`."""
    rate_scale: float
    rate_factors: dict[str, float] = attrs.Factory(dict)
    """What each class of callback has contributed to `rate_scale`."""
    stopped: bool
    metrics: dict[str, float]
    matrices: dict[str, Any] = attrs.Factory(dict)
    history: dict[str, list[float]]
    row_steps: list[int]
    row_epochs: list[int]
    tally: Tally
    epoch_ended: bool
    """Whether `on_epoch_end` is still to run."""
    step_hooks_due: bool = False
    """Whether `on_step` is still to run."""
    points: list[tuple[int, dict[str, float]]] = attrs.Factory(list)
    """Points that are still to be logged."""
    bad_streak: int = 0
    kept_checkpoints: dict[str, list[int]] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class Slices:
    """One host's part of a sharded variable."""

    shape: list[int]
    pieces: list[tuple[int, Any]]
    """Flat tensors, each with its offset in the flattened variable."""


@attrs.frozen(kw_only=True)
class Saved:
    # The model and its optimizers.
    variables: dict[str, Any]
    """Tensors by name. A sharded optimizer's slots are each host's own, as `Slices`, until they are read back whole."""
    averages: dict[str, str]
    """For each weight that `use_ema` averages, the name of the variable with its average."""
    final: dict[str, Any] = attrs.Factory(dict)
    """The variables that `on_end` changed. Inference uses these, and training goes on without them."""
    scored: dict[str, Any] = attrs.Factory(dict)
    """The validated values of weights that hooks changed after this step's validation. "best" restores these."""
    first_rows: list[list[int]] = attrs.Factory(list)
    """Digests of the training split's first rows, to detect another split that repeats its random draws."""
    adapted: dict[str, Any] = attrs.Factory(dict)
    """The vocabularies and bins of preprocessing layers."""
    input_shapes: dict[str, list[int | None]] = attrs.Factory(dict)
    """The input shapes for which those layers were built."""
    frames: list[list[str]] = attrs.Factory(list)
    """The column labels of each DataFrame that was trained on."""
    trainable: dict[str, Any] | None = None
    """The `trainable` flags, if hooks have changed them. "set_by" lists the `hook_name` of each such hook."""

    # The place in the data.
    training_data: dict[str, Any]
    """Each host's own, where hosts read different shards."""
    validation_data: dict[str, dict[str, Any]]

    # The loop.
    loop: Progress
    callbacks: dict[str, Any]
    absent_callbacks: list[tuple[str, dict[str, Any]]] = attrs.Factory(list)
    """The states of callbacks that the run once had, kept in case they come back."""
    timing: dict[str, float] = attrs.Factory(dict)
    unmoved: dict[str, Any] | None = None
    """Which trainable weights have moved so far, and a checksum of each of the others."""

    # What a resumed run is compared with. An entry that a checkpoint lacks is taken to be unchanged.
    identity: dict[str, Any]
    """What must not change."""
    circumstances: dict[str, Any]
    """What may change, with a warning."""
    rates: list[list[list[float]]]
    """Points of each optimizer's schedule."""
    scheduled: dict[str, list[list[float]]] = attrs.Factory(dict)
    settings: dict[str, Any] = attrs.Factory(dict)


def to_disk(saved: Saved) -> dict[str, Any]:
    """The on-disk state of a run whose whole state is on one host."""
    state = _common(saved)
    state["variables"] |= {name: _joined([slices]) for name, slices in _sharded(saved).items()}
    return state


def to_disk_by_host(saved: Saved) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the chief writes for all hosts, and what this host writes for itself."""
    state = _common(saved)
    slices = {name: attrs.asdict(each, recurse=False) for name, each in _sharded(saved).items()}
    return state, {"slices": slices, "training_data": state.pop("training_data")}


def from_disk(state: dict[str, Any], rank: int = 0, hosts: int = 1) -> Saved:
    """The state for one of `hosts`. If another number of hosts wrote it, each gets the chief's place in the data."""
    state = migration.upgraded_state(state)
    if parts := state.get("hosts"):
        state["training_data"] = parts[rank if len(parts) == hosts else 0]["training_data"]
        whole = {name: _joined([Slices(**part["slices"][name]) for part in parts]) for name in parts[0]["slices"]}
        state["variables"] = state["variables"] | whole
    loop = state["loop"] | {"tally": _known(Tally, state["loop"]["tally"])}
    return _known(Saved, state | {"loop": _known(Progress, loop)})


def _common(saved: Saved) -> dict[str, Any]:
    loop = attrs.asdict(saved.loop, recurse=False)
    loop["tally"] = attrs.asdict(saved.loop.tally, recurse=False)
    loop["history"] = {name: Growing(column) for name, column in saved.loop.history.items()}
    loop["row_steps"], loop["row_epochs"] = Growing(saved.loop.row_steps), Growing(saved.loop.row_epochs)
    variables = {name: value for name, value in saved.variables.items() if not isinstance(value, Slices)}
    return attrs.asdict(saved, recurse=False) | {"format": migration.FORMAT, "loop": loop, "variables": variables}


def _sharded(saved: Saved) -> dict[str, Slices]:
    return {name: value for name, value in saved.variables.items() if isinstance(value, Slices)}


def _joined(parts: list[Slices]) -> tf.Tensor | None:
    """Reassembles a sharded variable. None if the checkpoint was read without its tensors."""
    pieces = [piece for _, piece in sorted((each for part in parts for each in part.pieces), key=lambda each: each[0])]
    if any(piece is None for piece in pieces):
        return None
    with files.on_this_host():
        return tf.reshape(tf.concat(pieces, 0), parts[0].shape)


def _known(kind: Any, values: dict[str, Any]) -> Any:
    """Builds `kind`, ignoring unknown keys: a later release may add one without a new format."""
    return kind(**{name: value for name, value in values.items() if name in attrs.fields_dict(kind)})


def write_history(path: str, fields: dict[str, Any]) -> None:
    """Writes `HISTORY_FILE`, for a run that writes no checkpoints."""
    files.write(path, json.dumps(fields))


def read_history(path: str) -> dict[str, Any]:
    return migration.upgraded_history(json.loads(files.read(path))) if files.exists(path) else {}
