"""Callbacks that keep the best of a run. A resume with another `monitor` keeps the earlier best too."""

import functools
import math
import os
from collections.abc import Iterable
from typing import Any

import attrs
import tensorflow as tf

from callbacks.keras_names import explained
from callbacks.monitors import Monitor
from trainer import Callback, Run


def _stem(name: str) -> str:
    return str(name).removesuffix(".keras")


def _copy_file(source: str, target: str) -> None:
    tf.io.gfile.copy(os.fsencode(source), os.fsencode(target), overwrite=True)  # A str path must be UTF-8.


@attrs.define(eq=False, slots=False)
class _Best(Monitor):
    """A monitor whose saved state is matched by `name`, not by the metric that it monitors."""

    name: str = attrs.field(default="best", kw_only=True, converter=_stem)

    def on_start(self, run: Run) -> None:
        kind = BestModel if isinstance(self, BestModel) else BestCheckpoint
        if sum(isinstance(other, kind) and other.name == self.name for other in run.callbacks) > 1:
            raise ValueError(f"Two {kind.__name__} callbacks are both named {self.name!r}. Give one another name=.")
        super().on_start(run)
        self._state["name"] = self.name

    def fits_state(self, state: dict[str, Any]) -> bool:
        return state["name"] == self.name if "name" in state else super().fits_state(state)

    def _ranked(self, run: Run, steps: Iterable[int]) -> list[list[Any]]:
        return sorted(self._scored(run, set(steps)), key=lambda entry: (self._sign * entry[0], entry[1]))

    def _scored(self, run: Run, steps: Iterable[int]) -> list[list[Any]]:
        """The value and the step, for those steps at which the history has a value."""
        values = dict(zip(run.history.steps, run.history.history.get(self.monitor, ()), strict=False))
        return [[values[step], step] for step in steps if not math.isnan(values.get(step, math.nan))]


@explained
@attrs.define(eq=False, slots=False)
class BestModel(_Best):
    """Keeps the best model so far as best.keras in the run's directory. Example: `BestModel("val_accuracy")`

    `name` takes the place of "best", so that a run can keep the best by several measures.
    """

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        for model in run.models.values():
            model.get_config()  # A model that Keras cannot save raises here, and not after the first epoch.
        if not run.already_finished and not self._exists(run):  # The file may have been deleted.
            self._state["best"] = None

    def on_validation(self, run: Run) -> None:
        if self._improved(run):
            self._state["step"] = run.step
            for name, model in zip(self._files(run), run.models.values(), strict=True):
                run.write_file(name, model.save)

    def _start_counting(self, run: Run, earlier: dict[str, Any]) -> None:
        """Copies the earlier best to best-step-<n>.keras. The best of such copies is then the one to beat."""
        steps = list(earlier.get("copies", []))
        if earlier.get("best") is not None and self._exists(run):
            column = run.history.history[earlier["watches"][0]]
            steps.append(earlier.get("step") or run.history.steps[column.index(earlier["best"])])
            if not self._exists(run, steps[-1]):  # After a kill the copy exists, and best.keras may be newer.
                self._copy(run, None, steps[-1])
        self._state["copies"] = steps = [step for step in sorted(set(steps)) if self._exists(run, step)]
        for value, step in self._ranked(run, steps)[:1]:
            self._state |= {"best": value, "step": step}
            self._copy(run, step, None)

    def _files(self, run: Run, step: int | None = None) -> list[str]:
        """One file name per model: of the current best, or of the copy from `step`."""
        stem = self.name if step is None else f"{self.name}-step-{step}"
        return [f"{stem}-{key}.keras" if key else f"{stem}.keras" for key in run.models]

    def _exists(self, run: Run, step: int | None = None) -> bool:
        return all(map(run.has_file, self._files(run, step)))

    def _copy(self, run: Run, source: int | None, target: int | None) -> None:
        for old, new in zip(self._files(run, source), self._files(run, target), strict=True):
            run.write_file(new, functools.partial(_copy_file, run.path(old)))


@explained
@attrs.define(eq=False, slots=False)
class BestCheckpoint(_Best):
    """Keeps the `keep` best checkpoints, so it works for any model. `Trainer.restore(module, "best")` loads the first.

    Example: `BestCheckpoint("val_accuracy", keep=3)`. A second one needs its own `name`, which `restore` then takes.
    """

    keep: int = Callback.count_field(1)

    def on_start(self, run: Run) -> None:
        if run.settings["trainer"]["checkpoint_every"] is None:
            raise ValueError("BestCheckpoint needs checkpoints. Leave checkpoint_every out, or give an interval.")
        super().on_start(run)

    def on_validation(self, run: Run) -> None:
        value = self._value(run)
        if value is None:
            return
        ranking = self._scored(run, run.kept_checkpoints.get(self.name, []))
        values = [*(kept for kept, _ in ranking), None]
        place = next((index for index, kept in enumerate(values) if self._beats(value, kept)), None)
        if place is not None:
            ranking.insert(place, [value, run.step])
        run.keep_checkpoints(self.name, [step for _, step in ranking[: self.keep]])

    def _start_counting(self, run: Run, earlier: dict[str, Any]) -> None:
        """Moves the checkpoints kept so far to "<name>-earlier", and ranks them again by the current monitor."""
        spare = f"{self.name}-earlier"
        steps = [*run.kept_checkpoints.get(self.name, []), *run.kept_checkpoints.get(spare, [])]
        if steps and not run.already_finished:
            run.keep_checkpoints(spare, dict.fromkeys(steps))
            run.keep_checkpoints(self.name, [step for _, step in self._ranked(run, steps)[: self.keep]])
