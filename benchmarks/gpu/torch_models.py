"""The models of models.py in PyTorch, under the same names and with the same arguments."""

import torch
from torch import nn
from torch.nn.functional import relu, scaled_dot_product_attention
from torch_models import Apply, initialized, normalized

from gpu.models import HEAD_WIDTH, residual_blocks


def like(keras_model):
    """The twin of a `functools.partial` of a function in models.py."""
    return initialized(globals()[keras_model.func.__name__](**keras_model.keywords))


def mlp(width):
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


class Residual(nn.Module):
    def __init__(self, before, block):
        super().__init__()
        layers, after = [], before
        for filters, size, stride in block:
            layers += [normalized(after, filters, size, stride), nn.ReLU()]
            after = filters
        stride = max(stride for _, _, stride in block)
        self.inner = nn.Sequential(*layers[:-1])
        self.around = nn.Identity() if (before, stride) == (after, 1) else normalized(before, after, 1, stride)

    def forward(self, x):
        return relu(self.inner(x) + self.around(x))


def resnet(side, width, depths, bottleneck):
    layers = [Apply(lambda images: images.permute(0, 3, 1, 2) / 255)]
    if bottleneck:
        layers += [normalized(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    else:
        layers += [normalized(3, width, 3, 1), nn.ReLU()]
    channels = width
    for block in residual_blocks(width, depths, bottleneck):
        layers.append(Residual(channels, block))
        channels = block[-1][0]
    return nn.Sequential(*layers, Apply(lambda x: x.mean((2, 3))), nn.Linear(channels, 10))


class Positions(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(length, width))

    def forward(self, x):
        return x + self.table


class DecoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt(vocabulary, length, width, depth):
    blocks = [DecoderBlock(width) for _ in range(depth)]
    head = [nn.LayerNorm(width), nn.Linear(width, vocabulary)]
    return nn.Sequential(nn.Embedding(vocabulary, width), Positions(length, width), *blocks, *head)


def lstm(vocabulary, length, width):
    recurrent = [nn.LSTM(width // 2, width, 2, batch_first=True), Apply(lambda result: result[0][:, -1])]
    return nn.Sequential(nn.Embedding(vocabulary, width // 2), *recurrent, nn.Linear(width, 10))


class Lookup(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True) for _ in range(2))

    def forward(self, ids):
        return torch.cat([table(ids[:, column]) for column, table in enumerate(self.tables)], 1)


def tables(rows, width):
    return nn.Sequential(Lookup(rows, width), nn.Linear(2 * width, 4 * width), nn.ReLU(), nn.Linear(4 * width, 10))
