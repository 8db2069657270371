"""What followed the weights under the parent's optimizer does not outlive that optimizer."""

import keras
import numpy as np
import pytest
from helpers import Net, Rate, fit, sgd, trainer, weights

from callbacks import Lambda

QUICK = {"compile": "eager", "log_every": None}


def test_the_parents_schedule_free_average_is_not_the_branchs_final_model():
    optimizer = keras.optimizers.ScheduleFreeAdamW(0.1)
    fit(Rate(), run_dir="a", max_steps=1, optimizer=optimizer, **QUICK)
    fit(module := Rate(), run_dir="b", start_from="a", max_steps=3, optimizer=sgd(), **QUICK)
    assert module.w == pytest.approx(2.1, abs=1e-4)


def test_nor_are_its_averaged_statistics():
    def normalized():
        return Net(middle=lambda: [keras.layers.BatchNormalization(momentum=0.5)])

    seen = []
    watch = Lambda(on_step=lambda run: seen.append(weights(run.module)))
    fit(normalized(), run_dir="a", max_steps=1, optimizer=sgd(0.1, use_ema=True), **QUICK)
    fit(module := normalized(), run_dir="b", start_from="a", max_steps=3, optimizer="sgd", callbacks=[watch], **QUICK)
    np.testing.assert_array_equal(weights(module), seen[-1])


def test_nor_is_the_step_at_which_a_weight_was_thawed():
    def thaw(run):
        run.module.model.layers[0].trainable = run.step >= 2

    fit(Net(), run_dir="a", max_steps=3, optimizer="adam", callbacks=[Lambda(on_start=thaw, on_step=thaw)], **QUICK)
    trainer(run_dir="a").restore(afresh := Net())
    options = {"optimizer": keras.optimizers.AdamW(0.1), **QUICK}
    fit(afresh, run_dir="c", max_steps=1, **options)
    fit(branch := Net(), run_dir="b", start_from="a", max_steps=4, **options)
    np.testing.assert_allclose(weights(branch), weights(afresh), rtol=1e-5)
