"""The comparisons, and the likely cause of each difference."""

import contextlib
import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from trainer import tracebacks
from trainer.backend import seeds
from trainer.callback import Callback
from trainer.data.stream import checksum
from trainer.masking import masked_text
from trainer.messages import TrainerWarning
from trainer.model import built
from trainer.module import Module
from trainer.report import Report
from trainer.settings import Settings
from trainer.setup import Setup
from trainer.verifying import mixing
from trainer.verifying.trials import Outcome, Trials, hardware_of

_ONE_CPU: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "strategy": None}
_LAST_BITS, _ROUNDING, _ROUNDING_IN_16_BITS = 1e-6, 1e-3, 5e-2


def verify(settings: Settings, make_module: Callable[[], Module]) -> Report:
    if isinstance(make_module, Module) or not callable(make_module):
        raise TypeError(
            "verify needs a new module for each run, so it takes the class or a function, as in "
            f"verify(lambda: Digits(width=64)); got {make_module!r}."
        )
    if hardware_of(settings).workers > 1:
        raise ValueError("verify makes its runs in one process. Call it without the launcher or TF_CONFIG.")
    callbacks, notes = _copyable_callbacks(settings)
    with tempfile.TemporaryDirectory() as folder, seeds.preserved():
        trials = Trials(settings.changed(callbacks=callbacks), make_module, folder)
        name = type(trials.new_module()).__name__
        comparisons = _Comparisons(trials)
        comparisons.make_all()
    problems = list(dict.fromkeys(map(masked_text, comparisons.problems)))
    return Report(name, problems, notes + comparisons.notes, f"no problems found in runs {comparisons.summary}.")


def _copyable_callbacks(settings: Settings) -> tuple[list[Callback], list[str]]:
    """The callbacks that can be deep-copied, and a note on each of the others."""
    callbacks, notes = [], []
    for callback in settings.callbacks:
        try:
            copy.deepcopy(callback)
        except Exception as error:
            notes.append(f"{type(callback).__name__} was left out, as it cannot be copied: {error}.")
        else:
            callbacks.append(callback)
    return callbacks, notes


def _rounding(precision: str) -> float:
    return _ROUNDING_IN_16_BITS if "16" in precision else _ROUNDING


