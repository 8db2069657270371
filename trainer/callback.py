"""Code that runs between blocks of steps, and what it can see and change."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import keras

from trainer import arguments, intervals
from trainer.backend import files
from trainer.checkpoints.directory import RunDirectory
from trainer.history import History
from trainer.module import Module


@attrs.define(kw_only=True, eq=False)
class Run:
    """The run, as a callback sees it. Example: `if run.metrics["loss"] < 0.01: run.stop()`"""

    module: Module
    optimizer: Any
    """The optimizer in use, or a dict of them."""
    dir: str
    is_chief: bool
    """Callbacks run on every worker. Only the chief should write files, which `write_file` ensures."""
    writer: Any
    """The summary writer of the training curves. It writes nothing where there are no event files."""
    history: History
    names: list[str]
    """The names in a row of the history, known before the first step. `log` may add to them."""
    step: int = 0
    epoch: int = 0
    metrics: dict[str, float] = attrs.Factory(dict)
    """The running means of the current history row, or the last row if it has just ended."""
    matrices: dict[str, Any] = attrs.Factory(dict)
    """For the row that has just ended, the metrics whose result is a matrix, as NumPy arrays named as in `metrics`."""
    rate_scale: float = arguments.number(1.0, zero=True)
    """A factor on the schedule, from the next step on."""
    min_rate: float = arguments.number(0.0, zero=True)
    """The floor for rates lowered by `rate_scale`. It is not saved, so set it in `on_start`."""
    stopped: bool = False
    already_finished: bool = False
    """Whether the run had finished before this `fit`, which then trains nothing and ignores new settings."""
    callbacks: tuple["Callback", ...] = ()
    kept_checkpoints: dict[str, list[int]] = attrs.Factory(dict)
    """The steps given to `keep_checkpoints`, by name."""
    logged: dict[str, float] = attrs.Factory(dict)
    """The values that the current hook has given to `log`."""
    is_trial: bool = False
    """True in the short runs of `Trainer.verify`, where a callback should leave no trace outside `dir`."""
    _export: Callable[..., None] = attrs.field(repr=False)
    _directory: RunDirectory = attrs.field(
        default=attrs.Factory(lambda run: RunDirectory(run.dir, run.is_chief), takes_self=True), repr=False
    )

    @property
    def settings(self) -> dict[str, Any]:
        """The Trainer's arguments, the optimizer's config and the module's hyperparameters, as JSON values."""
        return self.history.settings

    @property
    def models(self) -> dict[str, keras.Model]:
        """The models by key. A lone model has the key ""."""
        model = self.module.model
        return dict(model) if isinstance(model, Mapping) else {"": model}

    @property
    def weights(self) -> list[keras.Variable]:
        """The weights of all the models, in order."""
        return [weight for model in self.models.values() for weight in model.weights]

    def stop(self) -> None:
        """Ends the run after this step. A restart does not continue it."""
        self.stopped = True

    def log(self, name: str, value: Any) -> None:
        """In `on_validation`, adds a number to the history row. In any other hook, adds a point to the logs.

        Example: `run.log("val_bleu", score)`
        """
        if not isinstance(name, str) or not name.isprintable() or name in ("", "step"):
            raise ValueError(f'run.log needs a printable name other than "step"; got {name!r}.')
        try:
            self.logged[name] = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"run.log needs one number for {name!r}; got {value!r}.") from None

    def path(self, name: str | os.PathLike) -> str:
        """The full path for a file. A relative name starts from `dir`; in a trial, so does an absolute one."""
        return self._directory.path_of(self._confined(name))

    def has_file(self, name: str | os.PathLike) -> bool:
        """Whether the file exists at its `path`, on a disk or in a bucket. Example: `run.has_file("best.keras")`"""
        return files.exists(self.path(name))

    def write_file(self, name: str | os.PathLike, write: Callable[[str], object]) -> None:
        """On the chief, calls `write` with a scratch path, and then moves the finished file or folder into place.

        A user's own file in the run's directory is never replaced: the new file gets another name, which `path`
        gives. Example: `run.write_file("latest.keras", run.module.model.save)`
        """
        self._directory.write(self._confined(name), write)

    def _confined(self, name: str | os.PathLike) -> str:
        path = os.path.expanduser(name)
        if not self.is_trial:
            return path
        return os.path.join("", *(part for part in path.replace(":", "").split("/") if part != ".."))

    def export(
        self,
        path: str | os.PathLike,
        *,
        checkpoint: str | int | None = None,
        call: Callable | str | None = None,
        input_signature: Any = None,
    ) -> None:
        """Like `Trainer.export`, relative to `dir`. Call it on every worker. Example: `run.export("served")`"""
        self._export(self, os.fspath(path), checkpoint, call, input_signature)

    def keep_checkpoints(self, name: str, steps: Iterable[int]) -> None:
        """Keeps the checkpoints of `steps`, best first, until the next call with `name`. Saves this step if listed.

        Example: `run.keep_checkpoints("milestones", range(run.step, 0, -1000))`
        """
        self.kept_checkpoints[name] = [int(step) for step in steps]


