"""Which optimizer trains which weights, and at what rate."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import keras

from trainer.backend import compile_internals, optimizer_internals, patching, variables
from trainer.backend.variables import read, unique
from trainer.messages import suggest, warn
from trainer.model import optimizer_templates as templates
from trainer.model import sharding, tables
from trainer.model.averages import Averages
from trainer.model.built import Built
from trainer.model.keras_schedules import KerasSchedule
from trainer.model.members import Member
from trainer.model.own_optimizer import OffsetSchedule
from trainer.model.rates import Length, Rates
from trainer.model.trainable import trainable_weights

_Multi = keras.optimizers.MultiOptimizer


@attrs.frozen(eq=False)
class Group:
    """One entry of `optimizer=`, and what it trains."""

    key: str
    """Key in the optimizer dict; empty for a single optimizer."""
    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    members: list[Member]
    rates: Rates
    """The rates that are logged: those of the default optimizer, in a `MultiOptimizer`."""
    averages: Averages | None = None

    @property
    def loss(self) -> str:
        return self.key or "loss"

    @property
    def is_sharded(self) -> bool:
        return any(member.is_sharded for member in self.members)

    def tag(self, name: str) -> str:
        return _tag(name, self.key)

    def slots_of(self, variable: keras.Variable) -> list[keras.Variable]:
        return next(member.slots[id(variable)] for member in self.members if id(variable) in member.slots)

    def state(self) -> dict[str, Any]:
        """Every variable that `apply` writes besides the weights, by checkpoint name."""
        found = {f"{self.tag('optimizer')}/{i}": each for i, each in enumerate(self.optimizer.variables)}
        for place, member in enumerate(self.members):
            for i, variable in enumerate(member.cohorts.variables if member.cohorts else ()):
                found[f"{self.tag('thawed')}/{place}/{i}"] = variable
        return found | (self.averages.variables() if self.averages else {})

    def apply(self, gradients: Sequence[Any]) -> sharding.Slices:
        """Runs inside the trace. Pass the result to `finish`, outside any `only_rows_move` context."""
        by_id = dict(zip(map(id, self.variables), gradients, strict=True))
        return [each for member in self.members for each in member.apply([by_id[id(w)] for w in member.variables])]

    def finish(self, slices: sharding.Slices) -> None:
        sharding.gather(slices)
        if self.averages:
            self.averages.update()
        if isinstance(self.optimizer, _Multi):
            self.optimizer.iterations.assign_add(1)


@attrs.frozen(kw_only=True)
class Options:
    schedule: Any
    length: Length
    replaces_schedule: bool
    """Whether `schedule` may override the optimizer's own schedule."""
    accumulate: int
    lazy_embeddings: bool
    shard: bool
    is_the_models: bool
    """Whether the optimizer comes from `model.compile`. The run then continues from its state."""


class Groups:
    """A run's optimizers, whether the Trainer applies them or a model's own `train_step` does."""

    groups: list[Group]

    @property
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group.members]

    def as_given(self) -> Any:
        """The optimizer in use, or a dict of them."""
        by_key = {group.key: group.optimizer for group in self.groups}
        return by_key.get("", by_key)


