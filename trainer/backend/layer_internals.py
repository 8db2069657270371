"""The private name by which the package walks a model as a tree."""

from typing import Any


def sublayers(layer: Any) -> list[Any]:
    """The layers directly under it. Only a `Model` has the public `layers`."""
    return layer._flatten_layers(include_self=False, recursive=False)
