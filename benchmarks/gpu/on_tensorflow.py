"""The contenders on TensorFlow: the Trainer, Keras's `fit`, and a bare XLA step."""

import attrs
import keras
import keras_fit
import ours
import tensorflow as tf
from timing import Stopwatch, peak_megabytes
from works import cross_entropy

from gpu.contender import wait_for_turn
from gpu.works import OPTIMIZERS


def trainer(work, deterministic=False):
    if deterministic:
        keras.utils.set_random_seed(0)
        tf.config.experimental.enable_op_determinism()
    ours.contend(attrs.evolve(work, optimizer=OPTIMIZERS[work.optimizer]), precision=work.precision)


def fit(work, **options):
    keras.config.set_dtype_policy(work.precision)
    keras_fit.contend(attrs.evolve(work, optimizer=OPTIMIZERS[work.optimizer]()), **options)


def bare_step(work):
    """One batch that is already on the device, again and again, with no input, metrics or checks around it."""
    keras.config.set_dtype_policy(work.precision)
    keras.utils.set_random_seed(0)
    # TensorFlow keeps int32 tensors on the host.
    arrays = [
        array.astype("int64") if array.dtype == "int32" else array for array in attrs.evolve(work, steps=1).arrays()
    ]
    batch = [tf.identity(array) for array in arrays]
    watch = Stopwatch()
    model, optimizer = work.model(), OPTIMIZERS[work.optimizer]()
    optimizer.build(model.trainable_variables)
    for layer in model.layers:
        if isinstance(layer, keras.layers.LSTM):
            layer.use_cudnn = False  # XLA cannot compile cuDNN's op.

    @tf.function(jit_compile=True)
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(cross_entropy(labels, model(inputs, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step(*batch).numpy()
    watch.step_ended()
    while True:
        for _ in range(work.steps):
            loss = step(*batch)
        watch.epoch_ended(loss.numpy())  # Waits for the device.


def peak_since_last_call():
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    tf.config.experimental.reset_memory_stats("GPU:0")
    return peak


if __name__ == "__main__":
    work, tiny, options = wait_for_turn()
    Stopwatch.peak = staticmethod((lambda: peak_megabytes() * 2**20) if tiny else peak_since_last_call)
    {"trainer": trainer, "fit": fit, "bare": bare_step}[options.pop("loop")](work, **options)
