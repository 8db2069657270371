"""The callback that exports a run's model for serving."""

import os
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from callbacks.keras_names import explained
from callbacks.monitors import EarlyStopping
from trainer import Callback, Run


@explained
@attrs.define(eq=False, slots=False)
class ExportSavedModel(Callback):
    """Exports the final model for serving. Example: `ExportSavedModel()`, then `tf.saved_model.load(...).serve(x)`

    The arguments are those of `Trainer.export`. A relative `path` starts from the run's directory.
    """

    path: str = attrs.field(default="saved_model", converter=os.fspath)
    checkpoint: str | int | None = attrs.field(default=None, kw_only=True)
    call: Callable | str | None = attrs.field(default=None, kw_only=True)
    input_signature: Any = attrs.field(default=None, kw_only=True)
    _exported: list[tf.Tensor] = attrs.field(init=False, repr=False, factory=list)
    """The weights that were exported as the final ones."""

    def on_start(self, run: Run) -> None:
        if self.checkpoint is not None and run.settings["trainer"]["checkpoint_every"] is None:
            raise ValueError("ExportSavedModel(checkpoint=...) needs checkpoints. Leave checkpoint_every out.")
        call = getattr(run.module, self.call, self.call) if isinstance(self.call, str) else self.call
        if call is not None and not callable(call):
            raise TypeError(f"ExportSavedModel's call must be a function, or name a module's method; got {call!r}.")

    def on_end(self, run: Run) -> None:
        if self.checkpoint is None:
            for callback in run.callbacks:
                if isinstance(callback, EarlyStopping):
                    callback.restore_weights(run)  # Now, or `on_close` would have to export again.
            self._export(run)
            self._exported = [tf.convert_to_tensor(weight.value) for weight in run.weights]
        elif run.history.steps:  # A run that was paused before its first validation has no best yet.
            self._export(run)

    def on_close(self, run: Run, error: BaseException | None) -> None:
        """Exports again if a later callback's `on_end` has changed the weights."""
        exported, self._exported = self._exported, []
        pairs = zip(exported, run.weights, strict=False)
        if error is None and any(np.asarray(old).tobytes() != new.numpy().tobytes() for old, new in pairs):
            self._export(run)

    def _export(self, run: Run) -> None:
        run.export(self.path, checkpoint=self.checkpoint, call=self.call, input_signature=self.input_signature)
