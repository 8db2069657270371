"""Whatever `Module.data` returns, as a stream of batches that can be resumed.

Arrays on one host become `Examples`. All else becomes a `Source`, and `Batches` makes a stream of that.
"""

from trainer.data.opening import open_stream
from trainer.data.sharded import Shard, Sharded
from trainer.data.stream import Form, OpenBatch, OtherData, Page, Stream
from trainer.data.tf_data import advice

__all__ = ["Form", "OpenBatch", "OtherData", "Page", "Shard", "Sharded", "Stream", "advice", "open_stream"]
