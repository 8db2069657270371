"""An error shows the user's lines and an explanation, and a hint only where it applies."""

import runpy
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, Net, fit, regression

from callbacks import Lambda


class Faulty(Net):
    def __init__(self, fault, train=regression):
        super().__init__(train)
        self.fault = fault

    def loss(self, batch, training):
        return self.fault(self.model(batch[0]))


def misspelt_in_a_branch(out):
    if out[0, 0] > 0:
        out = out.misspelt
    return out


def printed(module, **options):
    with pytest.raises(Exception) as caught:
        fit(module, **options)
    return "".join(traceback.format_exception(caught.value))


def batches_of_unknown_size():
    signature = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
    return tf.data.Dataset.from_generator(lambda: [regression()], output_signature=signature)


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (lambda out: out.numpy(), {}),
        (lambda out: out @ tf.ones([2, 2]), {"devices": 2}),
        (lambda out: out @ tf.ones([2, 2]), {"compile": "eager"}),
        (misspelt_in_a_branch, {}),
        (lambda out: out + tf.gather([1.0], tf.cast(99 + out, tf.int32)), {}),
    ],
    ids=["tracing", "on replicas", "eagerly", "in a branch", "as it runs"],
)
def test_a_mistake_in_loss_shows_the_users_line_and_no_frame_of_the_frameworks(fault, options):
    text = printed(Faulty(fault), **options)
    line = fault.__code__.co_firstlineno + 2 * (fault is misspelt_in_a_branch)
    assert f'test_errors.py", line {line}' in text, text
    assert [line for line in text.splitlines() if "/tensorflow/" in line or "/trainer/fitting/" in line] == [], text


def test_a_mistake_in_a_hook_shows_the_users_line_unless_filtering_is_off():
    options = {"callbacks": [Lambda(on_start=lambda run: 1 / 0)], "compile": "eager"}
    text = printed(Mean([1.0]), **options)
    assert "1 / 0" in text and "hooks.py" not in text
    keras.config.disable_traceback_filtering()
    try:
        assert "hooks.py" in printed(Mean([1.0]), **options)
    finally:
        keras.config.enable_traceback_filtering()


def test_the_hint_on_batch_comes_only_where_a_batch_would_help():
    x = regression()[0]
    assert ".batch(n)" in printed(Net(tf.data.Dataset.from_tensor_slices((x, x))))
    text = printed(Faulty(lambda out: out @ tf.ones([2, 2]), batches_of_unknown_size))
    assert ".batch(n)" not in text


def test_the_hint_on_lost_shapes_comes_only_for_an_error_about_them():
    def data():
        return batches_of_unknown_size().map(lambda x, y: (x, tf.numpy_function(np.abs, [y], tf.float32)))

    assert "ensure_shape" in printed(Net(data().map(lambda x, y: (y, x))))
    text = printed(Faulty(lambda out: int("many"), data))
    assert "ensure_shape" not in text


def test_the_hint_on_mixed_precision_comes_only_under_it():
    def fault(out):
        return tf.cast(out, tf.float16) - out

    assert "mixed precision" not in printed(Faulty(fault))
    assert "mixed precision" in printed(Faulty(fault), precision="mixed_float16")


@pytest.mark.parametrize("folder", ["tensorflow", "keras", "trainer"])
def test_the_users_line_stays_in_a_project_whose_folder_has_a_frameworks_name(folder, tmp_path):
    path = tmp_path / folder / "project.py"
    path.parent.mkdir()
    path.write_text("import tensorflow as tf\ndef fault(out): return out + tf.gather([1.], tf.cast(99 + out, 'int32'))")
    assert f'{path}", line 2' in printed(Faulty(runpy.run_path(str(path))["fault"]))