class Callback:
    """Override the hooks that you need. After a step they run in the order below.

    Example:
        class Halve(Callback):
            every = 1000

            def on_step(self, run):
                run.rate_scale /= 2
    """

    every: int | None = None
    """`on_step` runs after each step that is a multiple of this."""
    wants_layer_stats: bool = False
    """Whether each `every`-th step logs its layers' gradient norms and update ratios. `on_log` gets them too."""

    def on_start(self, run: Run) -> None:
        """Before the first step of each `fit`, and after `set_state` in one that resumes."""

    def on_step(self, run: Run) -> None:
        pass

    def on_validation(self, run: Run) -> None:
        """When a row of the history has ended, with or without validation data."""

    def on_epoch_end(self, run: Run) -> None:
        pass

    def on_log(self, run: Run, step: int, values: dict[str, float]) -> None:
        """For each point that TensorBoard gets, named as in the history. `step` may be earlier than `run.step`."""

    def on_end(self, run: Run) -> None:
        """When a `fit` is about to return. The weights that it leaves are the final model."""

    def on_close(self, run: Run, error: BaseException | None) -> None:
        """Always runs once `on_start` has, even after an error or a signal."""

    def get_state(self) -> dict[str, Any]:
        """JSON values and NumPy arrays, kept in each checkpoint."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass

    def fits_state(self, state: dict[str, Any]) -> bool:
        """Whether a saved state belongs to this callback. A state that none accepts is kept for a later resume."""
        return True

    @staticmethod
    def parse_interval(value: int | str, name: str) -> intervals.Interval:
        """Reads 200, "200 steps" or "5 epochs". Example: `Callback.parse_interval("5 epochs", "every").epochs`"""
        return intervals.parse("None" if value is None else value, name, ("steps", "epochs"))

    @staticmethod
    def count_field(default: int | None, *, least: int = 1, **options: Any) -> Any:
        """An attrs field for a whole number, validated like the Trainer's. Example: `Callback.count_field(3)`"""
        return arguments.count(default, least=least, **options)


def hook_name(callback: Callback, hook: str) -> str:
    """Identifies a hook's code across processes, as in "Lambda.on_step.thaw"."""
    return f"{type(callback).__name__}.{hook}.{'+'.join(_authors(callback, hook))}"


def has_hook(callback: Callback, name: str) -> bool:
    """Whether the callback runs any of the code that this `hook_name` identifies."""
    kind, hook, authors = name.split(".", 2)
    return kind == type(callback).__name__ and not set(authors.split("+")).isdisjoint(_authors(callback, hook))


def _authors(callback: Callback, hook: str) -> list[str]:
    if isinstance(callback, LoopCallback):
        return callback.own_members()
    return [getattr(getattr(callback, hook, None), "__name__", "")]


class LoopCallback(Callback):
    """A callback with extra hooks inside the loop, which Keras's callbacks need. Private; each run has one.

    Its hooks may set rates and attributes that the traced step has read, and it must make those take effect itself.
    """

    def attach(self, built: Any, learner: Any) -> None:
        """Once in each `fit`, before `set_state`."""

    def check_parent(self, state: dict[str, Any] | None) -> None:
        """Called for a branch in place of `set_state`, with the state of the parent's callback of this class."""

    def own_members(self) -> list[str]:
        """The class names of the wrapped callbacks that have a user-defined hook."""
        return []

    def is_due_before_steps(self, run: Run) -> bool:
        return False

    def before_steps(self, run: Run) -> None:
        """Before a block of steps, and before its length is worked out from `every`."""

    def validate(self, run: Run, evaluate: Callable[..., dict[str, float]]) -> dict[str, float]:
        """Returns the validation values for a history row. `run.metrics` has the training means so far."""
        return evaluate()

    def stops_at_bad_step(self, run: Run, loss: float) -> bool:
        """Whether a bad step should stop the run normally instead of raising."""
        return False
