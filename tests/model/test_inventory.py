"""What a module holds is found inside nested containers too."""

import keras
from helpers import Mean, fit

from trainer import Scheduled


def test_nested_metrics_are_reported_and_nested_values_follow_their_schedules():
    class Tasks(Mean):
        def build(self):
            self.tasks = {"size": {"total": keras.metrics.Sum(), "factors": [Scheduled(lambda step: step + 1)]}}
            return super().build()

        def loss(self, batch, training):
            self.tasks["size"]["total"].update_state(self.tasks["size"]["factors"][0] * batch)
            return super().loss(batch, training)

    history = fit(Tasks([1.0, 2.0]), max_epochs=2, compile="eager").history
    assert history["tasks/size/total"] == [3, 6]
