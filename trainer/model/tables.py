"""Chooses the embedding tables that get sparse updates, so that a step's cost does not grow with the table."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras

from trainer.model.optimizer_templates import ELEMENTWISE

_LARGE = 1 << 17  # Elements. Below this, sorting the ids costs more than a dense update.
_SLOW = 1 << 22  # Elements. Above this, a dense update takes much of a step's time.


class Tables(NamedTuple):
    """The sets hold the ids of the tables' variables."""

    exact: set[int]
    """Tables whose sparse update equals the dense one, as the optimizer leaves rows with no gradient unchanged."""
    lazy: set[int]
    """Tables under `lazy_embeddings`: momentum and weight decay skip the rows that were not looked up."""
    shared: set[int]
    """Tables that several optimizers train, each on different rows, so their gradients are dense."""
    slow: list[str]
    """The paths of large tables that `lazy_embeddings` would speed up."""
    outweigh_the_rest: bool = False
    """Whether a dense update of the `sliced` ones would be most of a step's cost."""

    @property
    def sliced(self) -> set[int]:
        """The tables whose gradient may be sparse."""
        return (self.exact | self.lazy) - self.shared


def is_plain(layer: keras.Layer) -> bool:
    """Whether the layer uses `Embedding.call` itself. An override may hash its ids first."""
    return type(layer).call is keras.layers.Embedding.call


def table_of(layer: keras.Layer) -> keras.Variable | None:
    """The weight of an `Embedding` that does a plain lookup, or None."""
    if not is_plain(layer) or not layer.built or layer.lora_enabled or layer.quantization_mode:
        return None
    return layer.embeddings


def is_large(table: keras.Variable) -> bool:
    return table.shape.num_elements() >= _LARGE


def find(
    layers: Iterable[keras.Layer], trained: Sequence[tuple[keras.Optimizer, keras.Variable]], lazy: bool
) -> Tables:
    """`trained` pairs each weight with its optimizer, once for each optimizer that trains it."""
    every_table = {id(table_of(layer)) for layer in layers}
    trainers = collections.Counter(id(variable) for _, variable in trained)
    tables = Tables(set(), set(), {key for key in every_table if trainers[key] > 1}, [])
    for optimizer, variable in trained:
        if id(variable) not in every_table or variable.constraint or variable.regularizer:
            continue
        if _leaves_unread_rows(optimizer):
            if is_large(variable) and id(variable) not in tables.shared:
                tables.exact.add(id(variable))
        elif lazy:
            _check_can_be_lazy(optimizer)
            tables.lazy.add(id(variable))
        elif variable.shape.num_elements() >= _SLOW and _can_be_lazy(optimizer):
            tables.slow.append(variable.path)
    sizes = {id(variable): variable.shape.num_elements() for _, variable in trained}
    by_row = sum(sizes[key] for key in tables.sliced)
    return tables._replace(outweigh_the_rest=by_row >= max(_SLOW, 0.9 * sum(sizes.values())))


def _leaves_unread_rows(optimizer: Any) -> bool:
    if optimizer.weight_decay or optimizer.use_ema:
        return False
    return type(optimizer) is keras.optimizers.Adagrad or (
        type(optimizer) is keras.optimizers.SGD and not optimizer.momentum
    )


def _can_be_lazy(optimizer: Any) -> bool:
    return type(optimizer) in ELEMENTWISE and not optimizer.use_ema


def _check_can_be_lazy(optimizer: Any) -> None:
    if not _can_be_lazy(optimizer):
        reason = "use_ema averages every row" if optimizer.use_ema else f"{type(optimizer).__name__} may need them all"
        raise ValueError(
            f"lazy_embeddings updates some rows of a table, but {reason}. Leave it out, or give the tables another "
            f"optimizer with a MultiOptimizer: {', '.join(kind.__name__ for kind in ELEMENTWISE)}."
        )
