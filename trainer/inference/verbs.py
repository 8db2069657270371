"""The verbs that only read a module: `evaluate`, `predict`, `restore` and `export`. None uses random weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from trainer.backend.hardware import Hardware
from trainer.backend.workers import WorkerError
from trainer.checkpoints import directory
from trainer.data import Stream
from trainer.inference import trained
from trainer.inference.evaluation import Evaluator
from trainer.inference.export import Export, refuse_other_folders
from trainer.inference.prediction import Predictor
from trainer.logs.console import Console
from trainer.messages import suggest, warn
from trainer.model import adapted, built, tables
from trainer.module import Module
from trainer.resuming import comparison
from trainer.settings import Settings
from trainer.setup import Setup
from trainer.traced import embeddings


@attrs.frozen
class Inference:
    settings: Settings
    hardware: Hardware
    run_dir: str | None

    def evaluate(self, module: Module, split: str) -> dict[str, Any]:
        with self._setup(module) as setup:
            stream = setup.loaded_stream(split)
            setup.warn_of_unused_batch_size()
            if setup.built.past.trainable:  # A weight that a hook froze had no penalty in validation.
                flags = setup.built.trainable_flags()
                setup.callback(flags.set_state, flags.get_state())
                flags.set_state(setup.built.past.trainable)
            evaluator = Evaluator(setup, stream)
            with self._progress_bar(f"Evaluating on {split!r}", stream.length) as advance:
                results = evaluator.run(advance)
            if any(map(math.isnan, results.values())) and any(map(tables.is_plain, setup.built.layers)):
                warn(f"Some results on data({split!r}) are NaN. {embeddings.HINT}")
            return results | evaluator.matrices

    def predict(self, module: Module, inputs: Any, model: str | None, call: Callable | None) -> Any:
        with self._predicting(module, inputs, model, call) as (predictor, advance):
            return predictor.whole(advance)

    def predict_batches(self, module: Module, inputs: Any, model: str | None, call: Callable | None) -> Iterator[Any]:
        with self._predicting(module, inputs, model, call) as (predictor, advance):
            yield from predictor.batches(advance)

    def restore(self, module: Module, which: str | int | None) -> None:
        built.of(module)
        checkpoint = trained.read(self.run_dir, which, module)
        with trained.SetupFromCheckpoint(self.settings, module, self.hardware, checkpoint) as setup:
            setup.finish_loading(lambda: None)
            setup.built.past.chosen_checkpoint = None if which is None else checkpoint.path

    def export(
        self, module: Module, path: str, which: str | int | None, call: Callable | str | None, input_signature: Any
    ) -> list[str]:
        with self.hardware.team.propagating_errors(), contextlib.ExitStack() as stack:
            was_trained = self._is_trained(module)
            setup = stack.enter_context(self._setup(module, which))
            export = Export.plan(setup.built, path, call, input_signature)
            refuse_other_folders(export.paths.values())
            with adapted.preserved(module):
                stream = _any_split(setup, stack)

            def build_layers() -> None:
                if stream is not None:
                    setup.trace(stream, training=False)
                else:
                    export.build_layers()

            setup.finish_loading(build_layers)
            if which is not None and was_trained:
                checkpoint = trained.read(self.run_dir, which, module)
                stack.enter_context(trained.temporarily(setup.built, checkpoint))
                comparison.warn_of_another_module(setup.built, checkpoint)
            elif which is not None:
                setup.built.past.trained = False  # So that the next verb loads the final model, not this checkpoint.
            export.write(stream)
            return list(export.paths.values())

    def _is_trained(self, module: Module) -> bool:
        """Whether the module is trained. A user-set `module.model` counts as trained, unless `build` reuses it."""
        if built.past_of(module) is None and built.given_model(module) is not None:
            seed = self.settings.seed
            if seed is None and self.run_dir:
                seed = directory.stored_seed(self.run_dir)
            with Setup(self.settings, module, self.hardware, seed or 0):
                pass
        past = built.past_of(module)
        return past is not None and past.trained

    def _setup(self, module: Module, which: str | int | None = None) -> Setup:
        """A module that has trained weights keeps them. Any other gets a checkpoint's."""
        if self._is_trained(module):
            return Setup(self.settings, module, self.hardware, built.seed_of(module, None))
        checkpoint = trained.read(self.run_dir, which, module)
        return trained.SetupFromCheckpoint(self.settings, module, self.hardware, checkpoint)

    @contextlib.contextmanager
    def _predicting(
        self, module: Module, inputs: Any, key: str | None, call: Callable | None
    ) -> Iterator[tuple[Predictor, Callable[[int], Any]]]:
        if call is not None and (key is not None or not callable(call)):
            raise TypeError("call must be a function of the batch, and takes the place of model=.")
        with self._setup(module) as setup:
            model = None if call else _chosen(setup.built.models, key)
            if call is None and key is None:
                call = setup.built.traits.predict_call
            setup.checks.refuse_before_tracing()
            is_split, setup.needs_order = isinstance(inputs, str), True
            stream = setup.loaded_stream(inputs) if is_split else setup.open(inputs, "inputs", allow_nan=True)

            def make() -> Predictor:
                return Predictor(setup.built, model, call, stream, setup.settings.compile, is_split)

            setup.finish_loading(make)
            predictor = make()
            setup.give_back_seeds()
            with self._progress_bar("Predicting", stream.length) as advance:
                yield predictor, advance

    @contextlib.contextmanager
    def _progress_bar(self, title: str, batches: int | None) -> Iterator[Callable[[int], Any]]:
        team = self.hardware.team
        with (
            team.propagating_errors(),
            Console(self.settings.progress and team.is_chief).passing(title, batches) as advance,
        ):
            yield advance


def _any_split(setup: Setup, stack: contextlib.ExitStack) -> Stream | None:
    """The "val" or "train" stream, or None if neither can be read. Read errors become notes on a later error."""
    for split in ("val", "train"):
        try:
            stream = setup.stream_or_none(split, training=split == "train")
            if stream is not None:
                stream.peek()
                return stream
        except (Warning, WorkerError):
            raise
        except Exception as error:
            stack.enter_context(_with_note(f"export could not read data({split!r}): {error!r}"))
    return None


@contextlib.contextmanager
def _with_note(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _chosen(models: dict[str, Any], key: str | None) -> Any:
    if key is None and len(models) == 1:
        return next(iter(models.values()))
    if key not in models:
        hint = "The module has one model; leave it out." if "" in models else suggest(key, models)
        raise ValueError(f"predict cannot use model={key!r}. {hint}")
    return models[key]
