"""Event files alone: rewinding, the settings, and a folder that cannot be written."""

import html
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import curves
from helpers import events as read_events
from tensorboard import plugin_util
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
from tensorboard.plugins.hparams import metadata

from trainer import TrainerWarning
from trainer.logs.events import Events


def log(first_step, steps, directory="run", settings=None):
    events = Events()
    events.open(directory, first_step, ["train"])
    events.describe("run", first_step, settings or {}, [("train", "loss"), ("ood", "loss")], None)
    for step in steps:
        events.scalars("train", step, {"loss": step, "other": 0})
        events.scalars("ood", step, {"loss": -step})
    events.close()


@pytest.mark.parametrize("directory", ["run", "units=[64, 32]", "not utf-8 \udce9"])
def test_a_resumed_run_has_each_point_once(directory):
    log(0, [1, 2, 3, 4], directory)
    log(2, [2, 3], directory)
    os.rename(directory, "run")
    rising, falling = [(1, 1), (2, 2), (3, 3)], [(1, -1), (2, -2), (3, -3)]
    assert curves("run/train")["loss"] == rising
    assert curves("run/ood") == {"loss": falling}
    assert curves("run") == {"Results/loss": rising, "Results/ood_loss": falling}


def test_a_record_that_a_kill_cut_short_costs_no_other():
    log(0, [1, 2, 3])
    (path,) = Path("run/train").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    log(3, [4])
    assert [step for step, _ in curves("run/train")["loss"]] == [1, 2, 4]


def test_hparams_has_the_latest_settings_in_a_form_that_a_browser_takes():
    log(0, [1], settings={"module": {"width": 1}})
    module = {"width": 2, "units": [3, 4], "limit": float("inf"), "head": {"bias": True, "kind": None}}
    log(1, [2], settings={"module": module})
    (value,) = [v for event in read_events("run") for v in event.summary.value if v.tag.startswith("_hparams_")]
    shown = metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content).hparams
    assert {name: getattr(each, each.WhichOneof("kind")) for name, each in shown.items()} == {
        "module.width": 2,
        "module.units": "[3, 4]",
        "module.limit": "Infinity",
        "module.head.bias": True,
        "module.head.kind": "None",
    }


def fill_the_disk_under(folder):
    """Each file that is open there now fails as on a full disk."""
    with open("/dev/full", "w") as full:
        for descriptor in Path("/proc/self/fd").iterdir():
            if descriptor.resolve().parent == Path(folder).resolve():
                os.dup2(full.fileno(), int(descriptor.name))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_log_that_cannot_be_written_warns_once(when):
    os.mkdir("run")
    if when == "at the start":
        Path("run/train").touch()
    events = Events()
    with pytest.warns(TrainerWarning, match="Training goes on") as caught:
        events.open("run", 0, ["train", "val"])
        fill_the_disk_under("run/train")
        for step in range(1, 4):
            with events.writer.as_default():
                for _ in range(20):
                    tf.summary.histogram("mine", [1.0], step=step)
            events.scalars("train", step, {"loss": 1})
            events.scalars("val", step, {"loss": 1})
            events.flush()
        events.close()
    assert len([warning for warning in caught if warning.category is TrainerWarning]) == 1
    assert len(curves("run/val")["loss"]) == 3


def test_points_reach_the_disk_within_seconds_unasked():
    now = [0]
    events = Events(clock=lambda: now[0])
    events.open("run", 0, ["train"])
    now[0] = 3
    events.scalars("train", 1, {"loss": 1})
    assert curves("run/train") == {"loss": [(1, 1)]}
    events.close()


def test_points_that_waited_in_a_checkpoint_are_drawn_once_however_often_it_is_resumed():
    for _ in range(2):
        events = Events()
        events.open("run", 60, ["train"])
        for step in (58, 60):
            events.scalars("train", step, {"loss": 1.0})
        events.close()
    assert curves("run/train")["loss"] == [(58, 1), (60, 1)]


def test_settings_stay_text_in_the_table():
    texts = ["a\nb | c", "<img src=x>", "`*_a_*` [b](c) &amp; \\", "précision", "[1, 2]"]
    log(0, [], settings={"module": {text: text for text in texts}})
    (value,) = [v for event in read_events("run/train") for v in event.summary.value if v.tag == "settings"]
    page = plugin_util.markdown_to_safe_html(value.tensor.string_val[0])
    cells = [re.sub("</?code>", "", cell) for cell in re.findall("<td>(.*)</td>", page)]
    shown = [text.replace("\n", "\\n") for text in texts]
    assert [html.unescape(cell) for cell in cells] == [each for text in shown for each in (f"module.{text}", text)]
    assert not any("<" in cell for cell in cells)


def pictures(*matrices):
    events = Events()
    events.open("run", 0, ["val"])
    for step, matrix in enumerate(matrices):
        events.matrix("val", step, "confusion", np.array(matrix))
    events.close()
    values = [value for event in read_events("run/val") for value in event.summary.value]
    assert {value.metadata.plugin_data.plugin_name for value in values} == {"images"}
    return [tf.io.decode_png(value.tensor.string_val[2]).numpy().astype(int) for value in values]


def test_a_matrix_is_a_picture_with_its_first_axis_running_down():
    (picture,) = pictures([[0, 9], [-9, np.nan]])
    height, width, _ = picture.shape
    red, _, blue = np.moveaxis(picture, -1, 0)
    (blue_y, blue_x), (red_y, red_x) = (np.argwhere(mask).mean(0) for mask in (blue > red + 50, red > blue + 50))
    assert blue_y < height / 2 < red_y and red_x < width / 2 < blue_x


def test_a_confusion_matrix_of_ten_classes_fits_tensorboards_card_unshrunk():
    (picture,) = pictures(np.eye(10) * 980)
    assert picture.shape[0] <= 205 and picture.shape[1] <= 380


def test_a_matrix_of_any_size_fits_a_screen():
    shapes = [(1, 1), (1, 3000), (3000, 2), (20, 20), (101, 101), (3, 2, 2)]
    drawn = pictures(*(np.arange(np.prod(shape)).reshape(shape) * 1e-7 for shape in shapes))
    assert len(drawn) == len(shapes) and all(max(picture.shape) < 900 for picture in drawn)


def test_tensorboard_draws_all_layers_in_one_chart():
    events = Events()
    events.open("run", 0, ["train"])
    events.scalars("train", 1, {f"{kind}/{layer}": 1 for kind in ("gradient_norm", "update_ratio") for layer in "ab"})
    events.close()
    reader = EventMultiplexer().AddRunsFromDirectory("run").Reload()
    plugin = CustomScalarsPlugin(TBContext(data_provider=MultiplexerDataProvider(reader, "run")))
    (category,) = json.loads(plugin.layout_impl(RequestContext(), ""))["category"]
    patterns = [pattern for chart in category["chart"] for pattern in chart["multiline"]["tag"]]
    assert [[tag for tag in curves("run/train") if re.match(pattern, tag)] for pattern in patterns] == [
        ["gradient_norm/a", "gradient_norm/b"],
        ["update_ratio/a", "update_ratio/b"],
    ]


def test_one_odd_cell_of_a_large_matrix_still_shows():
    negative, missing = np.zeros((2, 1000, 1000))
    negative[501, 501], missing[501, 501] = -1, np.nan
    blank, *marked = pictures(np.zeros((1000, 1000)), negative, missing)
    assert [picture[(picture != blank).any(-1)].tolist() for picture in marked] == [[[170, 20, 30]], [[160] * 3]]
