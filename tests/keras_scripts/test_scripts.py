"""Scripts in the shapes that people write. Each gives the same result with `model.fit` and with `fit_keras`."""

import pytest
from keras_scripts import generative, tables, text, time_series, vision
from keras_scripts.twins import both

IN_CI = [vision.convnet, tables.named_outputs, time_series.from_a_generator]
LONG = [
    vision.augmented,
    vision.transfer_learning,
    vision.segmentation,
    vision.siamese,
    text.sentiment,
    text.bidirectional_lstm,
    text.translation,
    text.text_generation,
    tables.regression_from_a_frame,
    tables.imbalanced,
    tables.feature_space,
    time_series.forecasting,
    time_series.anomalies,
    time_series.stateful,
    generative.gan,
    generative.vae,
    generative.distiller,
    generative.diffusion,
]
WITH_RANDOM_LAYERS = {vision.convnet, vision.augmented, generative.gan, generative.vae, generative.diffusion}


@pytest.mark.parametrize("script", [*IN_CI, *(pytest.param(script, marks=pytest.mark.long) for script in LONG)])
def test_the_same_result_as_fit(script):
    """XLA makes other random numbers of the same seeds."""
    both(script, 1e-4, compile="graph" if script in WITH_RANDOM_LAYERS else "auto")
