"""What the user sees: printed lines, the bar, and the contents of the event files."""

import contextlib
import os
import pty
import re
import sys
import time

import nbclient
import nbformat
import pytest
from helpers import ROOT, Everything, Mean, Rate, curves, events, fit, sgd
from pytest import approx

from callbacks import Lambda
from trainer.logs import console as progress

SCRIPT = """
import time
from helpers import Everything, fit
from callbacks import Lambda
fit(Everything(), progress=True, max_epochs=2, batch_size=4, callbacks=[Lambda(on_step=lambda run: time.sleep(0.12))])
"""


def test_a_log_file_gets_plain_lines(capsys):
    fit(Mean([2.0, 2.0], [3.0]), optimizer=sgd(0.5), progress=True, max_epochs=2)
    out, err = capsys.readouterr()
    *lines, closing = re.sub(r"\[.*\]", "[]", out).splitlines()
    assert closing.startswith("Took ")
    assert lines == [
        "Training Mean on 1 CPU, 1 parameters, float32, compile=graph",
        "Run directory: runs/Mean-1 (to resume, pass run_dir='runs/Mean-1')  Watch: tensorboard --logdir runs/Mean-1",
        "epoch 1  step 1/2  loss 4  val_loss 1  rate 0.5  []",
        "epoch 2  step 2/2  loss 0  val_loss 1  rate 0.5  []",
    ]
    assert err == ""


def test_a_long_epoch_is_not_silent(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    fit(Rate(3), progress=True, batch_size=1)
    assert "epoch 1  step 1/3" in capsys.readouterr().out


def test_progress_off_prints_nothing(capsys):
    fit(Rate(), run_dir="run")
    assert capsys.readouterr() == ("", "")


def test_tensorboard_gets_every_curve_the_settings_and_the_graph():
    history = fit(Everything(), run_dir="run", batch_size=4, max_epochs=2, log_every=6).history
    train, val = curves("run/train"), curves("run/val")
    speeds = {"steps_per_second", "examples_per_second", "input_wait", "memory"}
    assert set(train) == {"loss", "error", "rmse", "learning_rate", "gradient_norm", *speeds}
    for name in ("loss", "error", "rmse"):
        assert train[name] == [(6, approx(history[name][0])), (12, approx(history[name][1]))]
        assert val[name] == [(6, approx(history[f"val_{name}"][0])), (12, approx(history[f"val_{name}"][1]))]
    assert train["examples_per_second"][0][1] / train["steps_per_second"][0][1] == approx(22 / 6)
    text = next(v for e in events("run/train") for v in e.summary.value if v.tag == "settings")
    assert b"| trainer.max_epochs | `2` |" in text.tensor.string_val[0]
    assert any(event.graph_def for event in events("run/train"))


def test_the_gradient_norm_is_that_before_clipping():
    fit(Mean([10.0]), run_dir="run", clip_norm=1)
    assert curves("run/train")["gradient_norm"] == [(1, 20)]


class Accented(Rate):
    def loss(self, batch, training):
        return {"loss": -self.model(batch), "précision": batch}


BAR = r"epoch \d +\d+%\|.*\| \d+/12 \[\d\d:\d\d<\d\d:\d\d\], loss"


def test_a_terminal_gets_a_bar_also_under_an_ascii_locale(monkeypatch):
    import fcntl
    import struct
    import termios

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    with open(theirs, "w", encoding="ascii") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        slow = Lambda(on_step=lambda run: time.sleep(0.11))
        fit(Accented(4), progress=True, max_epochs=3, batch_size=1, callbacks=[slow])
    screen = b""
    with open(ours, "rb", buffering=0) as file, contextlib.suppress(OSError):  # The terminal has closed.
        while chunk := file.read(4096):
            screen += chunk
    assert re.search("\r" + BAR + r".*pr\\xe9cision", screen.decode())


@pytest.mark.slow
def test_a_notebook_gets_a_bar(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SCRIPT)])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    printed = "".join(output.text for output in notebook.cells[0].outputs if output.get("name") == "stdout")
    assert re.search(BAR, printed) and "epoch 2  step 12/12" in printed
