import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers


def frame(rows=24):
    random = np.random.default_rng(0)
    columns = {"age": random.uniform(20, 70, rows), "dose": random.normal(size=rows), "ward": np.arange(rows) % 3}
    return pd.DataFrame(columns | {"sick": (np.arange(rows) % 4 == 0).astype(int)}, index=np.arange(rows)[::-1])


def regression_from_a_frame(fit):
    features = frame()
    target = features.pop("dose")
    normalize = layers.Normalization()
    normalize.adapt(np.array(features))
    model = keras.Sequential([normalize, layers.Dense(4, "relu", kernel_regularizer="l2"), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mean_absolute_error")
    plateau = keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=1)
    return model, fit(model, features, target, validation_split=0.2, epochs=4, batch_size=8, callbacks=[plateau])


def imbalanced(fit):
    features = frame()
    sick = features.pop("sick").to_numpy()[:, None]
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")])
    metrics = [keras.metrics.Recall(), keras.metrics.AUC(curve="PR", name="prc"), keras.metrics.FalsePositives()]
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=metrics)
    x = features.to_numpy() / 50
    stop = keras.callbacks.EarlyStopping("val_prc", mode="max", patience=1, restore_best_weights=True)
    options = {"class_weight": {0: 0.7, 1: 2.0}, "validation_data": (x, sick), "callbacks": [stop]}
    return model, fit(model, x, sick, batch_size=16, epochs=4, **options)


def feature_space(fit):
    features = frame()
    sick = features.pop("sick")
    dataset = tf.data.Dataset.from_tensor_slices((dict(features), sick)).batch(8)
    kinds = {"age": "float_discretized", "dose": "float_normalized", "ward": "integer_categorical"}
    space = keras.utils.FeatureSpace(kinds, num_discretization_bins=3)
    space.adapt(dataset.map(lambda x, _: x))
    encoded = space.get_encoded_features()
    model = keras.Model(encoded, layers.Dense(1, "sigmoid")(encoded))
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model, fit(model, dataset.map(lambda x, y: (space(x), y)), epochs=2)


def named_outputs(fit):
    table = frame()
    inputs = [keras.Input((1,), name=name) for name in ("age", "dose")]
    hidden = layers.Dense(4, "tanh")(layers.concatenate(inputs))
    model = keras.Model(inputs, [layers.Dense(1, name="sick")(hidden), layers.Dense(3, "softmax", name="ward")(hidden)])
    model.compile(
        "rmsprop",
        {"sick": "mse", "ward": "categorical_crossentropy"},
        loss_weights={"sick": 1.0, "ward": 0.2},
        metrics={"ward": [keras.metrics.F1Score()]},
    )
    x = {"age": table[["age"]].to_numpy() / 50, "dose": table[["dose"]].to_numpy()}
    y = {"sick": table[["sick"]].to_numpy(), "ward": np.eye(3)[table["ward"]]}
    return model, fit(model, x, y, batch_size=6, epochs=2, validation_split=0.25)
