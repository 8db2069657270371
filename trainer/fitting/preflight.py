"""`Trainer.check`: finds what would stop a module on the target hardware, without needing that hardware.

The module is set up on a CPU, where XLA stands in for the accelerator's compiler. For a TPU it is then set up again
under TensorFlow's own TPUStrategy, and the whole step is traced as `fit` would trace it.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.backend import devices
from trainer.backend.hardware import Hardware
from trainer.backend.variables import raw
from trainer.checks import compiler
from trainer.fitting import memory
from trainer.fitting.learner import make_learner
from trainer.inference.evaluation import Evaluator
from trainer.messages import TrainerWarning
from trainer.model import built
from trainer.module import Module
from trainer.report import LayerSize, Memory, Report
from trainer.settings import Settings
from trainer.setup import Setup
from trainer.traced.replicas import has_collectives


def check(settings: Settings, module: Module) -> Report:
    kind, replicas = devices.planned(settings.accelerator, settings.devices, settings.strategy)
    preflight = _Preflight(settings, module, kind == "tpu", replicas)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TrainerWarning)
        try:
            preflight.run()
        except Exception as error:
            preflight.problems.append(f"{type(error).__name__}: {error}")
    problems = preflight.problems + [str(each.message) for each in caught if each.category is TrainerWarning]
    target = f"{type(module).__name__} on {replicas} {kind.upper()} replica{'s' if replicas > 1 else ''}"
    return Report(
        target, list(dict.fromkeys(problems)), preflight.notes, memory=preflight.memory, layers=preflight.layers
    )


class _Preflight:
    def __init__(self, settings: Settings, module: Module, for_tpu: bool, replicas: int) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.memory: Memory | None = None
        self.layers: list[LayerSize] = []
        self._module, self._for_tpu, self._replicas = module, for_tpu, replicas
        self._seed = built.seed_of(module, settings.seed)
        self._under_xla = for_tpu or settings.compile == "xla"
        self._made_on_the_cpu: list[tf.Variable] = []
        if for_tpu and settings.compile == "eager":
            self.problems.append('A TPU runs only compiled code. Drop compile="eager".')
        if self._under_xla:
            settings = settings.changed(compile="xla")
        elif settings.compile != "eager":
            settings = settings.changed(compile="graph")
        self._settings = settings

    def run(self) -> None:
        existing = built.of(self._module)
        hardware = existing.hardware if existing else Hardware("cpu")
        with tf.variable_creator_scope(self._note_variable), self._setup(hardware) as setup:
            compiles = self._on_this_machine(setup)
        if not self._for_tpu or not compiles or hardware.kind == "tpu":
            return
        if built.past_of(self._module):
            self.notes.append("This module is built, so it was not traced under TPUStrategy. Check a new one.")
            return
        with self._setup(devices.tpu_for_tracing(self._replicas)) as setup:
            self._under_tpu_strategy(setup)

    def _setup(self, hardware: Hardware) -> Setup:
        return Setup(self._settings, built.stand_in(self._module), hardware, self._seed, trains=True)

    def _note_variable(self, create: Callable, **options: Any) -> tf.Variable:
        self._made_on_the_cpu.append(create(**options))
        return self._made_on_the_cpu[-1]

    def _on_this_machine(self, setup: Setup) -> bool:
        """Checks the module on the CPU, and returns whether its step compiles."""
        train, validation = setup.stream("train", training=True), setup.validation_streams()
        setup.warn_of_unused_batch_size()
        blockers: list[str] = []
        for split, stream in {**validation, "train": train}.items():
            self._cannot_resume(stream.caveats())
            if self._under_xla:
                blockers += compiler.input_problems(f"data({split!r})", stream)
            if self._for_tpu:
                self.problems += compiler.uneven_batches(stream, self._replicas)
        self.problems += blockers  # Now, in case the trace raises.

        learner = make_learner(setup, train)
        self.memory = memory.estimate(setup, learner, train, self._replicas)
        self.layers = memory.layer_sizes(setup.built)
        graphs = [learner.trace.graph, *learner.update_graphs]
        graphs += [Evaluator(setup, stream).trace.graph for stream in validation.values()]
        self._cannot_resume(setup.checks.caveats(learner.trace, learner.update_graphs))
        if self._replicas > 1:
            self.notes += _unsynchronized(setup.built.layers)
        if self._under_xla:
            blockers += [problem for graph in graphs for problem in compiler.missing_kernels(graph)]
        if not blockers:
            try:
                learner.prepare()
            except tf.errors.OpError as error:
                blockers.append(f"XLA cannot compile the step: {compiler.reason(error.message)}")
        self.problems += blockers
        learner.planner.check()
        setup.checks.warn_of_doubts(learner.trace, train, self._replicas, self._settings.accumulate)
        return not blockers

    def _under_tpu_strategy(self, setup: Setup) -> None:
        made = set(map(id, self._made_on_the_cpu))
        if any(id(raw(variable)) in made for variable in setup.built.variables().values()):
            self.notes.append(
                "Some layers are made outside build(), and this check has built them on the CPU. So the step was not "
                "traced under TPUStrategy, and `fit` needs a new module. Make them inside build()."
            )
            return
        train, validation = setup.stream("train", training=True), setup.validation_streams()
        learner = make_learner(setup, train)
        learner.prepare()
        for stream in validation.values():
            Evaluator(setup, stream).blocks.function(stream.preview(), None)
        if has_collectives(setup.built.layers, learner.trace.graph):
            self.notes.append(
                "loss() talks to the other replicas, as synchronized BatchNormalization does. So of a short batch "
                f"that does not divide by {self._replicas}, each core may get all the rows, and need the memory for "
                "them. Drop that batch, or make it divide."
            )

    def _cannot_resume(self, caveats: Iterable[str]) -> None:
        self.problems += [f"{caveat}. Such a run cannot be resumed exactly." for caveat in caveats]


def _unsynchronized(layers: list[keras.Layer]) -> Iterator[str]:
    normalizers = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    names = [layer.name for layer in normalizers if layer.trainable and not layer.synchronized]
    if names:
        yield (
            f"BatchNormalization is not synchronized ({', '.join(names[:3])}), so each replica normalizes by its "
            "own rows alone. With synchronized=True the result does not depend on the split."
        )
