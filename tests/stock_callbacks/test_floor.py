import pytest
from helpers import Rate, fit

from callbacks import ReduceOnPlateau


def test_a_cut_stays_above_the_floor_as_the_schedule_falls():
    plateau = ReduceOnPlateau("loss", 1, 0.5, mode="max", min_rate=0.4)
    history = fit(
        Rate(), optimizer="sgd", schedule=lambda step: [1, 0.9, 0.8, 0.6, 0.3][step], max_steps=5, callbacks=[plateau]
    )
    assert history.history["learning_rate"] == pytest.approx([1, 0.9, 0.4, 0.4, 0.3])
