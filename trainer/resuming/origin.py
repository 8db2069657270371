"""What a `fit` starts from: nothing, its own newest checkpoint, or one of another run that it branches from."""

import os

import attrs

from trainer.backend import files, seeds
from trainer.backend.workers import Team
from trainer.callback import has_hook
from trainer.checkpoints import directory, format
from trainer.checkpoints.store import Checkpoints
from trainer.model import built
from trainer.module import Module
from trainer.resuming.state import Checkpoint, is_checkpoint_folder
from trainer.settings import Settings


@attrs.frozen
class Origin:
    seed: int
    checkpoint: Checkpoint | None
    is_branch: bool


def check_run_dir(path: str) -> None:
    """Refuses a `run_dir` that is a checkpoint or a checkpoints/ folder. Call it before writing there."""
    holds_checkpoints = any(name.startswith("step-0") for name in files.entries(path))
    if is_checkpoint_folder(path) or (holds_checkpoints and os.path.basename(os.path.normpath(path)) == "checkpoints"):
        raise ValueError(
            f"run_dir={path!r} is a folder of checkpoints, and not a run's directory. To resume, give the directory "
            "that holds checkpoints/. To go on from one checkpoint, give its folder as start_from, with a new run_dir."
        )


def find(settings: Settings, module: Module, path: str, store: Checkpoints, team: Team) -> Origin:
    checkpoint = Checkpoint.of_store(store, team=team)
    is_branch = checkpoint is None and settings.start_from is not None
    if is_branch:
        checkpoint = _parent(settings, path, team)
    elif checkpoint is not None:
        _check_no_other_was_restored(module, checkpoint, path)
    if not team.agree(checkpoint and os.path.basename(checkpoint.path), "the newest checkpoint"):
        raise RuntimeError(f"The workers see different checkpoints in {path}. Put it on storage that all share.")
    return Origin(team.gather(_seed(settings, module, path, checkpoint), "the seed")[0], checkpoint, is_branch)


def _parent(settings: Settings, path: str, team: Team) -> Checkpoint:
    source, which = settings.start_from if isinstance(settings.start_from, tuple) else (settings.start_from, None)
    source = str(source)
    if os.path.realpath(source) == os.path.realpath(path):
        raise ValueError(f"start_from and run_dir are both {source!r}. A branch needs a run_dir of its own.")
    if which is None and is_checkpoint_folder(source):
        checkpoint: Checkpoint | None = Checkpoint.of_folder(source, team)
    else:
        checkpoint = Checkpoint.read(source, which, team)
    if checkpoint is None:
        raise FileNotFoundError(
            f"start_from={source!r} holds no checkpoint. Give the run_dir of a run that has saved, or a checkpoint's "
            "folder. A fit_keras with initial_epoch=n saves in from-epoch-n under its run_dir."
        )
    return checkpoint._replace(saved=_branched(checkpoint.saved, settings))


def _branched(saved: format.Saved, settings: Settings) -> format.Saved:
    """The parent's state without what belongs to it alone, such as the checkpoints that its callbacks keep."""
    set_by = (saved.trainable or {}).get("set_by", ())
    if set_by and not any(has_hook(each, name) for name in set_by for each in settings.callbacks):
        saved = attrs.evolve(saved, trainable=None)  # With none of those hooks, use the flags from `build`.
    loop = attrs.evolve(saved.loop, stopped=False, kept_checkpoints={}, points=[], bad_streak=0)
    return attrs.evolve(saved, loop=loop, final={}, scored={}, timing={})


def _check_no_other_was_restored(module: Module, newest: Checkpoint, path: str) -> None:
    past = built.past_of(module)
    chosen = past and past.chosen_checkpoint
    if not chosen:
        return
    chosen, ours = os.path.realpath(chosen), os.path.realpath(newest.path)
    if chosen != ours and os.path.dirname(chosen) == os.path.dirname(ours):
        raise ValueError(
            f"The module was restored from {os.path.basename(chosen)}, but fit would resume from "
            f"{os.path.basename(ours)} in the same directory, and drop those weights. To go on from them, use a new "
            f"run_dir with start_from={chosen!r}. To resume {path}, use a new module."
        )


def _seed(settings: Settings, module: Module, path: str, checkpoint: Checkpoint | None) -> int:
    if settings.seed is not None:
        return settings.seed
    if checkpoint is not None:
        return checkpoint.saved.identity["seed"]
    stored = directory.stored_seed(path)
    if stored is not None:
        return stored
    past = built.past_of(module)
    if past is not None and past.trained:  # Reuse its seed, so that `data` holds out the same rows.
        return past.seed
    return seeds.draw()
