"""`Module`, the base class that users subclass."""

from collections.abc import Mapping
from typing import Any

from trainer.from_keras.compiled_model import CompiledModel


class Module:
    """A model, its loss and its data. A subclass needs no `super().__init__()`.

    Example:
        class Line(Module):
            def build(self):
                return keras.Sequential([keras.layers.Dense(1)])

            def loss(self, batch, training):
                x, y = batch
                return keras.losses.mean_squared_error(y, self.model(x, training=training))

            def data(self, split):
                return {"train": (x, y)}.get(split)
    """

    model: Any
    """What `build` returned."""

    @staticmethod
    def from_keras(
        model: Any, train: Any, val: Any = None, class_weight: Mapping[Any, float] | None = None, test: Any = None
    ) -> "Module":
        """A module that trains as `model.fit` does, with the losses, metrics and optimizer of `compile`.

        `model` is a compiled model, or a function that returns one, which the Trainer calls on its devices. `train`,
        `val` and `test` are `(x, y)` or `(x, y, sample_weight)` in any form that `data` may return, or functions that
        return that.

        Example: `Trainer(max_epochs=5).fit(Module.from_keras(model, (x, y), val=(x_val, y_val)))`
        """
        return KerasModule(model, {"train": train, "val": val, "test": test}, class_weight)

    def build(self) -> Any:
        """Returns a `keras.Model`, or a dict of them. Called once, on the chosen devices, after seeding."""
        raise NotImplementedError(f"{type(self).__name__} has no build(self) method. Add one that returns its model.")

    def loss(self, batch: Any, training: bool) -> Any:
        """Returns the loss, or a dict of "loss" and other values to report. Traced, not run at each step.

        Each value is a tensor with an element per example or token, a `Weighted`, or a scalar mean over the rows.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no loss(self, batch, training) method. Add one that returns the batch's loss."
        )

    def data(self, split: str) -> Any:
        """Returns arrays of examples, a dataset of batches, or None where there is no such split."""
        raise NotImplementedError(
            f"{type(self).__name__} has no data(self, split) method. Add one that returns arrays or a dataset."
        )


class KerasModule(CompiledModel, Module):
    """What `Module.from_keras` returns."""
