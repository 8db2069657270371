"""Times each CPU shortcut on and off, in turn in one process, and prints a table: `shortcuts.py [NAME ...]`."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import attrs
import models
from ours import Classifier, Training
from timing import header, ratio, row
from works import WORKS, Work, numbers

from trainer import Trainer
from trainer.backend.hardware import Hardware
from trainer.traced import shortcuts

ROUNDS = 21
SHORT_EPOCHS = {"mlp": 1024, "gru": 64}  # Steps. The others have 8.
OTHERS = {"wide-lstm": Work("LSTM(256), 40 steps, batch 32", lambda: models.lstm(256), numbers(40, 8), 32, 8)}


def training(work, folder):
    return Training(Classifier(work), folder)


def evaluation(work, folder):
    module = Classifier(work, work.arrays())
    trainer = Trainer(batch_size=work.batch, max_steps=1, compile="graph", run_dir=folder, progress=False)
    trainer.fit(module)
    trainer.evaluate(module, "test")
    return lambda: trainer.evaluate(module, "test")


SHORTCUTS = {  # What is timed, on which works, and the patch that turns the shortcut off.
    "fused_batch_norms": (training, ["conv", "resnet"], (shortcuts, lambda layers: contextlib.nullcontext())),
    "recurrent_weights_read_once": (training, ["gru", "wide-lstm"], (shortcuts, lambda _: contextlib.nullcontext())),
    "lean_cross_entropy": (training, ["decoder"], (shortcuts, contextlib.nullcontext)),
    "weight_gradient": (training, ["transformer", "decoder"], (shortcuts, lambda gradient: gradient)),
    "batches_at_once": (evaluation, ["mlp", "gru", "transformer", "conv"], (Hardware, 1)),
}


def measure(name, folder):
    prepare, works, (owner, plain) = SHORTCUTS[name]
    for key in works:
        work = attrs.evolve((WORKS | OTHERS)[key], steps=SHORT_EPOCHS.get(key, 8))
        on = prepare(work, f"{folder}/{key}-on")
        with mock.patch.object(owner, name, plain):
            off = prepare(work, f"{folder}/{key}-off")
        row(f"`{name}`", work.title, ratio(off, on, ROUNDS))


if __name__ == "__main__":
    header("Shortcut", "Work", "gain")
    for chosen in sys.argv[1:] or SHORTCUTS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(chosen, scratch)
    os._exit(0)  # The paused runs never end.
