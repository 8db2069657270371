"""One folder's event file, which replaces those that the run wrote there before."""

import fnmatch
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trainer.backend import files, internals

SUFFIX = os.path.splitext(files.EVENTS)[1]  # Marks our files, the only ones that a resumed run rewrites.
Event = tf.compat.v1.Event
_NEVER = 2**31 - 1


class EventFile:
    """Events are buffered until `flush`, so `write` cannot hit a disk error.

    Objects in a bucket cannot be appended to. So there the file is local, and each flush uploads the new bytes as one
    more file, which TensorBoard reads in turn.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        files.make_folder(folder)
        self._older = [os.path.join(folder, name) for name in fnmatch.filter(files.entries(folder), files.EVENTS)]
        self._spool = None if files.is_local(folder) else tempfile.TemporaryDirectory()
        self._bytes_sent = 0
        self._on_this_host = files.on_this_host()
        with self._on_this_host:
            local_folder = self._spool.name if self._spool else folder
            self.writer = tf.summary.create_file_writer(os.fsencode(local_folder), _NEVER, _NEVER, SUFFIX)
        # After a rewind, TensorBoard's Python loader forgets the later points only if each file begins with a START.
        self.write(session_log={"status": "START"})

    def take_over(self, step: int) -> dict[str, int]:
        """Copies the older files' events up to the step, removes those files, and returns each tag's last step."""
        last_steps: dict[str, int] = {}
        # A kill during this method can leave two files with the same events, so deduplicate.
        records = dict.fromkeys(record for path in self._older if step > 0 for record in _records(path))
        for record in records:
            event = _parse(record)
            if event.step <= step and _is_worth_keeping(event):
                self._write_record(record)
                last_steps |= {value.tag: event.step for value in event.summary.value}
        self.flush()
        for path in self._older:
            files.remove(path)
        return last_steps

    def write(self, **contents: Any) -> None:
        self._write_record(Event(wall_time=time.time(), **contents).SerializeToString())

    def flush(self) -> None:
        self.writer.flush()
        if self._spool is not None:
            self._send(next(Path(self._spool.name).iterdir()))

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self.writer.close()
            if self._spool is not None:
                self._spool.cleanup()

    def _write_record(self, record: bytes) -> None:
        with self._on_this_host:
            internals.write_event(self.writer, record)

    def _send(self, spooled: Path) -> None:
        with spooled.open("rb") as file:
            file.seek(self._bytes_sent)
            news = file.read()
        if not news:
            return
        name = f"{spooled.name.removesuffix(SUFFIX)}.{self._bytes_sent:012d}{SUFFIX}"
        with files.replacing(os.path.join(self._folder, name)) as scratch:
            Path(scratch).write_bytes(news)
        self._bytes_sent += len(news)


def _records(path: str) -> Iterator[bytes]:
    """Yields TFRecord payloads, framed as length (8 bytes), CRC (4), event, CRC (4). A kill can truncate the last.

    TensorFlow's readers either raise on that, or ignore every error, including a bucket's.
    """
    content = files.read(path)
    place = 0
    while place + 12 <= len(content):
        (length,) = struct.unpack_from("<Q", content, place)
        end = place + 12 + length
        if end + 4 > len(content):
            return
        yield content[place + 12 : end]
        place = end + 4


def _parse(record: bytes) -> Any:
    try:
        return Event.FromString(record)
    except DecodeError:
        return Event()


def _is_worth_keeping(event: Any) -> bool:
    """Drops headers, and hyperparameters: each start writes its own, and TensorBoard would show only the first."""
    if any(value.metadata.plugin_data.plugin_name == "hparams" for value in event.summary.value):
        return False
    return event.WhichOneof("what") not in (None, "file_version", "session_log")
