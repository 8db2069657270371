"""Checkpoints that are never pruned."""

import os

import pytest
from helpers import Rate, crash, fit, sgd, trainer

from callbacks import Milestones

OPTIONS = {"run_dir": "run", "optimizer": sgd(), "batch_size": 1, "keep_checkpoints": 1}


def saved_steps():
    return sorted(int(name.removeprefix("step-")) for name in os.listdir("run/checkpoints") if name != "shared")


def test_milestones_outlive_a_kill_another_interval_and_the_callback():
    crash(Rate(2), 7, [Milestones(3)], max_steps=13, **OPTIONS)
    fit(Rate(2), callbacks=[Milestones("2 epochs")], max_steps=13, **OPTIONS)
    assert saved_steps() == [3, 6, 8, 12, 13]
    fit(Rate(2), max_steps=17, **OPTIONS)
    assert saved_steps() == [3, 6, 8, 12, 17]
    trainer(run_dir="run").restore(module := Rate(), 6)
    assert module.w == 6


@pytest.mark.parametrize("every", [0, None, "5 min", "3 epoks"])
def test_a_bad_interval_is_refused(every):
    with pytest.raises(ValueError, match="Milestones' every must be an interval"):
        Milestones(every)


def test_milestones_need_checkpoints():
    with pytest.raises(ValueError, match="needs checkpoints"):
        fit(Rate(), callbacks=[Milestones(1)], checkpoint_every=None)
