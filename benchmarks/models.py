"""The Keras models that the benchmarks time. They run on any backend, and give logits."""

import keras
from keras import layers

USERS, ITEMS = 600_000, 200_000


def mlp():
    return keras.Sequential([keras.Input((784,)), layers.Dense(64, "relu"), layers.Dense(10)])


def gru():
    return keras.Sequential(
        [keras.Input((16, 1)), layers.GRU(32, return_sequences=True), layers.GRU(32), layers.Dense(10)]
    )


def transformer():
    x = layers.Embedding(1000, 128)(tokens := keras.Input((32,), dtype="int32"))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(256, "relu")(x)))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def convolutions():
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (16, 32):
        for layer in (layers.Conv2D(filters, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()):
            model.add(layer)
    model.add(layers.Flatten())
    model.add(layers.Dense(10))
    return model


def tables(times=1):
    ids = keras.Input((2,), dtype="int32")
    user, item = layers.Embedding(times * USERS, 32)(ids[:, 0]), layers.Embedding(times * ITEMS, 32)(ids[:, 1])
    return keras.Model(ids, layers.Dense(10)(layers.Concatenate()([user, item])))


def lstm(units=64):
    return keras.Sequential([keras.Input((None, 8)), layers.LSTM(units), layers.Dense(10)])


def decoder():
    x = layers.Embedding(4000, 64)(tokens := keras.Input((32,), dtype="int32"))
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        attended = layers.MultiHeadAttention(4, 16, dropout=0.1)(normal, normal, use_causal_mask=True)
        x = x + layers.Dropout(0.1)(attended)
        x = x + layers.Dropout(0.1)(layers.Dense(64)(layers.Dense(256, "gelu")(layers.LayerNormalization()(x))))
    return keras.Model(tokens, layers.Dense(4000)(layers.LayerNormalization()(x)))


def resnet():
    def normalized(x, filters, size, stride):
        return layers.BatchNormalization()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(x))

    x = layers.ReLU()(normalized(images := keras.Input((32, 32, 3)), 16, 3, 1))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        inner = normalized(layers.ReLU()(normalized(x, filters, 3, stride)), filters, 3, 1)
        x = layers.ReLU()(inner + (x if stride == 1 else normalized(x, filters, 1, stride)))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def tabular():
    x = features = keras.Input((40,))
    for _ in range(4):
        x = layers.Dropout(0.2)(layers.Activation("swish")(layers.BatchNormalization()(layers.Dense(128)(x))))
    return keras.Model(features, layers.Dense(10)(x))


def text_cnn():
    x = layers.Embedding(20_000, 64)(tokens := keras.Input((100,), dtype="int32"))
    pooled = [layers.GlobalMaxPooling1D()(layers.Conv1D(64, size, activation="relu")(x)) for size in (3, 5)]
    return keras.Model(tokens, layers.Dense(10)(layers.Concatenate()(pooled)))


def u_net():
    top = layers.Conv2D(16, 3, padding="same", activation="relu")(images := keras.Input((48, 48, 3)))
    low = layers.SeparableConv2D(32, 3, padding="same", activation="relu")(layers.MaxPooling2D()(top))
    up = layers.Conv2DTranspose(16, 2, strides=2, activation="relu")(low)
    joined = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.Concatenate()([top, up]))
    return keras.Model(images, layers.Conv2D(3, 1)(joined))


def deep(count):
    return keras.Sequential([keras.Input((16,)), *(layers.Dense(16, "tanh") for _ in range(count))])
