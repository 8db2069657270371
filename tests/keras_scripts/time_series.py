import keras
import numpy as np
from keras import layers

SERIES = np.sin(np.arange(40) / 3)[:, None].astype("float32")
WINDOWS = np.stack([SERIES[start : start + 8] for start in range(24)])


def forecasting(fit):
    windows = keras.utils.timeseries_dataset_from_array(SERIES[:-6], SERIES[6:], sequence_length=6, batch_size=8)
    model = keras.Sequential([keras.Input((6, 1)), layers.LSTM(4), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True, save_best_only=True)
    history = fit(model, windows, epochs=3, validation_data=windows.skip(2), callbacks=[best])
    model.load_weights("best.weights.h5")
    return model, history


def anomalies(fit):
    encoder = layers.Conv1D(4, 3, 2, "same", activation="relu", activity_regularizer=keras.regularizers.L1(1e-3))
    model = keras.Sequential([keras.Input((8, 1)), encoder, layers.Conv1DTranspose(1, 3, 2, "same")])
    model.compile(keras.optimizers.Nadam(0.01, clipnorm=0.1), "mse")
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)
    options = {"validation_split": 0.25, "validation_freq": 2, "callbacks": [decay]}
    return model, fit(model, WINDOWS, WINDOWS, epochs=4, batch_size=6, **options)


def from_a_generator(fit):
    def batches():
        while True:
            for start in range(0, 24, 8):
                yield WINDOWS[start : start + 8, :-1], WINDOWS[start : start + 8, -1]

    model = keras.Sequential([keras.Input((7, 1)), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", keras.losses.Huber(), metrics=[keras.metrics.RootMeanSquaredError()])
    return model, fit(model, batches(), steps_per_epoch=3, epochs=2, validation_data=(WINDOWS[:, :-1], WINDOWS[:, -1]))


def stateful(fit):
    model = keras.Sequential([keras.Input(batch_shape=(4, 7, 1)), layers.SimpleRNN(3, stateful=True), layers.Dense(1)])
    model.compile("adam", "mse")
    for _ in range(2):
        history = fit(model, WINDOWS[:, :-1], WINDOWS[:, -1], batch_size=4, epochs=1)
        model.layers[0].reset_state()
    return model, history
