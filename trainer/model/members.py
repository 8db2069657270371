"""One clone of a Keras optimizer, built on the weights that it trains."""

import collections
import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import keras
import tensorflow as tf

from trainer.backend import optimizer_internals, patching, variables
from trainer.backend.hardware import Hardware
from trainer.backend.variables import Partitioned, raw, read, unique
from trainer.model import sharding
from trainer.model.rates import Rates
from trainer.model.thawing import Cohorts


@attrs.define(eq=False)
class Member:
    """An optimizer that holds a rate: the whole of a `Group`, or one part of a `MultiOptimizer`."""

    optimizer: keras.Optimizer
    template: keras.Optimizer
    """The user's optimizer, of which `optimizer` is a clone."""
    variables: list[keras.Variable]
    rates: Rates
    slots: dict[int, list[keras.Variable]] = attrs.Factory(dict)
    """The slot variables, by the id of their weight."""
    cohorts: Cohorts | None = None
    """None until a hook unfreezes a weight."""
    _sharded: set[int] = attrs.Factory(set)
    _partitioned: dict[int, Partitioned] = attrs.Factory(dict)

    def build(self, hardware: Hardware, sharded: set[int]) -> None:
        """`sharded` has the ids of the weights whose slots are sharded across replicas."""
        weights = {id(raw(weight)): weight for weight in self.variables}
        self.slots = {id(weight): [] for weight in self.variables}
        options: dict[str, Any] = {}

        def add_slot(add: Callable, reference_variable: Any, *arguments: Any, **named: Any) -> Any:
            weight: Any = weights.get(id(raw(reference_variable)))
            if id(weight) not in sharded:
                slot = add(reference_variable, *arguments, **named)
            else:
                options.update(variables.PER_REPLICA)
                with optimizer_internals.shaped_as(weight, [sharding.slice_size(weight, hardware.replicas)]):
                    slot = add(reference_variable, *arguments, **named)
                options.clear()
                self._sharded.add(id(weight))
                self._partitioned[id(slot)] = Partitioned(slot, weight.shape, hardware.strategy, hardware.team.rank)
            self.slots.get(id(weight), []).append(slot)
            return slot

        with (
            tf.variable_creator_scope(lambda create, **given: create(**given | options)),  # The outermost runs last.
            variables.made_locally(everything=True),
            patching.wrapped(self.optimizer, "add_variable_from_reference", add_slot),
        ):
            self.optimizer.build(self.variables)
        own = set(map(id, self.optimizer.variables))
        for listed in optimizer_internals.slots_in_lists(self.optimizer):
            for weight, slot in zip(self.variables, listed, strict=False):
                if id(slot) in own:
                    self.slots[id(weight)] = unique([*self.slots[id(weight)], slot])

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    def whole(self, variable: Any) -> Any:
        """A view of an optimizer variable that reads and assigns it in its unsharded shape."""
        return self._partitioned.get(id(variable), variable)

    def add_cohorts(self) -> Cohorts:
        """Creates `cohorts`. Call it before the optimizer's state is loaded or carried over."""
        known = {id(self.optimizer.iterations), id(self.optimizer.learning_rate)}
        scalars = [each for each in self._shared_state().values() if not each.shape.rank and id(each) not in known]
        self.cohorts = Cohorts(self.optimizer, self.variables, scalars)
        return self.cohorts

    def averages(self) -> list[tuple[Any, Any]]:
        """Each weight with its average under `use_ema`. There is none before the first update."""
        if not self.optimizer.use_ema or not self.optimizer.iterations.numpy():
            return []
        return [(weight, self.whole(mean)) for weight, mean in optimizer_internals.moving_averages(self.optimizer)]

    def apply(self, gradients: Sequence[Any]) -> sharding.Slices:
        """Runs the optimizer inside the trace. A weight whose gradient is None stays as it is."""
        if all(gradient is None for gradient in gradients):
            return []
        with self.cohorts.in_effect() if self.cohorts else contextlib.nullcontext():
            if self._sharded:
                return sharding.apply(self.optimizer, list(gradients), self.variables, self._sharded)
            self.optimizer.apply(gradients, self.variables)
        return []

    def carry_over(self, old: "Member | None", count: int) -> None:
        """Copies the state of the weights that `old` also trained. The others start afresh at iteration `count`."""
        kept = [weight for weight in self.variables if old and id(weight) in old.slots]
        if count and (len(kept) < len(self.variables) or (old and old.cohorts)):
            self.add_cohorts().carry_over(count, kept, old.cohorts if old else None)
        self.optimizer.iterations.assign(count)
        for weight, average in self.averages():  # A new weight's average starts from the weight, and not from 0.
            average.assign(read(weight))
        if old is None:
            return
        for weight in kept:
            for before, after in zip(old.slots[id(weight)], self.slots[id(weight)], strict=True):
                self.whole(after).assign(read(old.whole(before)))
        old_state = old._shared_state()
        for name, variable in self._shared_state().items():
            if name in old_state:
                variable.assign(read(old_state[name]))

    def _shared_state(self) -> dict[str, Any]:
        """The non-slot variables, such as `iterations`, under names that match between clones."""
        slots = {id(slot) for each in self.slots.values() for slot in each}
        counts: collections.Counter[str] = collections.Counter()
        found = {}
        for variable in self.optimizer.variables:
            if id(variable) not in slots:
                kind = f"{re.sub(r'_[0-9]+$', '', variable.name)} {variable.shape}"  # Keras numbers unnamed variables.
                counts[kind] += 1
                found[f"{kind} {counts[kind]}"] = variable
        return found
