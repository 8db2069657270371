"""The real TensorBoard, on loopback, in a real browser. With SCREENSHOTS set to a folder, it saves what it saw."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, Mean, Rate, crash, fit
from playwright.sync_api import expect, sync_playwright

from callbacks import LayerStats
from trainer import Trainer, schedules

pytestmark = pytest.mark.slow
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture
def serve():
    servers = []

    def serve(*options):
        arguments = ["--logdir", "runs", "--host", "127.0.0.1", "--port", "0", "--reload_interval", "1", *options]
        command = [sys.executable, "-m", "tensorboard.main", *arguments]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return next(match[0] for line in servers[-1].stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))

    yield serve
    for server in servers:
        server.terminate()
        server.communicate()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, ONLY_LOOPBACK])
        yield browser.new_page(viewport={"width": 1440, "height": 620})
        browser.close()


def shoot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=os.path.join(folder, f"{name}.png"))


def wait_for_steps(address, run, steps):
    opener, seen = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    for _ in range(100):
        try:
            with opener.open(f"{address}/data/plugin/scalars/scalars?tag=loss&run={run}") as reply:
                seen = [step for _, step, _ in json.load(reply)]
        except OSError:
            pass
        if seen == steps:
            return
        time.sleep(0.2)
    raise AssertionError(f"TensorBoard shows the steps {seen}")


@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_running_server_shows_one_curve_after_a_resume(fast, serve):
    options = {"run_dir": "runs/a", "log_every": 1, "checkpoint_every": 4, "max_steps": 8}
    crash(Rate(), 7, **options)
    address = serve("--load_fast", fast)
    wait_for_steps(address, "a/train", list(range(1, 8)))
    fit(Rate(), **options)
    wait_for_steps(address, "a/train", list(range(1, 9)))


def test_curves_graph_and_settings_in_a_browser(serve, page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from quickstart import Digits

    class Sized(Digits):
        def __init__(self, width):
            self.width = width

        def build(self):
            return keras.Sequential(
                [keras.Input((64,)), keras.layers.Dense(self.width, "relu"), keras.layers.Dense(10)]
            )

    results = {}
    for name, peak, width in (("fast", 0.01, 96), ("narrow", 0.01, 7), ("slow", 0.001, 96)):
        options = {"max_epochs": 10, "log_every": 15, "schedule": schedules.Cosine(peak, warmup=50), "seed": 0}
        history = Trainer(run_dir=f"runs/{name}", progress=False, **options).fit(Sized(width)).history
        results[name] = width, peak, history["val_loss"][-1]
    address = serve()
    wait_for_steps(address, "slow/val", list(range(45, 451, 45)))

    tags = ("loss", "accuracy", "learning_rate")
    pinned = urllib.parse.quote(json.dumps([{"plugin": "scalars", "tag": tag} for tag in tags]))
    page.goto(f"{address}/?pinnedCards={pinned}&smoothing=0#timeseries")
    cards = page.locator("metrics-pinned-view scalar-card")
    for index, runs in enumerate([["fast/train", "fast/val", "slow/train", "slow/val"]] * 2 + [["fast/train"]]):
        for run in runs:
            expect(cards.nth(index)).to_contain_text(run)
        expect(cards.nth(index)).to_contain_text(tags[index])
    page.get_by_label("Close side pane").click()
    shoot(page, "tensorboard")

    page.goto(f"{address}/#graphs&run=fast%2Ftrain")
    expect(page.locator("tf-graph-scene g.node[data-name^=sequential]").first).to_be_visible()
    shoot(page, "graph")

    page.goto(f"{address}/#hparams")
    table = page.locator("tf-hparams-table-view")
    expect(table).to_contain_text("runs/slow")
    shoot(page, "hparams")
    slotted = "cells => cells.map(cell => cell.querySelector('slot').assignedNodes()[0].textContent.trim())"
    columns = table.get_by_role("columnheader").evaluate_all(slotted)
    rows = [row.get_by_role("gridcell").evaluate_all(slotted) for row in table.get_by_role("row").all()]
    for name, (width, peak, val_loss) in results.items():
        (cells,) = (row for row in rows if f"runs/{name}" in row)
        shown = dict(zip(columns, cells, strict=True))
        assert float(shown["module.width"]) == width
        assert f"peak={peak}," in shown["trainer.schedule"]
        assert float(shown["Results/val_loss"]) == pytest.approx(val_loss, rel=1e-4)


class Confusion(keras.Metric):
    def __init__(self):
        super().__init__()
        self.counts = self.add_variable((10, 10), "zeros")

    def update_state(self, labels, guesses):
        self.counts.assign_add(tf.einsum("ni,nj->ij", tf.one_hot(labels, 10), tf.one_hot(guesses, 10)))

    def result(self):
        return self.counts


class Deep(Mean):
    """Ten blocks of ten layers. One layer has tiny weights, so each step changes them by far the most."""

    def build(self):
        def block(index):
            layers = [keras.layers.Dense(10, use_bias=False, kernel_initializer="identity") for _ in range(10)]
            return keras.Sequential(layers, name=f"block_{index}")

        self.confusion = Confusion()
        model = keras.Sequential([keras.Input((10,)), *map(block, range(10))])
        model.layers[6].layers[3].kernel.assign(np.eye(10) / 100)
        return model

    def loss(self, batch, training):
        logits = 100 * self.model(batch[0])
        self.confusion.update_state(batch[1], tf.argmax(logits, 1))
        return keras.losses.sparse_categorical_crossentropy(batch[1], logits, from_logits=True)


def test_a_hundred_layers_and_a_confusion_matrix_in_a_browser(serve, page):
    labels = np.arange(200) % 10
    data = np.eye(10)[labels] + np.random.default_rng(0).normal(0, 0.4, (200, 10)), labels
    options = {"optimizer": "sgd", "schedule": 1e-5, "batch_size": 50, "max_epochs": 3, "log_every": 4}
    fit(Deep(data, data), run_dir="runs/deep", callbacks=[LayerStats(2)], **options)
    address = serve()
    wait_for_steps(address, "deep/val", [4, 8, 12])

    page.set_viewport_size({"width": 1440, "height": 900})
    page.goto(f"{address}/#text&tagFilter=layers")
    newest = page.locator("tf-text-loader pre").filter(has_text="highest first").first
    expect(newest).to_contain_text(re.compile(r"gradient_norm, highest first:\s+\S+\s+block_6/dense_3\s"))
    shoot(page, "ranking")

    page.goto(f"{address}/?smoothing=0#custom_scalars")
    charts = page.locator("tf-custom-scalar-multi-line-chart-card")
    expect(charts).to_have_count(2)
    expect(charts.last).to_contain_text("update_ratio/block_6/dense_3")
    shoot(page, "all-layers")

    page.goto(f"{address}/?tagFilter=confusion#timeseries")
    pictures = page.locator("metrics-filtered-view image-card img")
    expect(pictures).to_have_count(2)  # Of training and of validation.
    expect(pictures.last).to_be_visible()
    shoot(page, "confusion")
