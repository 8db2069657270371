"""Runs the compiled loop over a page. It chooses how each form of page is compiled, and keeps the traces."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.backend import sum_internals
from trainer.backend.hardware import Hardware
from trainer.data import Form, Page
from trainer.traced.page_loop import PageLoop, Result, Work
from trainer.traced.replicas import Replicas, Share

CAPACITY = 512  # The most batches in one call.

Body = Callable[[Share, tf.Tensor, bool], tuple[list[tf.Tensor], Any]]
"""Like `Work`, with a third argument: whether to compile the user's code with XLA."""

_XLA_FAILURES = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, TypeError, ValueError)


class Blocks:
    def __init__(
        self,
        hardware: Hardware,
        replicas: Replicas,
        body: Body,
        outputs: Sequence[tf.TensorSpec],
        mode: str,
        whole: bool = False,
        at_once: int = 1,
    ) -> None:
        """`outputs` are one batch's specs. `whole` lets XLA compile the loop too, and needs static output shapes.

        `mode` is "eager", "graph", "xla", or "auto": XLA for the shapes that recur, and a graph for the odd ones.
        Without `whole`, "auto" compiles one step at a time. Up to `at_once` batches may run in parallel.
        """
        self._hardware = hardware
        self._replicas = replicas
        self.body = body
        self._outputs = outputs
        self._whole = whole
        self._at_once = at_once
        self.mode = "graph" if hardware.always_xla else mode
        self._compiles_recurring_shapes = False
        self._functions: dict[tuple[Form, bool], Callable] = {}
        self._seen: set[Hashable] = set()  # The `_programs` keys that have been called before.
        self.compiling_seconds = 0.0
        """Total time spent tracing, and in first calls, which optimize the graph or compile for new shapes."""

    @property
    def has_met_many_shapes(self) -> bool:
        """Whether more variants were compiled than a full batch and the usual few short ones explain."""
        return len(self._seen) > 4

    def run(self, page: Page, plan: np.ndarray | None = None) -> list[np.ndarray]:
        """Runs the page's batches until `body` stops the loop. Returns each output, concatenated on axis 0."""
        arguments, function = self._arguments(page, plan), self.function(page, plan)
        programs, began = self._programs(page), time.monotonic()
        is_new = not programs <= self._seen
        with self._hardware.scope():
            done, outputs = function(*arguments) if is_new or self.mode == "eager" else _call(function, *arguments)
        if is_new:
            self._seen |= programs
            self.compiling_seconds += time.monotonic() - began
        return [
            output.numpy()[: int(done) * spec.shape[0]] if spec.shape[0] else output.numpy()
            for output, spec in zip(outputs, self._outputs, strict=True)
        ]

    def prepare(self, page: Page, plan: np.ndarray) -> None:
        """Traces, and compiles if that needs no training step, so that "auto" can fall back before the first step."""
        if self.mode == "auto" and not page.form.has_fixed_shapes:
            self.mode = "graph"
            self._compiles_recurring_shapes = True
        if self.mode == "eager":
            return
        try:
            self.function(page, plan)
            if self._is_whole(page.form):
                self.run(page, plan)
        except _XLA_FAILURES as error:
            if self.mode == "xla" and isinstance(error, tf.errors.OpError):
                error.add_note('XLA cannot compile this step. Use compile="graph"; Trainer.check names the ops.')
            if self.mode != "auto":
                raise
            self.mode = "graph"
            self._functions, self._seen = {}, set()
            self.function(page, plan)

    def function(self, page: Page, plan: np.ndarray | None) -> Callable:
        """The loop for this form of page. It is traced once: sizes, rates and the number of batches are all inputs."""
        by_step = self._is_by_step(page)
        key = page.form, by_step
        if key not in self._functions:
            began = time.monotonic()
            with self._hardware.scope():
                try:
                    work = self._compiled_step(page, plan) if by_step else self._work(page.form)
                except _XLA_FAILURES:
                    if not page.recurs:
                        raise
                    self._compiles_recurring_shapes = False
                    return self.function(page, plan)
                self._functions[key] = self._traced(page, plan, work)
            self.compiling_seconds += time.monotonic() - began
        return self._functions[key]

    def _programs(self, page: Page) -> set[Hashable]:
        """A key for each compiled variant that running this page needs."""
        if self.mode == "eager":
            return set()
        by_step = self._is_by_step(page)
        by_shape = page.form.layout == "boxed" and (by_step or self.mode == "xla")
        return {(page.form, by_step, shapes) for shapes in (page.shapes if by_shape else [None])}

    def _is_by_step(self, page: Page) -> bool:
        """Whether XLA compiles one step, inside a loop that is a plain graph."""
        if not page.form.has_fixed_shapes:
            return page.recurs and self._compiles_recurring_shapes
        return self.mode == "auto" and page.form.usual and not self._whole

    def _is_whole(self, form: Form) -> bool:
        """Whether XLA compiles the loop too."""
        possible = self._whole and self._hardware.strategy is None and form.has_fixed_shapes
        return possible and (self.mode == "xla" or (self.mode == "auto" and form.usual))

    def _arguments(self, page: Page, plan: np.ndarray | None) -> tuple[Any, ...]:
        lines = tf.constant(np.zeros((CAPACITY, 0), np.float32) if plan is None else plan)
        return list(page.tensors), lines, tf.constant(page.start), tf.constant(page.count)

    def _work(self, form: Form) -> Work:
        xla = self.mode == "xla" and not self._is_whole(form)
        return lambda shares, line: self.body(shares, line, xla)

    def _traced(self, page: Page, plan: np.ndarray | None, work: Work) -> Callable:
        whole = self._is_whole(page.form)
        loop = PageLoop(page.form, work, self._replicas, self._outputs, CAPACITY if whole else None, self._at_once)

        def block(*arguments: Any) -> Result:
            with sum_internals.in_written_order():
                return loop(*arguments)

        if self.mode == "eager":
            return loop
        specs = tf.nest.map_structure(_any_length, self._arguments(page, plan))
        return tf.function(block, jit_compile=whole, autograph=False).get_concrete_function(*specs)

    def _compiled_step(self, page: Page, plan: np.ndarray | None) -> Work:
        """Traces a whole step once, for XLA to compile per batch shape. Raises if XLA cannot compile it."""

        def step(batch: Any, line: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
            return self.body(self._replicas.shares(batch)[0], line, False)

        line = tf.TensorSpec.from_tensor(self._arguments(page, plan)[1][0])
        compiled = tf.function(step, jit_compile=True, autograph=False).get_concrete_function(page.form.spec, line)

        # Compiling from specs makes XLA reject value-dependent shapes, which would recompile at every batch.
        batch = page.form.spec
        if page.form.layout == "boxed":
            batch = tf.nest.map_structure(tf.TensorSpec.from_tensor, page.form.batch(page.tensors, page.start))

        def trial(*leaves: tf.Tensor) -> Any:
            return compiled(*tf.nest.pack_sequence_as((batch, line), leaves))

        specs = tf.nest.flatten((batch, line))
        tf.function(trial, jit_compile=True, autograph=False).experimental_get_compiler_ir(*specs)("hlo_serialized")
        return lambda share, line: compiled(share.batch, line)


def _call(function: Any, tensors: list[tf.Tensor], *others: tf.Tensor) -> Result:
    """Skips TensorFlow's argument check, which takes as long as a small step. The first call was checked."""
    return function.inference_fn.call_preflattened([*tensors, *others, *function.captured_inputs])


def _any_length(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)
