"""These train embeddings with plain SGD, under which an id that comes twice in a batch moves as it does in Keras."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

REVIEWS = ["a fine film", "a dull film", "fine acting and a fine plot", "dull and slow", "slow but fine", "so dull"] * 2
LIKED = np.array([1, 0, 1, 0, 1, 0] * 2)
TOKENS = np.random.default_rng(0).integers(1, 9, (12, 5))


def sentiment(fit):
    vectorize = layers.TextVectorization(output_sequence_length=6)
    vectorize.adapt(REVIEWS)
    inputs = keras.Input((1,), dtype="string")
    hidden = layers.Conv1D(4, 3, activation="relu")(layers.Embedding(12, 4)(vectorize(inputs)))
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.GlobalMaxPooling1D()(hidden)))
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=["accuracy"])
    dataset = tf.data.Dataset.from_tensor_slices((REVIEWS, LIKED)).batch(4)
    return model, fit(model, dataset, validation_data=dataset, epochs=2)


def bidirectional_lstm(fit):
    padded = keras.utils.pad_sequences([row[: 2 + index % 4] for index, row in enumerate(TOKENS)], padding="post")
    embedding = layers.Embedding(9, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((5,)), embedding, layers.Bidirectional(layers.LSTM(3)), layers.Dense(1)])
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    return model, fit(model, padded, LIKED, 4, 2, validation_data=(padded, LIKED), validation_batch_size=12)


def translation(fit):
    source, target = (keras.Input((5,), dtype="int64", name=name) for name in ("source", "target"))
    embedding = layers.Embedding(9, 4)
    attended = layers.MultiHeadAttention(2, 2)(embedding(target), embedding(source))
    hidden = layers.LayerNormalization()(embedding(target) + attended)
    model = keras.Model({"source": source, "target": target}, layers.Dense(9, "softmax")(hidden))
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    examples = ({"source": TOKENS, "target": TOKENS[::-1]}, np.roll(TOKENS[::-1], -1, 1))
    dataset = tf.data.Dataset.from_tensor_slices(examples).batch(4).cache().repeat()
    return model, fit(model, dataset, steps_per_epoch=2, epochs=3, validation_data=dataset, validation_steps=2)


def text_generation(fit):
    class Sample(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["next_token"] = float(self.model.predict(TOKENS[:1], verbose=0)[0][0, -1].argmax())

    inputs = keras.Input((5,), dtype="int32")
    hidden = layers.GRU(4, return_sequences=True)(layers.Embedding(9, 4)(inputs))
    model = keras.Model(inputs, [layers.Dense(9)(hidden), hidden])
    model.compile(keras.optimizers.SGD(0.5), [keras.losses.SparseCategoricalCrossentropy(from_logits=True), None])
    return model, fit(model, TOKENS, np.roll(TOKENS, -1, 1), batch_size=6, epochs=2, callbacks=[Sample()])
