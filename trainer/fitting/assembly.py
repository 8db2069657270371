"""Makes the parts of a run, and resumes them from its checkpoint. The data comes first, as tracing needs a batch."""

import math

import attrs

from trainer.checkpoints import format
from trainer.checkpoints.directory import RunDirectory
from trainer.checks import inputs
from trainer.checks.unmoved import UnmovedWeights
from trainer.data import OtherData, Stream
from trainer.fitting import callback_states
from trainer.fitting.callback_states import CallbackStates
from trainer.fitting.feed import Feed
from trainer.fitting.learner import Learner, length_of_run, make_learner
from trainer.fitting.parts import Parts, identity_of
from trainer.fitting.progress import new_progress
from trainer.fitting.timing import Stopwatch
from trainer.history import History
from trainer.inference.evaluation import Evaluator
from trainer.model import loading
from trainer.model.rates import Length
from trainer.resuming import comparison
from trainer.resuming.origin import Origin
from trainer.settings import Settings
from trainer.setup import Setup


def make_parts(setup: Setup, origin: Origin, directory: RunDirectory, history: History, stopwatch: Stopwatch) -> Parts:
    """Writes nothing, so a checkpoint that is refused leaves the directory and the module as they were."""
    saved = origin.checkpoint.saved if origin.checkpoint else None
    with stopwatch.measuring("input"):
        training, validation = _open_data(setup, origin)
    with stopwatch.measuring("compiling"):
        trainable, saved_names = (saved.trainable, saved.variables) if saved else (None, {})
        length = _length(setup.settings, origin, training)
        learner = make_learner(setup, training, trainable, saved_names, length=length)
        _load_variables(setup, origin, learner, training)
        evaluators = {split: Evaluator(setup, stream) for split, stream in validation.items()}
    progress = new_progress(setup, learner, training, evaluators, directory, history)
    parts = Parts(
        setup=setup,
        directory=directory,
        feed=Feed(training),
        learner=learner,
        evaluators=evaluators,
        progress=progress,
        callback_states=CallbackStates(progress.run.callbacks),
        stopwatch=stopwatch,
        unmoved=UnmovedWeights(setup.built),
        resumes=saved is not None and not origin.is_branch,
        identity=identity_of(setup, learner, training),
    )
    progress.loop_callback.attach(setup.built, learner)
    if saved is None:
        progress.tally.reset_metrics()
    else:
        _resume(parts, saved)
    parts.unmoved.watch(learner.optimizers.groups)
    return parts


def _open_data(setup: Setup, origin: Origin) -> tuple[Stream, dict[str, Stream]]:
    setup.built.traits.begin_run(resumes=origin.checkpoint is not None)
    limit = setup.settings.overfit_batches
    training = setup.stream("train", training=True, limit=limit)
    if limit is None:
        validation = setup.validation_streams()
    else:
        validation = {split: setup.stream("train", limit=limit) for split in setup.settings.validate_on}
    setup.warn_of_unused_batch_size()
    if origin.checkpoint is None:
        if limit is not None:
            inputs.check_read_alike(training, validation.values())
        return training, validation
    saved = origin.checkpoint.saved
    if not origin.is_branch:
        comparison.refuse_another_run(
            origin.checkpoint.path, comparison.data_differences(saved.identity, training, limit)
        )
    elif not comparison.has_the_same_data(saved, training, limit, setup.seed):
        return training, validation
    shows_bar = setup.settings.progress and setup.built.hardware.team.is_chief
    for split in validation.keys() & saved.validation_data.keys():
        validation[split].set_state(saved.validation_data[split], shows_bar)
    place, loop = saved.training_data, saved.loop
    is_over = loop.stopped or length_of_run(setup.settings, training).reached(loop.step, loop.epoch)
    if is_over and not place.get("position"):  # Checking the last batch could replay its whole epoch, for no step.
        place = {key: value for key, value in place.items() if key != "last"}
    try:
        training.set_state(place, shows_bar, strict=origin.is_branch)
    except OtherData:  # Some data turns out to differ from the parent's only when it is read.
        training.close()
        training = setup.stream("train", training=True, limit=limit)
    return training, validation


def _length(settings: Settings, origin: Origin, training: Stream) -> Length:
    """The run's length, adjusted so that schedules end with the run even if earlier epochs had another length."""
    length = length_of_run(settings, training)
    if origin.checkpoint is None or length.epoch_steps is None:
        return length
    loop = origin.checkpoint.saved.loop
    if loop.epoch_steps == length.epoch_steps and not origin.is_branch:
        return attrs.evolve(length, extra_steps=loop.extra_steps)
    if settings.steps_per_epoch:
        left = length.epoch_steps - loop.step % length.epoch_steps
    else:
        left = math.ceil((training.batches_left or 0) / settings.accumulate)
    return attrs.evolve(length, extra_steps=loop.step + left - (loop.epoch + 1) * length.epoch_steps)


def _load_variables(setup: Setup, origin: Origin, learner: Learner, training: Stream) -> None:
    if origin.checkpoint is not None:
        path, saved = origin.checkpoint
        variables, identity = learner.variables(), identity_of(setup, learner, training)
        comparison.refuse_another_model(path, saved, identity, variables)
        misfits = list(loading.misfits(saved.variables, variables, format.ESSENTIAL_TO_THE_RUN).values())
        if not origin.is_branch:
            comparison.refuse_another_run(path, comparison.differences(saved.identity, identity) + misfits[:1])
        elif not comparison.keeps_the_optimizer(saved.identity, identity, misfits):
            variables = {name: each for name, each in variables.items() if not name.startswith(format.OF_THE_OPTIMIZER)}
        setup.finish_resuming(variables)
    setup.built.past.seed = setup.seed


def _resume(parts: Parts, saved: format.Saved) -> None:
    run, progress = parts.run, parts.progress
    progress.set_state(saved.loop)
    run.already_finished = progress.is_done
    parts.trainable, parts.scored = saved.trainable, saved.scored
    parts.unmoved.set_state(saved.unmoved)
    if parts.resumes:
        parts.callback_states.set_state(saved.callbacks, saved.absent_callbacks)
    else:  # A branch's callbacks start afresh: their best scores refer to the parent's checkpoints.
        (key,) = callback_states.keys([progress.loop_callback])
        progress.loop_callback.check_parent(saved.callbacks.get(key))
    parts.stopwatch.earlier = run.history.timing = saved.timing
    if run.already_finished:
        parts.final = saved.final
