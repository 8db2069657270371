"""Each script takes `fit`, and returns its model and history."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def images(count=20, size=8, classes=3):
    random = np.random.default_rng(0)
    return random.integers(0, 256, (count, size, size, 3)).astype("uint8"), random.integers(0, classes, count)


def convnet(fit):
    x, y = images()
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(loss="categorical_crossentropy", optimizer="adam", metrics=["accuracy"])
    callbacks = [keras.callbacks.ModelCheckpoint("epoch_{epoch}.keras"), keras.callbacks.EarlyStopping(patience=2)]
    y = keras.utils.to_categorical(y)
    return model, fit(model, x / 255, y, batch_size=8, epochs=3, validation_split=0.1, callbacks=callbacks)


def augmented(fit):
    x, y = images()
    inputs = keras.Input((8, 8, 3))
    hidden = layers.RandomRotation(0.1)(layers.RandomFlip("horizontal")(layers.Rescaling(1 / 255)(inputs)))
    hidden = layers.BatchNormalization()(layers.Conv2D(4, 3, use_bias=False)(hidden))
    model = keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(hidden)))
    model.compile(
        keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 6), weight_decay=0.1),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, name="top-2")],
    )
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).prefetch(tf.data.AUTOTUNE)
    return model, fit(model, dataset, epochs=2, validation_data=dataset.take(1))


def transfer_learning(fit):
    x, y = images(classes=2)
    base = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.BatchNormalization()])
    base.trainable = False
    model = keras.Sequential([keras.Input((8, 8, 3)), base, layers.GlobalAveragePooling2D(), layers.Dense(1)])
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["binary_accuracy"])
    first = fit(model, x / 255, y, batch_size=10, epochs=2)
    base.trainable = True
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["binary_accuracy"])
    return model, fit(model, x / 255, y, batch_size=10, epochs=4, initial_epoch=first.epoch[-1] + 1)


def segmentation(fit):
    class Pets(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            x = images()[0][10 * index : 10 * index + 10]
            return x / 255, x[..., :1] // 86

    inputs = keras.Input((8, 8, 3))
    down = layers.SeparableConv2D(4, 3, 2, "same", activation="relu")(inputs)
    joined = layers.concatenate([layers.Conv2DTranspose(2, 3, 2, "same")(down), inputs])
    model = keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(joined))
    model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=[keras.metrics.MeanIoU(3, sparse_y_pred=False)])
    return model, fit(model, Pets(), epochs=2, validation_data=Pets())


def siamese(fit):
    x, y = images(classes=2)
    tower = keras.Sequential([keras.Input((8, 8, 3)), layers.Flatten(), layers.Dense(4, "tanh")])
    left, right = keras.Input((8, 8, 3)), keras.Input((8, 8, 3))
    distance = keras.ops.sqrt(keras.ops.sum((tower(left) - tower(right)) ** 2, axis=1, keepdims=True) + 1e-7)
    model = keras.Model([left, right], layers.Dense(1, "sigmoid")(distance))

    def contrastive(y_true, y_pred):
        return keras.ops.mean((1 - y_true) * y_pred**2 + y_true * keras.ops.relu(1 - y_pred) ** 2)

    model.compile("RMSprop", contrastive, metrics=["accuracy"])
    pairs, same = [x / 255, x[::-1] / 255], y[:, None].astype("float32")
    return model, fit(model, pairs, same, validation_data=(pairs, same), batch_size=8, epochs=2)
