"""The Trainer's verbs."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from trainer import arguments, migration_hints, tracebacks, traits
from trainer.backend import devices, files
from trainer.checkpoints import directory
from trainer.fitting import fit, preflight, range_test
from trainer.history import History
from trainer.inference.verbs import Inference
from trainer.model import built
from trainer.module import Module
from trainer.range_test import RangeTest
from trainer.report import Report
from trainer.settings import Settings
from trainer.verifying import verify

_Method = TypeVar("_Method", bound=Callable)


def _takes_the_module_alone(method: _Method) -> _Method:
    """Rejects Keras-style arguments to `fit`, with a hint on where each belongs."""

    @functools.wraps(method)
    def checked(self: Any, module: Any, *data: Any, **options: Any) -> Any:
        if not data and not options:
            return method(self, module)
        name = "x" if data else next(iter(options))
        known = [field.name for field in attrs.fields(Settings)]
        hint = "Give it to Trainer(...)." if name in known else migration_hints.hint_for_argument(name, known)
        raise TypeError(f"fit takes the module alone, and not {name!r}. {hint}")

    return cast(_Method, checked)


@attrs.define(kw_only=True, eq=False)
class Trainer(Settings):
    """Owns the devices, the loop, checkpoints and logging. docs/reference.md lists the arguments.

    Example:
        history = Trainer(max_epochs=10, schedule=schedules.Cosine(3e-3), run_dir="runs/first").fit(module)
    """

    _last_dir: str | None = attrs.field(default=None, init=False, repr=False)

    @tracebacks.shortened
    @_takes_the_module_alone
    def fit(self, module: Module) -> History:
        """Trains the module, or resumes the run in `run_dir`. Example: `trainer.fit(module).history["loss"]`"""
        built.of(module)
        hardware = self._hardware(module)
        team = hardware.team
        with team.propagating_errors():
            made = None
            if self.run_dir is None and team.is_chief:
                made = directory.new(type(module).__name__)
            path = team.gather(made or str(self.run_dir), "the start of fit")[0]
            self._last_dir = files.absolute(path)
            try:
                return fit.fit(self, module, hardware, path)
            except Exception:
                if made:
                    directory.remove_if_empty(made)
                raise

    @tracebacks.shortened
    def evaluate(self, module: Module, split: str = "val") -> dict[str, Any]:
        """The means over one pass of a split. Example: `trainer.evaluate(module, "test")["accuracy"]`"""
        if not isinstance(split, str):
            raise TypeError(
                f"evaluate takes the name of a split, not a {type(split).__name__}. "
                'Return that data from Module.data("test"), and pass "test".'
            )
        return self._inference(module).evaluate(module, split)

    @tracebacks.shortened
    def predict(self, module: Module, inputs: Any, *, model: str | None = None, call: Callable | None = None) -> Any:
        """The model's outputs as NumPy, in the order of the inputs. Example: `trainer.predict(module, x).argmax(1)`

        `inputs` are data in any form, or a split's name. `model` is a key, where `build` returned a dict.
        `call(batch)` is traced in place of the model.
        """
        return self._inference(module).predict(module, inputs, model, call)

    def predict_batches(
        self, module: Module, inputs: Any, *, model: str | None = None, call: Callable | None = None
    ) -> Iterator[Any]:
        """Like `predict`, but yields batch by batch. Example: `for out in trainer.predict_batches(module, x):`"""
        return self._inference(module).predict_batches(module, inputs, model, call)

    @tracebacks.shortened
    def restore(self, module: Module, checkpoint: str | int | None = None) -> None:
        """Loads the final model of the run in `run_dir`, its "best" checkpoint, or that of a step.

        Example: `Trainer(run_dir="runs/first").restore(module)`
        """
        self._inference(module).restore(module, checkpoint)

    @tracebacks.shortened
    def export(
        self,
        module: Module,
        path: str | os.PathLike,
        *,
        checkpoint: str | int | None = None,
        call: Callable | str | None = None,
        input_signature: Any = None,
    ) -> list[str]:
        """Writes a SavedModel of the model in inference, or of `call`, and returns its folder in a list.

        A dict of models gives a folder for each, `<path>-<key>`. `checkpoint` is as in `restore`.

        Example: `trainer.export(module, "served", checkpoint="best")`, then `tf.saved_model.load("served").serve(x)`
        """
        return self._inference(module).export(module, os.path.expanduser(path), checkpoint, call, input_signature)

    def check(self, module: Module) -> Report:
        """Finds what would fail on the accelerator, without needing one. Example: `trainer.check(module).ok`"""
        return preflight.check(self, module)

    def verify(self, make_module: Callable[[], Module]) -> Report:
        """Makes short runs that must agree, and reports each difference. Example: `print(trainer.verify(Digits))`"""
        return verify.verify(self, make_module)

    @tracebacks.shortened
    def find_learning_rate(
        self, module: Module, *, low: float = 1e-7, high: float = 10.0, steps: int = 100
    ) -> RangeTest:
        """Sweeps the rate from `low` to `high`, and leaves the module unchanged. Example: `result.suggestion`"""
        if self.has_optimizer_for_each_model:
            raise ValueError("A range test follows one loss, so it takes one optimizer and not a dict.")
        if not 0 < low < high:
            raise ValueError(f"find_learning_rate needs 0 < low < high; got low={low} and high={high}.")
        rates = np.geomspace(low, high, arguments.to_count(steps, "steps", least=10))
        return range_test.run(self, module, self._hardware(module), rates)

    def _hardware(self, module: Module) -> devices.Hardware:
        return devices.find(self.accelerator, self.devices, self.strategy or traits.of(module).strategy)

    def _inference(self, module: Module) -> Inference:
        return Inference(self, self._hardware(module), self._last_dir if self.run_dir is None else str(self.run_dir))
