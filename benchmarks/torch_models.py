"""The models of models.py in PyTorch, with inputs and outputs in the same layout, and much the same first weights."""

import models
import torch
from torch import nn
from torch.nn.functional import relu


def like(keras_model):
    return initialized(_TWINS[keras_model]())


def initialized(model):
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            nn.init.uniform_(layer.weight, -0.05, 0.05)
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if isinstance(layer, nn.MultiheadAttention):
            for projection in layer.in_proj_weight.chunk(3):  # Keras has a matrix for each.
                nn.init.xavier_uniform_(projection)
        if isinstance(layer, nn.LayerNorm | nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eps = 1e-3
    return model.to(memory_format=torch.channels_last)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _channels_first():
    return Apply(lambda images: images.permute(0, 3, 1, 2))


def _last_step():
    return Apply(lambda result: result[0][:, -1])


def _transformer():
    blocks = [nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, 128), *blocks, Apply(lambda x: x.mean(1)), nn.Linear(128, 10))


def _convolutions():
    layers = [_channels_first()]
    for before, after in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 10))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = (nn.Embedding(rows, 32, sparse=True) for rows in (models.USERS, models.ITEMS))
        self.head = nn.Linear(64, 10)

    def forward(self, ids):
        return self.head(torch.cat([self.users(ids[:, 0]), self.items(ids[:, 1])], 1))


class DecoderBlock(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(64, 4, 256, 0.1, "gelu", batch_first=True, norm_first=True)
        self.dropout = nn.Identity()  # The one inside the feed-forward part, which the Keras model lacks.
        self.mask = nn.Transformer.generate_square_subsequent_mask(32)

    def forward(self, x):
        return super().forward(x, self.mask, is_causal=True)


def _decoder():
    return nn.Sequential(nn.Embedding(4000, 64), DecoderBlock(), DecoderBlock(), nn.LayerNorm(64), nn.Linear(64, 4000))


def normalized(before, after, size, stride):
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.first, self.second = normalized(before, after, 3, stride), normalized(after, after, 3, 1)
        self.around = nn.Identity() if stride == 1 else normalized(before, after, 1, stride)

    def forward(self, x):
        return relu(self.second(relu(self.first(x))) + self.around(x))


def _resnet():
    stem = [_channels_first(), normalized(3, 16, 3, 1), nn.ReLU()]
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    return nn.Sequential(*stem, *blocks, Apply(lambda x: x.mean((2, 3))), nn.Linear(64, 10))


def _tabular():
    layers = []
    for before in (40, 128, 128, 128):
        layers += [nn.Linear(before, 128), nn.BatchNorm1d(128), nn.SiLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(128, 10))


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20_000, 64), nn.Linear(128, 10)
        self.filters = nn.ModuleList(nn.Conv1d(64, 64, size) for size in (3, 5))

    def forward(self, tokens):
        x = self.table(tokens).transpose(1, 2)
        return self.head(torch.cat([relu(each(x)).amax(2) for each in self.filters], 1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(_channels_first(), nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        separable = [nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False), nn.Conv2d(16, 32, 1), nn.ReLU()]
        self.below = nn.Sequential(nn.MaxPool2d(2), *separable, nn.ConvTranspose2d(32, 16, 2, 2), nn.ReLU())
        self.head = nn.Sequential(nn.Conv2d(32, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 1))

    def forward(self, images):
        top = self.top(images)
        return self.head(torch.cat([top, self.below(top)], 1)).permute(0, 2, 3, 1)


_TWINS = {
    models.mlp: lambda: nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
    models.gru: lambda: nn.Sequential(nn.GRU(1, 32, 2, batch_first=True), _last_step(), nn.Linear(32, 10)),
    models.transformer: _transformer,
    models.convolutions: _convolutions,
    models.tables: Tables,
    models.lstm: lambda: nn.Sequential(nn.LSTM(8, 64, batch_first=True), _last_step(), nn.Linear(64, 10)),
    models.decoder: _decoder,
    models.resnet: _resnet,
    models.tabular: _tabular,
    models.text_cnn: TextCNN,
    models.u_net: UNet,
}
