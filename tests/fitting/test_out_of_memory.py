import keras
import pytest
import tensorflow as tf
from helpers import Net, fit


def test_slots_that_do_not_fit_get_advice():
    class Greedy(keras.optimizers.SGD):
        def build(self, variables):
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    with pytest.raises(MemoryError, match=r"slots for 26 trained parameters.*shard_optimizer=True"):
        fit(Net(), optimizer=Greedy())
