"""Whatever `Module.data` returns, as a stream of batches that can be resumed.

Dense arrays become `Examples`. All else becomes a `Source`, and `Batches` makes a stream of that.
"""

from trainer.data.mistakes import advice
from trainer.data.opening import open_stream
from trainer.data.sharded import Shard, Sharded
from trainer.data.stream import Form, OpenBatch, Page, Stream

__all__ = ["Form", "OpenBatch", "Page", "Shard", "Sharded", "Stream", "advice", "open_stream"]
