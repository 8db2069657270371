"""Loads a checkpoint's state into a built module."""

from typing import Any

import keras

from trainer.backend import variables
from trainer.backend.subclassing import is_stock
from trainer.checkpoints import format
from trainer.messages import difference
from trainer.model import adapted
from trainer.model.built import Built


class Loader:
    def __init__(self, built: Built, saved: format.Saved, path: str, averaged: bool) -> None:
        """`averaged` is for inference: it loads the averaged weights, and then whatever `on_end` changed."""
        self._built, self._saved, self._path = built, saved, path
        self._values = dict(saved.variables)
        if averaged:
            self._values |= {name: saved.variables[average] for name, average in saved.averages.items()}
            self._values |= saved.final
        self._own_values = variables.Backup(built.variables().values())
        self._own_tables = adapted.tables(built.module)
        self._own_columns = built.past.dataframe_columns
        self._flags = built.trainable_flags()
        self._own_flags = self._flags.get_state()

    def take_back(self) -> None:
        """Restores the state from before loading, as when the checkpoint turns out to be another run's."""
        self._own_values.restore()
        adapted.finalize(self._built.module)
        adapted.load_tables(self._built.module, self._own_tables, warns=False)
        self._built.past.dataframe_columns = self._own_columns
        self._flags.set_state(self._own_flags)

    def load_what_fits(self) -> None:
        """Loads what matches so far, skipping unbuilt models. Call it before `data`, whose maps capture layer state."""
        built = self._built
        with built.hardware.scope(), variables.made_locally():
            adapted.load_input_shapes(built.module, self._saved.input_shapes)
        self.load_tables()
        built.past.dataframe_columns = self._saved.frames
        ours = built.variables()
        unfit = {name.rpartition("/")[0] for name in misfits(self._values, ours, ("weights/", "attributes/"))}
        if "weights" in unfit:
            unfit.add("layer_state")
        self.assign({name: variable for name, variable in ours.items() if name.rpartition("/")[0] not in unfit})

    def load_tables(self) -> None:
        """Loads vocabularies and bins. Call it again after `data`, which may adapt them anew."""
        adapted.load_tables(self._built.module, self._saved.adapted)

    def lacks_weights(self) -> bool:
        """Whether the checkpoint has weights for layers that no call has built yet."""
        unbuilt = not all(layer.built for layer in self._built.layers)
        return unbuilt and f"weights/{len(self._built.weights)}" in self._values

    def load_all(self) -> None:
        """Loads all the module's state, or raises if the checkpoint is from another model."""
        ours = self._built.variables()
        faults = list(misfits(self._values, ours, format.ESSENTIAL_TO_THE_MODEL).values())
        before, now = self._saved.identity["model"], architecture(self._built.layers)
        if before != now:
            faults.append(f"it {difference(before, now)}")
        if faults:
            raise ValueError(f"{self._path} is from another model: {faults[0]}.")
        self.load_tables()
        self.assign(ours)
        self._built.past.trained = True
        self._built.past.seed = self._saved.identity["seed"]

    def assign(self, ours: dict[str, Any]) -> None:
        for name in ours.keys() & self._values.keys():
            ours[name].assign(self._values[name])
        adapted.finalize(self._built.module)


def architecture(layers: list[Any]) -> list[str]:
    """Keras's own layers, with their activations. The user's classes are left out, so that they can be renamed."""
    described = []
    for layer in layers:
        if is_stock(layer) and not isinstance(layer, keras.Model | keras.layers.InputLayer):
            activation = getattr(getattr(layer, "activation", None), "__name__", "")
            described.append(f"{type(layer).__name__} {activation}".strip())
    return described


def misfits(saved: dict[str, Any], ours: dict[str, Any], essential: tuple[str, ...]) -> dict[str, str]:
    """A message for each variable that differs in type or shape, or is essential and only on one side."""
    found = {}
    for name in dict.fromkeys([*ours, *saved]):
        on_both_sides = name in saved and name in ours
        before, now = _form(saved.get(name)), _form(ours.get(name))
        if before != now and (on_both_sides or name.startswith(essential)):
            label = f"{name} ({ours[name].path})" if hasattr(ours.get(name), "path") else name
            found[name] = f"the variable {label} was {before} and is now {now}"
    return found


def _form(variable: Any) -> str:
    if variable is None:
        return "absent"
    return f"{variables.raw(variable).dtype.name} of shape {tuple(variable.shape)}"
