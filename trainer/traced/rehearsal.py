"""A dry run of a user's update, with no loss and no optimizer, to learn which variables it writes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.backend import graphs, internals, random_internals
from trainer.backend.variables import Backup
from trainer.model.optimizers import Group
from trainer.traced.replicas import Replicas
from trainer.traced.update import Handle, Update


class Rehearsed(NamedTuple):
    update: Update
    provisional: Sequence[Any] = ()
    """The variables that the update may change before the step is known to be good."""
    graph: tf.Graph | None = None
    is_the_users: bool = False


class DryStep(Handle):
    """A `step` whose gradients are all ones, and whose `apply` does nothing."""

    def __init__(self, module: Any, groups: Sequence[Group], on_gradients: Callable[[], object] = tuple) -> None:
        super().__init__(module, groups)
        self._on_gradients = on_gradients
        self.calls: list[tuple[str, list[Group]]] = []

    @tf.autograph.experimental.do_not_convert
    def gradients(self, key: str | None = None) -> list[tf.Tensor]:
        self._check_not_in_a_branch("gradients")
        self.calls.append(("gradients", self._chosen(key)))
        self._on_gradients()
        return [tf.ones(variable.shape, variable.dtype) for variable in self.variables(key)]

    def apply(self, gradients: Sequence[Any], key: str | None = None) -> None:
        self._check_not_in_a_branch("apply")
        self._by_group(gradients, key)
        self.calls.append(("apply", self._chosen(key)))


def rehearse(
    update: Update,
    call: Callable,
    module: Any,
    groups: Sequence[Group],
    replicas: Replicas,
    accumulates: bool,
    eager_variables: Sequence[Any] | None,
) -> Rehearsed:
    """Dry-runs `update`. Under compile="eager" there is no graph, so all `eager_variables` count as written."""
    steps: list[DryStep] = []

    def dry_run(update: Update) -> None:
        steps.append(DryStep(module, groups))
        with random_internals.stateless_ops():
            call(update, steps[-1])

    def trace(update: Update) -> tf.Graph:
        def rehearsal() -> None:
            replicas.each(functools.partial(dry_run, update))

        return tf.function(rehearsal, autograph=False).get_concrete_function().graph

    graph = None
    if eager_variables is not None:
        with Backup(eager_variables):
            replicas.each(functools.partial(dry_run, update))
        written = list(eager_variables)
    else:
        try:
            graph = trace(update)
        except tf.errors.OperatorNotAllowedInGraphError:  # It branches on a tensor.
            update = internals.with_autograph(update)
            graph = trace(update)
        written = graphs.written_variables(graph)

    calls = steps[-1].calls
    _check_calls([method for method, _ in calls], accumulates)
    for method, applied in calls[:-1]:
        if method == "apply":  # A later call may yet find the step bad.
            written += [variable for group in applied for variable in (*group.variables, *group.state().values())]
    return Rehearsed(update, written, graph, is_the_users=True)


def _check_calls(methods: list[str], accumulates: bool) -> None:
    for method in ("gradients", "apply"):
        if method not in methods:
            raise ValueError(
                f"The update never calls step.{method}. The simplest one is: step.apply(step.gradients())."
            )
    if accumulates and methods.count("gradients") > 1:
        raise ValueError(
            "The update asks for gradients twice, but under accumulate a step's earlier batches are gone by the "
            "second time. Drop accumulate, and use a larger batch_size or more devices."
        )
