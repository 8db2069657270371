"""Restores the order of a file list to what it was in the run being resumed.

`image_dataset_from_directory` and many scripts shuffle their paths before making a dataset of them. If no seed is set
by then, the order differs in each process.
"""

import os
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data.stream import checksum
from trainer.data.tf_data import stages

_FILE_OPS = {"ReadFile", "TFRecordDataset", "TFRecordDatasetV2", "TextLineDataset", "FixedLengthRecordDatasetV2"}


class FileOrder:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        every = list(stages.walk(dataset))
        lists = [tensor for tensor in stages.slices(dataset) if tensor.dtype == tf.string and tensor.shape.rank == 1]
        reads_files = any(stages.ops(stage) & _FILE_OPS or stages.runs_python(stage) for stage in every)
        self.names: int | None = None
        """A checksum of the files' base names, independent of their order and folder."""
        self.paths: int | None = None
        """A checksum of their full paths."""
        self.state: dict[str, Any] | None = None
        if not (reads_files and lists):
            return
        columns = [tensor.numpy() for tensor in lists]
        paths = sorted(path for column in columns for path in column)
        self.paths = checksum(np.array(paths, object))
        self.names = checksum(np.array(sorted(map(os.path.basename, paths)), object))
        rows = list(zip(*(column for column in columns if len(column) == len(columns[0])), strict=True))
        self._sorting = np.array(sorted(range(len(rows)), key=rows.__getitem__))  # The first list may be of labels.
        self.is_sorted = bool((np.diff(self._sorting) > 0).all())
        if len({len(tensor) for tensor in lists}) == 1:
            self.state = {"names": self.names, "ranks": np.argsort(self._sorting).astype(np.int32)}

    def follow(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        """Adopts the saved order if it is a different order of the same files, and returns the permutation to apply."""
        ours = self.state
        if not (ours and saved) or ours["names"] != saved["names"] or np.array_equal(ours["ranks"], saved["ranks"]):
            return None
        self.state = saved
        return self._sorting[np.asarray(saved["ranks"])]
