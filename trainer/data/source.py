"""The input protocol. A source is an iterator over this host's batches, pass after pass.

A new kind of input is a subclass of `Source` that defines `read`, and a branch in `data/opening.py`. That alone
resumes, by reading the present pass again. With `get_state` and `set_state` it resumes without reading.
"""

import abc
import collections
import contextlib
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow as tf

from trainer.backend import seeds


class Place(NamedTuple):
    """How far a source has been read. A run resumes by the count of examples, so its batch size may change."""

    passes: int
    position: int  # Batches since the start of this pass.
    examples: int = 0  # Rows in those batches.


START = Place(0, 0, 0)


class OwnRows(NamedTuple):
    """What `read` may yield for indexable examples: this host's rows of a global batch."""

    batch: Any
    indices: np.ndarray
    """Empty where the global batch is too short to reach this host; `batch` is then padding."""
    rows: int
    """The size of the global batch."""


@attrs.define(eq=False)
class Batch:
    place: Place
    leaves: list[Any]
    ends_pass: bool | None
    """None until the source has been asked for the next one."""
    rows: int = 0
    """The examples by which this batch advances the place."""
    own_rows: int = 0
    """The real rows in `leaves`. If 0, the leaves are padding."""
    state: Any = None
    """The source's state just after this batch."""
    indices: np.ndarray | None = None
    """The index of each row, where examples have one."""

    @property
    def end(self) -> Place:
        passes, position, examples = self.place
        return Place(passes, position + 1, examples + self.rows)


@attrs.frozen(kw_only=True)
class Description:
    """Facts about the data for the checks. All are optional, and the costly ones are functions."""

    caveats: list[str] = attrs.Factory(list)
    """Why a resumed run would not see the very same batches."""
    identity: dict[str, Any] = attrs.Factory(dict)
    """Settings that must not change if a saved place is to stay valid."""
    checksum: Callable[[], int | None] = lambda: None
    """A checksum of all the data, if that needs no full pass."""
    fingerprint: Callable[[], int | None] = lambda: None
    """A checksum that workers share if they draw the same examples, for when their batches cannot be compared."""
    first_rows: Callable[[], list[np.ndarray]] = list
    """The first few rows of each array, before any shuffling."""


class Source(abc.ABC):
    """Base class of inputs. Methods run on the prefetch thread, inside `own_rngs`, unless they say otherwise."""

    spec: Any = None
    """The shapes and types of a batch. If None, they are inferred from the first batch."""
    batch_size: int | None = None
    length: int | None = None
    """Batches in a pass, where known."""
    endless = False
    max_prefetch: int | None = 2
    """Most batches to read past a hook. None for no limit, where no hook can change the data."""
    varies = True
    """Whether one pass may differ from another."""
    noisy = False
    """Whether two readers that draw the same examples may still see different values."""
    usual_rows: int | None = None
    """This host's rows in a full batch, where the first batch to be read may be a short one."""
    uses_batch_size = False
    """Whether the Trainer's `batch_size` makes the batches."""
    device: str | None = None
    """The pod host on which the source must be read, if any."""

    snapshot: Callable[[Sequence[Batch], Place], Any] | None = None
    """In place of `get_state`, for a state that is too costly to take with each batch.

    Called at a checkpoint with the prefetched batches and the place after them. Returns a state that resumes at the
    first of those batches, or None if no snapshot is possible now, in which case the previous one is kept.
    """

    skip_pass: Callable[[int], None] | None = None
    """Replays the side effects of starting a pass. A resume calls it, after `begin_pass`, for each finished pass."""

    def __init__(self, name: str, seed: int, training: bool) -> None:
        self.name = name
        self.training = training
        self.rng = seeds.SplitRng()
        self.warnings: collections.deque[str] = collections.deque()
        """Queued for the training thread to emit, as its stack has the user's line."""
        self._seed = seed

    @abc.abstractmethod
    def read(self, start: Place) -> Generator[Any, None, None]:
        """The rest of a pass, from its start or from where `set_state` went.

        A batch is a structure of tensors, or the flat list of them if there is a `spec`.
        """

    def get_state(self) -> Any:
        """Called after each batch, so it must be cheap."""
        return None

    def set_state(self, place: Place, state: Any) -> Place | None:
        """Seeks to `place`, or somewhere before it, without reading. Returns the new place, or None if unmoved.

        At most the first batch has been read by then. The stream reads on to `place`, and counts examples as it does.
        """
        return Place(place.passes, 0, 0) if place.passes else None

    def should_check_last_batch(self, before: Place, place: Place) -> bool:
        """Whether a resume at `place` should reread the previous batch, at `before`, to check that it is unchanged."""
        return before.passes == place.passes

    def describe(self) -> Description:
        """Called on the training thread."""
        return Description()

    def begin_pass(self, number: int) -> None:  # noqa: B027
        """Called on the training thread before the pass is read. A resumed run may skip pass numbers."""

    def end_pass(self, number: int) -> None:  # noqa: B027
        """On the training thread, once the last step of that pass has run."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """On the training thread, around hooks, once the reader is idle."""
        return contextlib.nullcontext()

    def own_rngs(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the global RNGs hold this split's state."""
        return self.rng.swapped_in()

    def close(self) -> None:  # noqa: B027
        """Called once. It may block: the training thread waits only briefly for it."""

    def seeds_for(self, *keys: int) -> tuple[int, ...]:
        """Seed keys derived from the run's seed and `keys`, different for each split."""
        if self.training:
            return self._seed, *keys
        return self._seed, *keys, zlib.crc32(self.name.encode())

    def reseed(self, *keys: int) -> None:
        """Makes the draws from `np.random` and `random` that follow depend on these keys alone."""
        self.rng.activate()
        seeds.reseed(*self.seeds_for(*keys))


def with_rows(leaf: Any, rows: int | None = None) -> tf.TypeSpec:
    """The spec of a tensor or of a spec, with another number of rows. A scalar stays one."""
    spec = leaf if isinstance(leaf, tf.TypeSpec) else tf.type_spec_from_value(leaf)
    if not spec.shape.rank:
        return spec
    shape = [rows, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, spec.dtype)
    return tf.TensorSpec(shape, spec.dtype)
