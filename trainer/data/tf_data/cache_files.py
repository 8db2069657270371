"""Fills a cache before its pipeline is read.

Left to fill as it is read, a file would stay locked after a kill, and two splits or workers could not share it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from trainer.data.tf_data import iterators, stages


def fill(dataset: tf.data.Dataset) -> None:
    for stage in stages.walk(dataset):
        path = stages.cache_file(stage)
        if path and not _is_filled(path) and not stages.is_endless(stage):
            for inner in stages.inputs(stage):
                fill(inner)
            _fill(stage, path)


def fill_split_caches(dataset: tf.data.Dataset) -> None:
    """A shuffle before a cache has one order only once the cache is full, and a split by `skip` counts on that."""
    skips = [stage for stage in stages.walk(dataset) if stages.is_a(stage, "Skip")]
    for stage in {stage for skip in skips for stage in stages.walk(skip) if stages.cache_file(stage) == ""}:
        if stages.changing_shuffles(*stages.inputs(stage)) and not stages.is_endless(stage):
            stage.reduce(0, tf.autograph.experimental.do_not_convert(lambda count, _: count + 1))


def _is_filled(path: str) -> bool:
    return tf.io.gfile.exists(path + ".index")


def _fill(stage: Any, path: str) -> None:
    can_lock = "://" not in path and os.name == "posix"
    with _alone(Path(path).parent, os.path.basename(path)) if can_lock else contextlib.nullcontext():
        if not _is_filled(path):  # Another process may have done it meanwhile.
            for _ in tqdm(iterators.one_pass(stage), f"Filling the cache {path}", delay=2, leave=False, disable=None):
                pass


@contextlib.contextmanager
def _alone(folder: Path, name: str) -> Iterator[None]:
    """Holds a lock that dies with its process. So TensorFlow's own, which does not, is that of a dead one."""
    import fcntl

    ours = folder / f"{name}.filling"
    with ours.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for other in folder.iterdir():
            if re.fullmatch(re.escape(name) + r"_\d+\.(lockfile|data-[-\w]+\.tempstate\d+)", other.name):
                other.unlink()
        yield
        ours.unlink(missing_ok=True)
