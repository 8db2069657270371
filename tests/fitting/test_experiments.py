"""Settings, several validation sets, logged values, the best checkpoint, and predicting with one's own code."""

import csv
import dataclasses
import enum
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, Net, Rate, crash, curves, files, fit, regression, sgd, trainer

from callbacks import BestCheckpoint, BestModel, CSVLog, EarlyStopping, Lambda
from trainer import History, TrainerWarning
from trainer.masking import masked

Kind = enum.Enum("Kind", "SMALL LARGE")


@dataclasses.dataclass
class Hub:
    api_key: str = "hunter2"
    retries: int = 3


class Tuned(Rate):
    depth = 2

    def __init__(self, width=8):
        super().__init__()
        self.width, self.kind, self.folder, self.sizes = np.int64(width), Kind.SMALL, Path("data"), (1, 2)
        self.hub, self.hf_token, self.rows, self._private = Hub(), "hunter2", list(range(99)), 1

    def build(self):
        self.result = 1
        return super().build()


def test_the_settings_are_recorded_and_secrets_are_not():
    history = fit(Tuned(), run_dir="run", optimizer=sgd(0.5), max_epochs=2)
    assert history.settings["module"] == {
        **{"depth": 2, "model_options": {}, "width": 8, "kind": "SMALL", "folder": "data", "sizes": [1, 2]},
        **{"hub": {"api_key": "***", "retries": 3}, "hf_token": "***"},
    }
    assert history.settings["trainer"]["max_epochs"] == 2 and history.settings["optimizer"]["learning_rate"] == 0.5
    assert json.loads(Path("run/settings.json").read_text()) == history.settings
    assert not any(b"hunter2" in content for content in files("run").values())
    with pytest.warns(TrainerWarning, match="module's width was 8 and is now 9"):
        fit(Tuned(9), run_dir="run", optimizer=sgd(0.5), max_epochs=3)


def test_what_counts_as_a_secret():
    kept = {"max_tokens": 5, "pad_token": "<pad>", "tokenizer": "bpe", "key": "a", "token": 3, "use_auth": True}
    assert masked(kept) == kept
    assert set(masked({"apiKey": "a", "DB_PASSWORD": 1, "token": "b", "client_secret": {"a": 1}}).values()) == {"***"}
    assert masked(["https://me:hunter2@host/x"]) == ["https://me:***@host/x"]


@pytest.mark.parametrize("saves", ["5 min", None])
def test_a_history_loads_with_no_module(saves):
    fit(Rate(), run_dir="run", optimizer=sgd(), max_epochs=2, checkpoint_every=saves)
    history = History.load(Path("run"))
    assert (history.steps, history.history["loss"], history.settings["run"]["module"]) == ([1, 2], [0, -1], "Rate")
    with pytest.raises(FileNotFoundError, match="no run in nowhere"):
        History.load("nowhere")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Net(val=regression(5, seed=1), middle=lambda: [keras.layers.Dropout(0.5)]), "'val' data have changed"),
        (lambda: Net(val=regression(5), middle=lambda: [keras.layers.Dropout(0.1)]), r"\(Dropout\) was 0.5 and is now"),
    ],
)
def test_a_resume_and_a_finished_run_tell_what_differs(change, message):
    fit(Net(val=regression(5), middle=lambda: [keras.layers.Dropout(0.5)]), run_dir="run")
    for epochs, words in ((1, "already finished"), (1, "already finished"), (2, "differs")):
        with pytest.warns(TrainerWarning, match=f"{words}.*{message}") as caught:
            fit(change(), run_dir="run", max_epochs=epochs)
        assert len(caught) == 1


def test_several_validation_sets_with_a_limit():
    module = Ids([0.0], np.arange(9.0))
    module.splits["ood"] = lambda: tf.data.Dataset.range(100).shuffle(100).repeat().batch(1)
    history = fit(module, validate_on=("val", "ood"), validation_steps=2, batch_size=2, max_epochs=3, run_dir="run")
    assert history.history["val_id"] == [1.5] * 3 and len(set(history.history["ood_id"])) == 1
    assert curves("run/ood")["id"] == [(step, history.history["ood_id"][0]) for step in (1, 2, 3)]
    assert [line.get_label() for line in history.plot().axes[0].lines] == ["train", "val", "ood"]
    with pytest.raises(ValueError, match=r"data\('test'\) returned None"):
        fit(Ids([0.0]), validate_on="test")


