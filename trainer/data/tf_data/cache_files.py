"""Fills a pipeline's caches before the pipeline is read.

A cache file that filled lazily would stay locked after a kill, and two splits or workers could not share it.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
from tqdm import tqdm

from trainer.data.tf_data import iterators, stages


def fill(dataset: tf.data.Dataset) -> None:
    for stage in stages.walk(dataset):
        path = stages.cache_file(stage)
        if path and not _is_filled(path) and not stages.is_endless(stage):
            for inner in stages.inputs(stage):
                fill(inner)
            with _locked(path):
                if not _is_filled(path):  # Another process may have done it meanwhile.
                    _read_all(stage, f"Filling the cache {path}")


def fill_split_caches(dataset: tf.data.Dataset) -> None:
    """Fills in-memory caches between a shuffle and a `take` or `skip`. The order is fixed only once they are full."""
    cuts = [stage for stage in stages.walk(dataset) if stages.is_a(stage, "Take", "Skip")]
    for stage in {stage for cut in cuts for stage in stages.walk(cut) if stages.cache_file(stage) == ""}:
        if stages.changing_shuffles(*stages.inputs(stage)) and not stages.is_endless(stage):
            ticks = stage.map(tf.autograph.experimental.do_not_convert(lambda *_: 0)).batch(64)
            _read_all(ticks, "Filling a cache to fix its split. To try a few batches, put take() before cache()")


def _read_all(dataset: tf.data.Dataset, title: str) -> None:
    for _ in tqdm(iterators.one_pass(dataset), title, delay=2, leave=False, disable=None):
        pass


def _is_filled(path: str) -> bool:
    return tf.io.gfile.exists(path + ".index")


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Holds a `flock`, which dies with its process. Any TensorFlow lockfile found under it is stale, and removed."""
    if "://" in path or os.name != "posix":
        yield
        return
    import fcntl

    folder, name = Path(path).parent, os.path.basename(path)
    ours = folder / f"{name}.filling"
    with ours.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for other in folder.iterdir():
            if re.fullmatch(re.escape(name) + r"_\d+\.(lockfile|data-[-\w]+\.tempstate\d+)", other.name):
                other.unlink()
        yield
        ours.unlink(missing_ok=True)
