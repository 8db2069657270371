"""The pretraining example is killed, goes on with half the batch and another mix, and branches."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, Crash, CrashAfter, curves, events, files
from pytest import approx

from trainer import Trainer, TrainerWarning
from trainer.fitting.saver import Saver

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "pretraining.py"))


def run(run_dir, steps, *arguments):
    common = ["--accelerator", "cpu", "--run-dir", run_dir, "--max-steps", steps, "--every", 10, "--batch-size", 8]
    return EXAMPLE["main"](list(map(str, [*common, *arguments])))


def test_packing_keeps_every_byte_in_order():
    for name, size in zip("abc", (40, 100, 70), strict=True):
        Path(name).write_text(name * size)
    sequences = np.array(list(EXAMPLE["packed"](list("abc"), training=False)), np.uint8)
    assert sequences.tobytes() == (b"a" * 40 + b"\0" + b"b" * 100 + b"\0" + b"c" * 70)[: 3 * 65]


@pytest.mark.slow
def test_it_is_killed_goes_on_changed_and_branches(monkeypatch):
    def killed(**options):
        return Trainer(**options | {"callbacks": [*options["callbacks"], CrashAfter(23)]})

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Saver, "rescue", lambda self, *_: self.finish())  # No last checkpoint, as after SIGKILL.
        patch.setitem(EXAMPLE["main"].__globals__, "Trainer", killed)
        run("lm", 30)
    with pytest.warns(TrainerWarning, match="code_share was 0.3 and is now 0.7") as caught:
        history = run("lm", 30, "--batch-size", 4, "--accumulate", 2, "--code-share", 0.7)
    assert len(caught) == 1 and history.steps == [10, 20, 30]
    perplexities = history.history["val_perplexity"]
    assert perplexities == approx(np.exp(history.history["val_loss"])) and perplexities[-1] < perplexities[0] < 256
    assert any(value.tag == "sample" for event in events("lm/train") for value in event.summary.value)

    parent = files("lm")
    with warnings.catch_warnings(action="ignore", category=TrainerWarning):
        branch = run("cool", 20, "--cool-down", "lm", 10)
    assert branch.history["val_perplexity"][0] == perplexities[0] > branch.history["val_perplexity"][1]
    assert curves("cool/train")["learning_rate"][-1] == (20, approx(3e-4))
    assert files("lm") == parent
