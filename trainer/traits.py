"""What a module may bring beyond `build`, `loss` and `data`.

A user's `Module` gets the defaults, and need not know of them. A module that wraps a compiled model inherits
from `Traits`. The core asks for a trait, and never whether a module came from Keras.
"""

from collections.abc import Callable
from typing import Any


class FullNames(dict[str, Any]):
    """A metric's results, to be reported under these names with no prefix."""


class Traits:
    """All but `strategy` are read after `build`. They are properties, which keeps them out of the hyperparameters."""

    @property
    def strategy(self) -> Any:
        """The `tf.distribute.Strategy` under which the model's variables were already made, if any."""
        return None

    @property
    def runs_eagerly(self) -> bool:
        """Whether `compile="auto"` means "eager"."""
        return False

    @property
    def loss_has_penalties(self) -> bool:
        """Whether `model.losses` are in what `loss` returns, and must not be added to it."""
        return False

    @property
    def allows_nan(self) -> bool:
        """Whether arrays may hold NaN, as targets that a loss masks do."""
        return False

    @property
    def takes_own_steps(self) -> bool:
        """Whether `loss` updates the weights itself in training. It then returns nothing, and reports by metrics."""
        return False

    @property
    def own_optimizer(self) -> Any:
        """The optimizer to use if the Trainer is given none. The run starts from its state, and updates it."""
        return None

    @property
    def steps_before(self) -> Any:
        """A variable with the steps that `own_optimizer` took before this run, or None."""
        return None

    @property
    def order_offset(self) -> int:
        """Added to the seed that shuffles the training data, so that a model's second run has a new order."""
        return 0

    @property
    def own_metrics(self) -> dict[str, Any] | None:
        """Metrics that replace those found among the module's attributes and layers."""
        return None

    @property
    def predict_call(self) -> Callable[[Any], Any] | None:
        """What `predict` calls with a batch in place of the model."""
        return None

    def batch_size_of(self, split: str) -> int | None:
        """A batch size that overrides the Trainer's for this split."""
        return None

    def variable_groups(self) -> dict[str, list[Any]]:
        """Extra state to save, by group name. A member is a variable or an object that holds variables."""
        return {}

    def begin_run(self, resumes: bool) -> None:
        """In `fit`, after a checkpoint's variables are loaded and before `data` is called."""

    def end_run(self, history: Any) -> None:
        """When `fit` is about to return."""


_DEFAULTS = Traits()


def of(module: object) -> Traits:
    return module if isinstance(module, Traits) else _DEFAULTS
