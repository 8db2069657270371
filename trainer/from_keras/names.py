"""Stable metric names. Keras's name counters are process-wide, so a second model reports "auc_1" for "auc"."""

import collections
import re

import keras

from trainer.backend import compile_internals, internals
from trainer.backend.variables import unique

_RESERVED = ("step", "learning_rate", "gradient_norm")


class Names:
    """The names that a model would have as the first of its process. A resumed run must report the same ones."""

    def __init__(self, model: keras.Model) -> None:
        operations = getattr(model, "operations", [])
        named = [*internals.all_layers(model), *operations, *model.metrics, *compile_internals.given_metrics(model)]
        numbers = collections.defaultdict(set)
        for each in unique(named):
            if automatic := compile_internals.automatic_name(each):
                stem, number = automatic
                numbers[stem].add(number)
        self._renamed = {}
        self._originals: dict[str, str] = {}
        for stem, used in numbers.items():
            for place, number in enumerate(sorted(used)):
                if place != number:
                    self._renamed[f"{stem}_{number}"] = f"{stem}_{place}" if place else stem

    def stable(self, name: str) -> str:
        """The process-independent form of `name`, which may join several names, as "dense_7_auc_2" does."""
        stable = name
        if self._renamed:
            any_of_them = "|".join(sorted(self._renamed, key=len, reverse=True))
            stable = re.sub(rf"(?<![^_/])({any_of_them})(?![^_/])", lambda match: self._renamed[match[0]], name)
        if stable.startswith("val_") or stable in _RESERVED:
            stable = f"model/{stable}"
        self._originals[stable] = name
        return stable

    def original(self, stable: str) -> str:
        """The inverse of `stable`. An unknown name is returned unchanged."""
        return self._originals.get(stable, stable)