class _Comparisons:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._settings = trials, trials.settings
        self._hardware = hardware_of(trials.settings)
        self._usual = Outcome(Module())  # A placeholder with no steps, until the first run has ended.
        self._done: list[str] = []
        self.problems: list[str] = []
        self.notes: list[str] = []

    @property
    def summary(self) -> str:
        return f"of {self._usual.steps} steps: {'; '.join(self._done)}"

    def make_all(self) -> None:
        with self._attempt("A short run"):
            self._usual = self._trials.run("usual")
        if not self._usual.steps:
            return
        repeats = False
        with self._attempt("A second run"):
            repeats = self._twice()
        if repeats:
            with self._attempt("Stopping and resuming"):
                self._resumed()
            with self._attempt("A run without validation"):
                self._without_validation()
        else:
            self.notes.append("No other runs were compared, as they would differ for the same reason.")
        with self._attempt("Splitting each batch over two replicas"):
            self._split(repeats)

    def _twice(self) -> bool:
        again = self._trials.run("again")
        self._done.append("run twice")
        difference = self._difference(self._usual, again)
        if not difference:
            return True
        if not self._usual.starts_like(again):
            cause = "They start from different weights, so build() or __init__ has unseeded randomness"
        elif self._first_batch() != self._first_batch():
            cause = "Their first batches differ, so the data is unseeded"
        else:
            cause = "Likely the data, loss() or a callback is unseeded, or keeps state in a global or in its class"
        self.problems.append(
            f"Two runs with the same seed differ: {difference}. {cause}. The Trainer's seed does not reach "
            "np.random.default_rng(), the clock, or what is drawn in __init__: give those a seed of their own."
        )
        return False

    def _resumed(self) -> None:
        self._trials.restore("usual")
        if self._usual.steps < 2:
            self.notes.append("A run of one step cannot be stopped in the middle, so none was resumed.")
            return
        step = min(self._usual.steps // 2 + 1, self._usual.steps - 1)
        self._trials.run("resumed", stop_after=step)
        resumed = self._trials.run("resumed")
        self._done.append("stopped and resumed")
        difference = self._difference(self._usual, resumed)
        if resumed.first_step != step:
            self.problems.append(f"A run that was stopped after step {step} left no checkpoint of that step.")
        elif difference:
            self.problems.append(
                f"A run that is stopped after step {step} and resumed differs from one that is not: {difference}. "
                "Likely there is state that the checkpoint misses: a Python value or a random generator in the module, "
                "the data or a callback. Keep it in a tf.Variable made in build(), or in the callback's get_state."
            )

    def _without_validation(self) -> None:
        prefixes = tuple(f"{split}_" for split in self._settings.validate_on)
        if not any(name.startswith(prefixes) for _, name in self._usual.values):
            return
        validated = self._usual
        if self._settings.callbacks:  # Callbacks may legitimately act on validation results.
            validated = self._trials.run("validated", callbacks=())
        unvalidated = self._trials.run("unvalidated", callbacks=(), validate_on=())
        self._done.append("with and without validation")
        difference = self._difference(validated, unvalidated)
        if difference:
            self.problems.append(
                f"Validation changes training. Of runs with and without it, {difference}. Likely loss() changes state "
                "when `training` is False, as by calling the model with training=True or assigning a variable, or "
                "the splits draw from one random generator."
            )

    def _split(self, repeats: bool) -> None:
        whole = self._usual
        if self._hardware.kind != "cpu" or self._hardware.replicas > 1:
            whole = self._trials.run("whole", **_ONE_CPU)
        with self._setup(whole.module) as setup:
            if any(getattr(layer, "stateful", False) for layer in setup.built.layers):
                self.notes.append("A stateful RNN needs each batch whole, so no run was split.")
                return
            findings = mixing.examine(setup)
        halves = self._trials.run("halves", **_ONE_CPU | {"devices": 2})
        self._done.append("split in two")
        if findings.mixed and whole.difference(halves, _LAST_BITS):
            self.problems.append(
                f"loss() mixes the examples of a batch in {', '.join(map(repr, findings.mixed))}, so the result "
                "changes when a batch is split over devices or by accumulate. Look for a mean, a softmax or a product "
                "across the first axis, or shapes that broadcast to [batch, batch]. If it is meant, as in a "
                "contrastive loss, compare with the replica context's all_gather of the rows; see docs/recipes.md."
            )
            return
        difference = whole.difference(halves, _rounding(setup.built.policy.name))
        if not difference or not repeats:
            return
        if findings.expected_causes:
            causes = ", and ".join(findings.expected_causes)
            self.notes.append(f"The result depends on the number of replicas, as {causes}.")
        else:
            self.problems.append(
                f"A run with each batch split in two differs from one with whole batches: {difference}. Likely loss() "
                "or a layer uses the size of the batch, or a statistic that mixes its examples."
            )

    def _difference(self, expected: Outcome, found: Outcome) -> str | None:
        """Compares exactly on a CPU, and within rounding elsewhere, where the order of sums varies."""
        past = built.past_of(expected.module)
        assert past is not None
        return expected.difference(found, 0 if self._hardware.kind == "cpu" else _rounding(past.precision))

    def _first_batch(self) -> int:
        with self._setup(self._trials.new_module()) as setup:
            return checksum(setup.stream("train", training=True).peek())

    def _setup(self, module: Module) -> Setup:
        settings = self._settings.changed(**_ONE_CPU)
        return Setup(settings, module, hardware_of(settings), settings.seed or 0, trains=True)

    @contextlib.contextmanager
    def _attempt(self, doing: str) -> Iterator[None]:
        """Records any exception or TrainerWarning raised inside as a problem."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TrainerWarning)
            try:
                yield
            except Exception as error:
                self.problems.append(f"{doing} raised {type(error).__name__}{tracebacks.last_line(error)}: {error}")
        self.problems += [str(warning.message) for warning in caught if warning.category is TrainerWarning]