def scoring(*scores):
    return Lambda(on_validation=lambda run: run.log("val_bleu", scores[run.step - 1]))


def test_a_logged_value_reaches_the_row_the_logs_and_later_callbacks():
    points = []
    listener = Lambda(on_log=lambda run, step, values: points.append((step, values.get("val_bleu"), values.get("x"))))
    callbacks = [CSVLog(), scoring(1, 3, 2, 9), EarlyStopping("val_bleu", 1), listener]
    callbacks.append(Lambda(on_epoch_end=lambda run: run.log("x", tf.constant(7))))
    history = fit(Rate(), run_dir="run", max_epochs=9, callbacks=callbacks)
    assert history.history["val_bleu"] == [1, 3, 2] and "x" not in history.history
    assert curves("run/val")["bleu"] == [(step, bleu) for step, bleu, _ in points if bleu] == [(1, 1), (2, 3), (3, 2)]
    assert curves("run/train")["x"] == [(step, x) for step, _, x in points if x] == [(1, 7), (2, 7), (3, 7)]
    with open("run/history.csv") as file:
        assert [row["val_bleu"] for row in csv.DictReader(file)] == ["1.0", "3.0", "2.0"]
    with pytest.raises(ValueError, match="must stand before"):
        fit(Rate(), callbacks=[EarlyStopping("val_bleu"), scoring(1)])


def test_on_log_gets_the_points_inside_a_block():
    points = []
    listener = Lambda(on_log=lambda run, step, values: points.append((step, values["loss"], run.step)))
    fit(Rate(60), batch_size=1, optimizer=sgd(), log_every=2, callbacks=[listener])
    assert [point[:2] for point in points] == [(step, 1.5 - step) for step in range(2, 61, 2)]


def test_the_best_checkpoints_outlive_pruning_and_a_kill():
    def callbacks():
        return [scoring(1, 5, 2, 4, 3, 0, 0), BestCheckpoint("val_bleu", keep=2)]

    options = {"run_dir": "run", "optimizer": sgd(), "max_epochs": 7, "keep_checkpoints": 1}
    crash(Rate(), 5, callbacks(), **options)
    fit(Rate(), callbacks=callbacks(), **options)
    assert sorted(os.listdir("run/checkpoints")) == [f"step-{step:09d}" for step in (2, 4, 7)]
    for checkpoint, w in (("best", 2), (4, 4), (None, 7)):
        trainer(run_dir="run").restore(module := Rate(), checkpoint)
        assert module.w == w
    with pytest.raises(ValueError, match="steps 2, 4, 7"):
        trainer(run_dir="run").restore(Rate(), 3)


def test_a_best_model_that_is_put_in_front_takes_no_others_state():
    options = {"run_dir": "run", "optimizer": sgd()}
    fit(Rate(), max_epochs=2, callbacks=[scoring(1, 5), BestModel("val_bleu")], **options)
    before = Path("run/best.keras").read_bytes()
    callbacks = [scoring(1, 5, 2), BestModel("loss", name="lowest"), BestModel("val_bleu")]
    fit(Rate(), max_epochs=3, callbacks=callbacks, **options)
    assert Path("run/best.keras").read_bytes() == before and os.path.exists("run/lowest.keras")


@pytest.mark.parametrize("devices", [1, 2])
def test_predicting_with_ones_own_code_and_a_batch_at_a_time(devices):
    fit(module := Mean([4.0]), optimizer=sgd(0.5), devices=devices)
    verbs = trainer(devices=devices, batch_size=2)
    inputs = {"id": np.arange(3), "x": np.float32([1, 2, 3])}
    outputs = verbs.predict(module, inputs, call=lambda batch: (batch["id"], batch["x"] * module.model(batch["x"])))
    assert [each.tolist() for each in outputs] == [[0, 1, 2], [4, 8, 12]]
    growing = tf.data.Dataset.range(1, 4).map(lambda size: tf.ones([2, size]))
    assert [batch.tolist() for batch in verbs.predict_batches(module, growing)] == [[[4] * n] * 2 for n in (1, 2, 3)]


def test_the_best_checkpoint_has_what_on_step_changed_before_validation():
    def halve(run):
        run.module.model.w.assign(run.module.model.w / 2)

    history = fit(Mean([4.0], [4.0]), optimizer=sgd(0.5), callbacks=[BestCheckpoint(), Lambda(on_step=halve)])
    trainer(run_dir=history.run_dir).restore(best := Mean(), "best")
    assert best.w == 2
