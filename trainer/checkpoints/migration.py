"""Upgrades what formats 1 and 2 stored to the current format."""

import math
from typing import Any

from trainer.masking import masked

FORMAT = 3


def upgraded_manifest(body: dict[str, Any]) -> dict[str, Any]:
    return {"shared": [], "frozen": {}, "lists": {}, "hosts": []} | body


def upgraded_history(stored: dict[str, Any]) -> dict[str, Any]:
    if "row_steps" not in stored:
        return stored
    return {"history": stored["history"], "steps": stored["row_steps"], "epoch": list(range(len(stored["row_steps"])))}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    if "data" in state:
        _from_format_1(state)
    if "format" not in state:
        _from_format_2(state)
    return state


def _from_format_1(state: dict[str, Any]) -> None:
    splits = dict(state.pop("data"))
    state["training_data"] = splits.pop("train")
    state["validation_data"] = splits


def _from_format_2(state: dict[str, Any]) -> None:
    loop, identity = dict(state["loop"]), state["identity"] | {"overfit_batches": None}
    batch_size, accumulate = identity.get("batch size"), identity.pop("accumulate")
    circumstances = masked(state["circumstances"])
    circumstances["number of examples in a step"] = batch_size and batch_size * accumulate
    state["training_data"] = state["training_data"] | {"batch_size": batch_size}  # Its place is counted in batches.
    if saved_iterator := state["training_data"].get("source"):
        state["training_data"]["source"] = _saved_iterator(saved_iterator, state["training_data"])
    loop["tally"] = loop["tally"] | {"has_steps": bool(loop["tally"]["norms"])}

    # Format 2 did not record which callback scaled the rate. Of the stock ones, only ReduceOnPlateau does.
    loop["rate_factors"] = {"ReduceOnPlateau" if "ReduceOnPlateau-0" in state["callbacks"] else "": loop["rate_scale"]}

    batches = identity.get("number of batches") or math.ceil(identity.get("number of examples", 0) / (batch_size or 1))
    loop["epoch_steps"] = identity["steps_per_epoch"] or math.ceil(batches / accumulate) or None
    usual = loop["epoch_steps"] or loop["step"] / max(loop["epoch"], 1)
    loop["row_epochs"] = [min(int((step - 1) / usual), loop["step_epoch"]) for step in loop["row_steps"]]
    state |= {"loop": loop, "identity": identity, "circumstances": circumstances}


def _saved_iterator(source: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Upgrades an old saved iterator, which ran through all passes and yielded (position in pass, batch)."""
    start = source if "held" in source else data  # Format 1 holds the one batch at the stream's own place.
    numbered = source["held"] if "held" in source else [source["latest"]]
    ends = [index for index, batch in enumerate(numbered) if index and _is_zero(batch[0])]
    return {
        "place": [start["passes"], start["position"], 0],
        "held": [batch[1:] for batch in numbered[: min(ends, default=None)]],
        "iterator": None if ends else source["iterator"],
        "outline": None,
        "batch_size": data["batch_size"],
        "recuts": False,
        "is_numbered": True,
        "is_prefetched": source.get("prefetched", True),
    }


def _is_zero(position: Any) -> bool:
    return position is not None and int(position) == 0  # A checkpoint may be read without its tensors.
