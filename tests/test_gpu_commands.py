"""The commands that are meant for a GPU, tried on a CPU."""

import os
import re
import subprocess
import sys

import equal_bits
import pytest
from helpers import ROOT


def run(*arguments):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks'}", "CUDA_VISIBLE_DEVICES": "-1"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def result(weights, began=0, loss=1.0, val_loss=1.0):
    return {"began": began, "weights": weights, "history": {"loss": [loss], "val_loss": [val_loss]}}


@pytest.mark.parametrize(
    ("stopped", "resumed", "expected"),
    [
        (result("half"), result("end", equal_bits.STOP), "same"),
        (result("half"), result("other", equal_bits.STOP), "differs"),
        (result("half", loss=1.5), result("end", equal_bits.STOP), "differs"),
        (result("half"), result("end", equal_bits.STOP, val_loss=1.5), "differs"),
        (result("half"), result("end", began=0), "FAILED"),  # Starting afresh would give the same bits too.
        (result("end"), result("end", equal_bits.STOP), "FAILED"),  # As would weights that never move.
        ({"error": "no kernel"}, result("end"), "FAILED"),
    ],
)
def test_only_a_true_resume_with_equal_bits_passes(stopped, resumed, expected):
    assert equal_bits.verdict(result("end"), stopped, resumed)[0] == expected


@pytest.mark.long
def test_every_kind_of_model_resumes_in_a_new_process_under_op_determinism():
    options = ["--compile", "auto", "--precision", "float32", "--devices", "1", "--determinism", "on"]
    done = run(ROOT / "tests" / "equal_bits.py", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "5 of 5 cases end with the same bits" in done.stdout


@pytest.mark.long
def test_the_benchmark_refuses_to_run_without_a_gpu():
    done = run("-m", "gpu")
    assert done.returncode == 2
    assert "sees no GPU" in done.stderr


@pytest.mark.long
def test_the_tiny_benchmark_gives_ratios_against_the_targets():
    done = run("-m", "gpu", "--tiny", "resnet-50")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "failed" not in done.stdout
    assert re.findall(r"\d \((?:meets|MISSES) ([\d.]+)\)", done.stdout) == ["1", "0.95", "1.1"]
