"""Brings a list of files back into the order that a stopped run had.

`image_dataset_from_directory` and many scripts shuffle their paths before they make a dataset of them. Made before any
seed is set, that list is in another order in each process.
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
        self.state: dict[str, Any] | None = None
        if reads_files and len({len(tensor) for tensor in lists}) == 1:
            paths = lists[0].numpy()
            self._sorting = np.argsort(paths, kind="stable")
            names = checksum(np.array([os.path.basename(path) for path in paths[self._sorting]], object))
            self.state = {"names": names, "ranks": np.argsort(self._sorting).astype(np.int32)}

    def follow(self, saved: dict[str, Any] | None) -> np.ndarray | None:
        """Takes the saved order, if that is another order of the same files, and returns the row numbers for it."""
        ours = self.state
        if not (ours and saved) or ours["names"] != saved["names"] or np.array_equal(ours["ranks"], saved["ranks"]):
            return None
        self.state = saved
        return self._sorting[np.asarray(saved["ranks"])]
