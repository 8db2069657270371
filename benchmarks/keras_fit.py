"""Keras's `fit` as a contender, on the backend in KERAS_BACKEND: `keras_fit.py WORK OPTIONS`, those of `compile`."""

import json
import sys
import time

import keras
from timing import Stopwatch
from works import DEEP, EPOCHS, WAIT, WORKS, cross_entropy


def dataset(work):
    import tensorflow as tf  # The peers' environment has none.

    if work.form == "cached":
        return tf.data.Dataset.from_tensor_slices(work.arrays()).batch(work.batch).cache()
    if work.form == "shuffled":
        return tf.data.Dataset.from_tensor_slices(work.arrays()).shuffle(1024).batch(work.batch)
    batches = work.batches()

    def read():
        for batch in batches:
            if work.form == "waiting":
                time.sleep(WAIT)
            yield batch

    x, y = batches[0]
    shape = (work.batch, None, x.shape[-1]) if work.form == "lengths" else x.shape
    signature = tf.TensorSpec(shape, x.dtype), tf.TensorSpec(y.shape, y.dtype)
    made = tf.data.Dataset.from_generator(read, output_signature=signature)
    made = made.apply(tf.data.experimental.assert_cardinality(work.steps))
    return made.prefetch(tf.data.AUTOTUNE) if work.form == "waiting" else made.cache()


def keep_iterators():
    """Spares Keras the wait that `iterators.release` avoids. Pauses between rounds would make it far longer."""
    import tensorflow as tf

    make, kept = tf.data.Dataset.__iter__, []

    def make_and_keep(dataset):
        kept.append(make(dataset))
        return kept[-1]

    tf.data.Dataset.__iter__ = make_and_keep


class Ready(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def contend(work, **options):
    class Timing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            watch.step_ended()

        def on_epoch_end(self, epoch, logs=None):
            watch.epoch_ended(logs["loss"])

    is_on_tensorflow = keras.backend.backend() == "tensorflow"
    if is_on_tensorflow:
        keep_iterators()
    if work.form == "arrays":
        x, y = work.arrays()
        data = {"x": x, "y": y, "batch_size": work.batch}
    else:
        data = {"x": dataset(work) if is_on_tensorflow else Ready(work.batches()), "shuffle": False}
    keras.utils.set_random_seed(0)
    keras.ops.ones(())  # The runtime starts before the clock does.
    watch = Stopwatch()
    model = work.model()
    model.compile(work.optimizer, cross_entropy, **options)
    model.fit(**data, epochs=EPOCHS, verbose=0, callbacks=[Timing()])


if __name__ == "__main__":
    contend((WORKS | DEEP)[sys.argv[1]], **json.loads(sys.argv[2]))
