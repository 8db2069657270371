"""The launcher's care of its workers. A shell script stands in for Python, so that each starts in no time."""

import json
import signal
import sys
from pathlib import Path

import pytest

from trainer.cli import launcher

IS_FIRST = """echo "$TF_CONFIG" | grep -q '"index": 0'"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Runs two workers, with every signal at its default whatever pytest was started with."""

    def run(script, *arguments):
        (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(python))
        return launcher.launch(2, arguments)

    kinds = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    handlers = {kind: signal.signal(kind, signal.SIG_DFL) for kind in kinds}
    monkeypatch.setattr(launcher, "_in_foreground", lambda: False)
    yield run
    for kind, handler in handlers.items():
        signal.signal(kind, handler)


def test_each_worker_gets_the_arguments_and_its_place_in_one_cluster(launch):
    assert launch('echo "$TF_CONFIG" > config.$$; echo "$@" > arguments', "fit", "--seed", "1") == 0
    first, second = (json.loads(path.read_text()) for path in Path().glob("config.*"))
    assert {first["task"]["index"], second["task"]["index"]} == {0, 1}
    assert first["cluster"] == second["cluster"] and len(set(first["cluster"]["worker"])) == 2
    assert Path("arguments").read_text() == "-m trainer fit --seed 1\n"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("sent", "heard"), [("TERM", "TERM"), ("HUP", "HUP"), ("INT", "TERM")])
def test_a_signal_to_the_launcher_reaches_every_worker(launch, sent, heard):
    script = f"""
        trap 'touch heard.$$; kill $!; exit 7' {heard}
        sleep 20 &
        if {IS_FIRST}; then
            until [ -e ready ]; do sleep 0.01; done
            kill -{sent} $PPID
        fi
        touch ready
        wait
    """
    assert launch(script) == 7
    assert len(list(Path().glob("heard.*"))) == 2


def test_under_nohup_a_hangup_is_still_ignored(launch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert launch("kill -HUP $PPID $$; sleep 0.3") == 0


@pytest.mark.parametrize(("ending", "code"), [("exit 3", 3), ("kill -TERM $$", 128 + signal.SIGTERM)])
def test_a_worker_that_outlives_a_failed_one_is_killed(launch, ending, code, monkeypatch):
    monkeypatch.setattr(launcher, "_GRACE", 0.1)
    assert launch(f"if {IS_FIRST}; then while :; do sleep 0.05; done; fi; {ending}") == code


def test_the_exit_code_is_that_of_the_worker_that_the_others_lost(launch):
    assert launch(f"if {IS_FIRST}; then exit 138; fi; sleep 0.3; exit 3") == 3


def test_windows_is_refused_with_the_way_out(launch, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"Windows.*TF_CONFIG"):
        patch.setattr(sys, "platform", "win32")
        launch("exit 0")
