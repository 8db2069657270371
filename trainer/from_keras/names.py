"""Keras numbers unnamed layers and metrics through the process, so the second model that is made reports "auc_1"."""

import collections
import re

import keras

from trainer.backend import compile_internals, internals
from trainer.backend.variables import unique

_TRAINERS_OWN = ("step", "learning_rate", "gradient_norm")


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

    def steady(self, name: str) -> str:
        """`name` may join several, as "dense_7_auc_2" does."""
        steady = name
        if self._renamed:
            any_of_them = "|".join(sorted(self._renamed, key=len, reverse=True))
            steady = re.sub(rf"(?<![^_/])({any_of_them})(?![^_/])", lambda match: self._renamed[match[0]], name)
        if steady.startswith("val_") or steady in _TRAINERS_OWN:
            steady = f"model/{steady}"
        self._originals[steady] = name
        return steady

    def original(self, steady: str) -> str:
        """Keras's name in this process, for one that `steady` has returned. Any other stays as it is."""
        return self._originals.get(steady, steady)