class Optimizers(Groups):
    """Builds the groups, and rebuilds them when `trainable` changes. Use it in the module's strategy scope."""

    def __init__(self, built: Built, given: Any, options: Options, saved_names: Collection[str] = ()) -> None:
        """`saved_names` are the variables of the checkpoint to be loaded. Optional state is created to match them."""
        self._built, self._options = built, options
        self._own = given if options.is_the_models else None
        if isinstance(given, Mapping):
            _check_keys(given, built.models)
        else:
            given = {"": given}
        self._templates: dict[str, keras.Optimizer] = {}
        self.scaling: tuple[float, float] | None = None
        """The loss scaling that the user's optimizer asked for: the initial scale, and the steps between doublings."""
        for key, optimizer in given.items():
            self._templates[key], scaling = templates.without_scaling(templates.instance(optimizer))
            self.scaling = self.scaling or scaling
        self._averages = {
            key: Averages(_tag("averages", key), self._models(key), self._chooser(key), options.accumulate)
            for key in self._templates
        }
        self.groups, self.tables = self._make_groups(options.shard)
        for group in self.groups:
            for place, member in enumerate(group.members):
                if f"{group.tag('thawed')}/{place}/0" in saved_names:
                    member.add_cohorts()
                if self._own is not None:
                    for source, target in compile_internals.matching_state(member.template, member.optimizer):
                        member.whole(target).assign(source.numpy())
            self._averages[group.key].expect(saved_names)
            self._averages[group.key].follow(group.members)

    def variables(self) -> dict[str, Any]:
        """The variables by checkpoint name. A sharded slot is a `Partitioned`."""
        found = {name: variable for group in self.groups for name, variable in group.state().items()}
        for member in self.members:
            found = {name: member.whole(variable) for name, variable in found.items()}
        return found

    def averages(self) -> list[tuple[Any, Any]]:
        """(weight, average) for each weight that has an average."""
        pairs = [pair for averages in self._averages.values() for pair in averages.pairs()]
        return pairs + [pair for member in self.members for pair in member.averages()]

    def follow_trainable(self) -> None:
        """Rebuilds the groups after a change of `trainable`. Weights that were trained before keep their slots."""
        old_groups = self.groups
        self.groups, self.tables = self._make_groups(self._options.shard)
        for old, new in zip(old_groups, self.groups, strict=True):
            _carry_over(old, new)
            self._averages[new.key].follow(new.members, old.members)
        self.share_state()

    def share_state(self, is_final: bool = False) -> None:
        """Gives a compiled model's own optimizer the run's state. A sharded optimizer does so only if `is_final`."""
        if self._own is None:
            return
        (group,) = self.groups
        if group.is_sharded:
            if not is_final:
                return
            (whole,), _ = self._make_groups(shard=False)
            _carry_over(group, whole)
            group = whole
        for member in group.members:  # The user's optimizer shares the clone's variables, so it stays current.
            compile_internals.adopt_state(member.template, member.optimizer)
        if not any(self._own is member.template for member in group.members):
            compile_internals.build_wrapper(self._own, group.variables)

    def _models(self, key: str) -> list[keras.Model]:
        return [self._built.models[key]] if key else list(self._built.models.values())

    def _chooser(self, key: str) -> Callable[[Any], keras.Optimizer]:
        """A function from a weight to the user's optimizer for it."""
        template = self._templates[key]
        return optimizer_internals.optimizer_map(template) if isinstance(template, _Multi) else lambda _: template

    def _make_groups(self, shard: bool) -> tuple[list[Group], tables.Tables]:
        hardware = self._built.hardware
        groups = [self._unbuilt_group(key) for key in self._templates]
        trained = [(each.template, weight) for group in groups for each in group.members for weight in each.variables]
        found = tables.find(self._built.layers, trained, self._options.lazy_embeddings)
        sharded = sharding.choose(trained, found, hardware.replicas) if shard and hardware.replicas > 1 else set()
        for group in groups:
            for member in group.members:
                member.build(hardware, sharded)
            if isinstance(group.optimizer, _Multi):
                with contextlib.ExitStack() as stack:  # It would build its members a second time.
                    for member in group.members:
                        stack.enter_context(patching.wrapped(member.optimizer, "build", lambda build, weights: None))
                    group.optimizer.build(group.variables)
        return groups, found

    def _unbuilt_group(self, key: str) -> Group:
        weights = unique(weight for model in self._models(key) for weight in trainable_weights(model))
        if not weights:
            raise ValueError(
                f"The model {key + ' ' if key else ''}has no trainable weights, so the loss reaches none. "
                "Check `trainable`, and that loss() calls the model."
            )
        template, choose = self._templates[key], self._chooser(key)
        chosen = {id(weight): choose(weight) for weight in weights}
        used = unique(chosen.values())
        with variables.made_locally(everything=True):
            clones = {id(each): templates.clone(each) for each in used}
            if isinstance(template, _Multi):
                _warn_of_idle_patterns(choose, [weight for model in self._models(key) for weight in model.weights])
                optimizer = _Multi(lambda weight: clones[id(chosen[id(weight)])])
            else:
                optimizer = clones[id(template)]

        main = getattr(choose, "default_optimizer", used[0])
        reported = self._rates(key, main, main)
        members = []
        for each in used:
            own = [weight for weight in weights if chosen[id(weight)] is each]
            members.append(
                Member(clones[id(each)], each, own, reported if each is main else self._rates(key, each, main))
            )
        return Group(key, optimizer, weights, members, reported, self._averages[key])

    def _rates(self, key: str, template: keras.Optimizer, main: keras.Optimizer) -> Rates:
        """A schedule sets the rate of the `main` optimizer, and the others keep their ratio to it."""
        schedule, length = self._options.schedule, self._options.length
        if isinstance(schedule, Mapping):
            schedule = schedule.get(key)
        own, base = templates.own_schedule(template), templates.own_schedule(main)
        if schedule is None:
            goes_on = self._own is not None and isinstance(own, KerasSchedule)
            return Rates(OffsetSchedule(own, self._built.traits.steps_before) if goes_on else own, length)
        has_schedule = callable(own) or callable(base)
        if has_schedule and not self._options.replaces_schedule:
            raise ValueError("Both schedule= and the optimizer's learning_rate are schedules. Keep one of them.")
        if has_schedule or template is main:
            return Rates(schedule, length)
        if not base:
            raise ValueError(
                "The MultiOptimizer's default optimizer has the rate 0, so the others have no ratio to it."
            )
        return Rates(schedule, length, own / base)


def _tag(name: str, key: str) -> str:
    return f"{name}/{key}" if key else name


def _carry_over(old: Group, new: Group) -> None:
    new.optimizer.iterations.assign(read(old.optimizer.iterations))
    by_template = {id(member.template): member for member in old.members}
    for member in new.members:
        before = by_template.get(id(member.template))
        member.carry_over(before, int((before or old).optimizer.iterations.numpy()))


def _check_keys(given: Mapping[str, Any], models: dict[str, keras.Model]) -> None:
    for key in given:
        if key not in models:
            hint = "Return a dict of models from build()." if "" in models else suggest(key, models)
            raise ValueError(f"optimizer has the key {key!r}, which names no model. {hint}")
    idle = [key for key, model in models.items() if key not in given and trainable_weights(model)]
    if idle:
        warn(f"No optimizer trains the models {idle}. Add them to optimizer, or set their trainable = False.")


def _warn_of_idle_patterns(choose: Any, weights: list[keras.Variable]) -> None:
    """`weights` includes frozen ones, as a hook may unfreeze them later."""
    if not hasattr(choose, "items"):  # A function has no patterns.
        return
    used = {id(choose(weight)) for weight in weights}
    for pattern, optimizer in choose.items():
        if id(optimizer) not in used:
            warn(
                f"The pattern {pattern!r} of the MultiOptimizer matches no weight. "
                f"Patterns are held against paths such as {weights[0].path!r}."
            )
