"""The Keras models, for any backend. Their sizes are arguments, which the twins in torch_models.py share."""

import keras
from keras import layers

HEAD_WIDTH = 64


def _logits(x, count=10):
    return layers.Activation("linear", dtype="float32")(layers.Dense(count)(x))


def mlp(width):
    x = layers.Dense(width, "relu")(features := keras.Input((784,)))
    return keras.Model(features, _logits(layers.Dense(width, "relu")(x)))


def residual_blocks(width, depths, bottleneck):
    """For each block, its convolutions as (filters, size, stride)."""
    for stage, depth in enumerate(depths):
        filters = width * 2**stage
        for index in range(depth):
            first = filters, 3, (2 if stage and not index else 1)
            yield [(filters, 1, 1), first, (4 * filters, 1, 1)] if bottleneck else [first, (filters, 3, 1)]


def resnet(side, width, depths, bottleneck):
    """With `bottleneck`, the blocks and the stem for ImageNet. Without, those for CIFAR."""

    def normalized(x, filters, size, stride):
        return layers.BatchNormalization()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(x))

    x = layers.Rescaling(1 / 255)(images := keras.Input((side, side, 3), dtype="uint8"))
    if bottleneck:
        x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(normalized(x, width, 7, 2)))
    else:
        x = layers.ReLU()(normalized(x, width, 3, 1))
    for block in residual_blocks(width, depths, bottleneck):
        inner = normalized(x, *block[0])
        for convolution in block[1:]:
            inner = normalized(layers.ReLU()(inner), *convolution)
        if inner.shape != x.shape:
            x = normalized(x, inner.shape[-1], 1, x.shape[1] // inner.shape[1])
        x = layers.ReLU()(x + inner)
    return keras.Model(images, _logits(layers.GlobalAveragePooling2D()(x)))


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=shape[1:], initializer="zeros")

    def call(self, x):
        return x + self.table


def gpt(vocabulary, length, width, depth):
    x = Positions()(layers.Embedding(vocabulary, width)(tokens := keras.Input((length,), dtype="int32")))
    for _ in range(depth):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(width // HEAD_WIDTH, HEAD_WIDTH)(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, _logits(layers.LayerNormalization()(x), vocabulary))


def lstm(vocabulary, length, width):
    x = layers.Embedding(vocabulary, width // 2)(tokens := keras.Input((length,), dtype="int32"))
    return keras.Model(tokens, _logits(layers.LSTM(width)(layers.LSTM(width, return_sequences=True)(x))))


def tables(rows, width):
    ids = keras.Input((2,), dtype="int32")
    x = layers.Concatenate()([layers.Embedding(rows, width)(ids[:, column]) for column in range(2)])
    return keras.Model(ids, _logits(layers.Dense(4 * width, "relu")(x)))
