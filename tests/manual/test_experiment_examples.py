"""The search and the text generator run briefly."""

import os
import runpy

import pytest
from helpers import ROOT, Crash
from pytest import approx

pytestmark = pytest.mark.slow
PLACE = ["--accelerator", "cpu", "--run-dir", "run"]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_search_goes_on_with_a_killed_trial_and_prunes(monkeypatch):
    search, arguments = example("search"), [*PLACE, "--trials", "3", "--max-epochs", "2"]
    usual, epochs = search["Prune"].on_validation, []

    def on_validation(self, run):
        epochs.append(run.epoch)
        if len(epochs) == 2:
            raise Crash
        usual(self, run)

    monkeypatch.setattr(search["Prune"], "on_validation", on_validation)
    with pytest.raises(Crash):
        search["main"](arguments)
    killed, resumed, *_ = trials = search["main"](arguments).trials
    assert [trial.state.name for trial in trials] == ["FAIL", "COMPLETE", "COMPLETE", "PRUNED"]
    assert resumed.params == killed.params and resumed.intermediate_values[1] == killed.intermediate_values[1]
    assert epochs == [1, 2, 2, 1, 2, 1] and len(os.listdir("run")) == 1 + 3


@pytest.mark.long
def test_the_text_generator_ends_with_its_best_checkpoint():
    score, scores = example("text_generator")["main"]([*PLACE, "--max-steps", "600", "--validate-every", "200"])
    assert score == approx(max(scores), abs=0.02) and score > max(scores[0], 0.1)
