"""Through `fit`: files outside the run's directory, a child's copy of the lock, and text in TensorBoard's table."""

import html
import json
import os
import re
import sys
from pathlib import Path

import pytest
from helpers import Rate, events, fit
from tensorboard import plugin_util

from callbacks import CSVLog, Lambda
from trainer import TrainerWarning


def test_a_new_run_moves_nothing_outside_its_directory():
    options = {"run_dir": "run", "checkpoint_every": None, "compile": "eager"}
    fit(Rate(), callbacks=[CSVLog("../all.csv")], **options)
    Path("notes.txt").write_text("mine")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"outputs": [*record["outputs"], "../notes.txt"]}))
    with pytest.warns(TrainerWarning, match="earlier-1"):
        fit(Rate(), **options)
    assert sorted(os.listdir()) == ["all.csv", "notes.txt", "run"]
    assert not Path("run/notes.txt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_child_that_a_hook_forks_does_not_have_the_lock_open():
    def has_it_open(folder):
        return any(os.path.realpath(f"/proc/self/fd/{each}") == folder for each in os.listdir("/proc/self/fd"))

    def fork(run):
        folder = os.path.realpath(run.dir)
        if not (child := os.fork()):
            os._exit(has_it_open(folder))
        found.extend([has_it_open(folder), bool(os.waitpid(child, 0)[1])])

    found = []
    fit(Rate(), run_dir="run", callbacks=[Lambda(on_end=fork)], compile="eager")
    assert found == [True, False]


def test_markup_in_a_setting_stays_text():
    module = Rate()
    module.note = "a\nb | <img src=x>"
    fit(module, run_dir="run", compile="eager")
    (table,) = [value for event in events("run/train") for value in event.summary.value if value.tag == "settings"]
    page = plugin_util.markdown_to_safe_html(table.tensor.string_val[0])
    assert "<img" not in page and r"a\nb | <img src=x>" in html.unescape(re.sub("</?code>", "", page))
