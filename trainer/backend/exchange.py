"""An all-gather of short byte strings between the hosts.

`strategy.gather` would retrace at each call, and go through the GPUs.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent import futures

import numpy as np
import tensorflow as tf

_CHUNK = 512  # Bytes per worker in each collective, whose shape is fixed. A longer text takes several.
_KEY = 0x7EA0_0000  # The collective's group and instance key, outside the range that tf.distribute uses.


def all_gather(text: bytes, workers: int, timeout: float = 0) -> futures.Future[list[bytes]]:
    """Gathers every worker's text, which must hold no NUL. `timeout=0` is none; expiry breaks later collectives.

    It runs on a thread, because Python cannot handle a signal while its main thread waits in an op.
    """
    texts: futures.Future[list[bytes]] = futures.Future()
    _requests().put((texts, lambda: _in_chunks(text, workers, timeout)))
    return texts


@functools.cache
def _requests() -> queue.SimpleQueue[tuple[futures.Future, Callable]]:
    """The queue of one daemon thread. An executor's thread, stuck in an op, would keep the process from exiting."""
    requests: queue.SimpleQueue[tuple[futures.Future, Callable]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            result, function = requests.get()
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=serve, name="all-gather", daemon=True).start()
    return requests


def _in_chunks(ours: bytes, workers: int, timeout: float) -> list[bytes]:
    """All-gathers chunk by chunk until every text has ended. NUL bytes pad a text and mark its end."""
    texts = [b""] * workers
    while not all(text.endswith(b"\0") for text in texts):
        sent = len(texts[0])
        chunk = ours[sent : sent + _CHUNK].ljust(_CHUNK, b"\0")
        with tf.device("CPU:0"):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=np.frombuffer(chunk, np.int32)[None],
                group_size=workers,
                group_key=_KEY,
                instance_key=_KEY,
                ordering_token=[],
                timeout_seconds=timeout,
            )
        texts = [text + row.tobytes() for text, row in zip(texts, rows.numpy(), strict=True)]
    return [text.rstrip(b"\0") for text in texts]
