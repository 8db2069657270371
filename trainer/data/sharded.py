"""Input of which each worker reads only its own part."""

from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Shard:
    """The part that one host reads: number `index` of `count`."""

    index: int
    count: int

    def rows(self, size: int) -> slice:
        """This shard's slice of a batch of `size` rows."""
        return slice(size * self.index // self.count, size * (self.index + 1) // self.count)


@attrs.frozen
class Sharded:
    """What `data` returns so that each worker, or each host of a TPU pod, reads only its own part.

    `function(shard)` returns data of any kind, and the global batch is the shards' batches, one after another.

    Example: `Sharded(lambda shard: TFRecordDataset(files[shard.index :: shard.count]).batch(256 // shard.count))`
    """

    function: Callable[[Shard], Any] = attrs.field(validator=attrs.validators.is_callable())
