"""A pod needs a process of its own, so one test runs every case."""

import json
from pathlib import Path

import pytest
from forks import TESTS, Process
from stand_ins import cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["FEATURES", pytest.param("EXAMPLES", marks=pytest.mark.long)])
def test_every_case_ends_on_a_pod_as_on_one_cpu(kind):
    pod = Process(TESTS / "processes/pod_job.py", kind)
    assert pod.wait(600) == 0, pod.output
    assert {path.stem: path.read_text() for path in Path().glob("*.error")} == {}
    for case in getattr(cases, kind):
        cases.assert_as_on_one_cpu(case, json.loads(Path(f"{case.__name__}.json").read_text()))
    assert "hosts cannot call" in Path("generator.txt").read_text()
