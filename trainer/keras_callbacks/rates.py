"""A Keras callback reads and assigns `optimizer.learning_rate`. The Trainer sets the rate anew at each step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from trainer.backend import optimizer_internals
from trainer.backend.variables import as_decimal
from trainer.callback import Run


class RateLink:
    """Applies a hook's learning rate: it replaces a constant rate, or rescales the rest of a schedule."""

    def __init__(self, learner: Any, uses_own_optimizer: bool) -> None:
        self._learner, self._uses_own_optimizer = learner, uses_own_optimizer
        self.assigned: dict[str, float] = {}
        """The constant rates that hooks have set, by the index of their optimizer."""
        rates = enumerate(member.rates for member in learner.optimizers.members)
        self.given = {str(place): float(each.block(0, 1, 0)[0]) for place, each in rates if each.is_constant}
        """The constant rates that the user configured, by the same index."""

    def resume(self, assigned: dict[str, float], given: dict[str, float]) -> None:
        """Restores the hooks' rates, except where the user has since configured a new one other than the hook's."""
        for place, rate in assigned.items():
            if place not in given:
                self.assigned[place] = rate
            elif np.isclose(self.given.get(place, np.nan), [given[place], rate], atol=0).any():
                self.assigned[place], self.given[place] = rate, given[place]
        self.apply()

    def apply(self) -> None:
        """Applies the `assigned` rates. Call it after a resume, and whenever the optimizers may have been rebuilt."""
        for place, member in enumerate(self._learner.optimizers.members):
            if str(place) in self.assigned:
                member.rates.replace(self.assigned[str(place)])

    @contextlib.contextmanager
    def around_hook(self, run: Run, epoch: int, keeps_changes: bool = True) -> Iterator[None]:
        members = self._learner.optimizers.members
        optimizers = [member.template if self._uses_own_optimizer else member.optimizer for member in members]
        holders = [optimizer_internals.own_rate(optimizer) for optimizer in optimizers]
        with contextlib.ExitStack() as stack:
            for place, (member, holder) in enumerate(zip(members, holders, strict=True)):
                if isinstance(holder, keras.Variable):
                    stack.enter_context(self._shown(str(place), member.rates, holder, run, epoch, keeps_changes))
            yield
        if any(optimizer_internals.own_rate(each) is not old for each, old in zip(optimizers, holders, strict=True)):
            raise ValueError(
                "A Keras callback gave the optimizer a new schedule, but the run keeps the one that it started with. "
                "Assign numbers to learning_rate, or make one schedule for the whole run."
            )

    @contextlib.contextmanager
    def _shown(
        self, place: str, rates: Any, variable: keras.Variable, run: Run, epoch: int, keeps_changes: bool
    ) -> Iterator[None]:
        """Shows the current rate in `variable` during the hook, and restores the unscaled rate afterwards."""
        own = now = as_decimal(variable.value.numpy())
        present = rates.block(max(run.step - 1, 0), 1, epoch)[0] * run.rate_scale
        shown = as_decimal(np.asarray(present, variable.dtype))
        if shown != own:
            variable.value.assign(shown)
        try:
            yield
            now = as_decimal(variable.value.numpy())
            if now != shown and keeps_changes:
                self._follow(place, rates, run, now, present)
        finally:
            own = self.assigned.get(place, own)
            if not own == now == shown:
                variable.value.assign(own)

    def _follow(self, place: str, rates: Any, run: Run, rate: float, present: float) -> None:
        if not 0 <= rate < np.inf:
            raise ValueError(f"A Keras callback set the learning rate to {rate}. Set a finite rate of at least 0.")
        if rates.is_constant or not present:
            self.assigned[place] = rate / (run.rate_scale or 1)
            self.apply()
        elif place == "0":  # The first optimizer sets the scale for all.
            run.rate_scale *= rate / present
