"""A user's file, for the command to import."""

import dataclasses
import enum
from pathlib import Path

import keras
import numpy as np
from helpers import Mean, Net, Rate

from trainer import Callback, Module

Kind = enum.Enum("Kind", "SMALL LARGE")


@dataclasses.dataclass
class Hub:
    api_key: str = ""
    retries: int = 3


class Target(Mean):
    """Learns one number.

    Args:
        y: What the weight is drawn to.
    """

    def __init__(self, y: float = 4.0):
        super().__init__(np.float32([y]), np.float32([y / 2]))
        self.splits["test"] = np.float32([0])
        self.y = y


class Noisy(Net):
    def __init__(self, hf_token=None):
        super().__init__()
        self.hf_token = hf_token


class Everything(Rate):
    def __init__(
        self,
        size,
        hub: Hub,
        name: str = "a",
        kind: Kind = Kind.SMALL,
        folder: Path = Path("data"),
        sizes=(1, 2),
        password: int | None = None,
        activation=lambda x: x,
        table=np.zeros(3),  # noqa: B008
    ):
        super().__init__()
        self.given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}


class Store:
    def __init__(self, size: int = 1, api_key: str = "from the code"):
        self.size, self.api_key = size, api_key


class Holder(Rate):
    def __init__(self, value=None, name: str = "a", label="a", augment=True, store: Store | None = None):
        super().__init__()
        self.value, self.name, self.label, self.augment, self.store = value, name, label, augment, store


class Served(Module):
    """The model is w * x."""

    def build(self):
        return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    def loss(self, batch, training):
        return (self.model(batch[0]) - batch[1]) ** 2

    def data(self, split):
        x, y = {"train": ([1], [4]), "val": ([1], [2]), "test": (range(5), range(5))}[split]
        return np.float32(x)[:, None], np.float32(y)[:, None]


class Note(Callback):
    def __init__(self, folder: Path, text="hello"):
        self.folder, self.text = folder, text


class Broken(Rate):
    def loss(self, batch, training):
        raise ValueError("a fault of the user's")


class Refused(Rate):
    def __init__(self, api_key=""):
        super().__init__()
        self.api_key, self._address = api_key, "db://me:swordfish@host"

    def data(self, split):
        raise ConnectionError(f"{self.api_key} is not accepted by {self._address}")


def halved(y: float = 4.0):
    return Target(y / 2)


def falling(step):
    return 1 / (step + 1)


def nothing(step):
    step.apply([0 * gradient for gradient in step.gradients()])
