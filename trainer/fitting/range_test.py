"""The learning-rate range test: a short run whose rate climbs until the loss blows up."""

import numpy as np

from trainer.backend.hardware import Hardware
from trainer.backend.variables import Backup
from trainer.fitting.feed import Feed
from trainer.fitting.learner import Learner, make_learner
from trainer.fitting.stepper import Stepper
from trainer.inference.totals import Totals
from trainer.model import built
from trainer.module import Module
from trainer.range_test import RangeTest, smoothed
from trainer.settings import Settings
from trainer.setup import Setup


def run(settings: Settings, module: Module, hardware: Hardware, rates: np.ndarray) -> RangeTest:
    # With a constant schedule of 1, `rate_scale` is the learning rate itself.
    settings = settings.changed(schedule=1.0, max_steps=len(rates), spike_factor=None)
    with Setup(settings, built.stand_in(module), hardware, built.seed_of(module, settings.seed), trains=True) as setup:
        stream = setup.stream("train", training=True)
        learner = make_learner(setup, stream, replace_schedule=True)
        setup.checks.warn_of_doubts(learner.trace, stream, hardware.replicas, settings.accumulate)
        learner.prepare()
        stepper = Stepper(learner, Feed(stream), settings.accumulate, settings.steps_per_epoch is None, hardware.team)
        with Backup(learner.variables().values()):
            losses = _climb(learner, stepper, rates)
    if len(losses) < 2:
        raise FloatingPointError(f"The loss is not finite even at the rate {rates[0]:g}. Check loss() and the data.")
    suggestion = max(rates[smoothed(losses).argmin()] / 10, rates[0])
    return RangeTest(rates[: len(losses)].tolist(), losses, float(suggestion))


def _climb(learner: Learner, stepper: Stepper, rates: np.ndarray) -> list[float]:
    losses: list[float] = []
    for step, rate in enumerate(rates):
        block = stepper.advance(step, 1, 0, rate)
        if block.error:
            raise block.error
        if block.ends_badly:
            break
        totals = Totals(learner.layout.places)
        totals.add(block.records.sums)
        loss = totals.means()["loss"]
        if np.isnan(loss):  # No row of the batch had any weight.
            loss = losses[-1] if losses else 0.0
        losses.append(loss)
        if _has_blown_up(losses):
            break
    return losses


def _has_blown_up(losses: list[float]) -> bool:
    start = np.mean(losses[:5])
    return len(losses) > 10 and min(losses[-3:]) > start + 4 * max(abs(start), np.ptp(losses[:10]))
