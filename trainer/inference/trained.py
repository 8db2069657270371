"""Gives a module its trained weights for `evaluate`, `predict`, `restore` and `export`."""

import contextlib
from collections.abc import Callable, Iterator

import attrs

from trainer.backend.hardware import Hardware
from trainer.model.built import Built
from trainer.model.loading import Loader
from trainer.module import Module
from trainer.resuming import comparison
from trainer.resuming.state import Checkpoint, is_a_name
from trainer.settings import Settings
from trainer.setup import Setup


def read(run_dir: str | None, which: str | int | None, module: Module) -> Checkpoint:
    """The final model, the weights at a step, or the weights that were scored for a name such as "best"."""
    checkpoint = Checkpoint.read(run_dir, which) if run_dir else None
    if checkpoint is None:
        where = f"{run_dir} holds no checkpoint" if run_dir else "the Trainer has no run_dir"
        raise FileNotFoundError(
            f"There are no trained weights for {type(module).__name__}: {where}. "
            "Call fit first, or give the run_dir of a run that has saved."
        )
    if which is None:
        return checkpoint
    saved = checkpoint.saved
    variables = saved.variables | saved.scored if is_a_name(which) else saved.variables
    return checkpoint._replace(saved=attrs.evolve(saved, variables=variables, final={}))


class SetupFromCheckpoint(Setup):
    """Uses the run's seed, so that `data` makes the same splits, and warns if the module differs from the run's."""

    def __init__(self, settings: Settings, module: Module, hardware: Hardware, checkpoint: Checkpoint) -> None:
        super().__init__(settings, module, hardware, checkpoint.saved.identity["seed"], checkpoint)
        without_weights = attrs.evolve(checkpoint.saved, variables={}, final={}, scored={})
        self._to_compare: Checkpoint | None = checkpoint._replace(saved=without_weights)

    def finish_loading(self, build_layers: Callable[[], object]) -> None:
        super().finish_loading(build_layers)
        if self._to_compare is not None:
            comparison.warn_of_another_module(self.built, self._to_compare)
            self.built.past.trainable = self._to_compare.saved.trainable
            self._to_compare = None


@contextlib.contextmanager
def temporarily(built: Built, checkpoint: Checkpoint) -> Iterator[None]:
    """Loads a checkpoint's weights into a trained module, and restores its own on exit."""
    loader, seed = Loader(built, checkpoint.saved, checkpoint.path, averaged=True), built.past.seed
    try:
        loader.load_all()
        yield
    finally:
        loader.take_back()
        built.past.seed = seed
