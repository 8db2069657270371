"""Small inputs, and a way to read a stream with no model."""

import keras
import numpy as np
import tensorflow as tf

Dataset = tf.data.Dataset


def read(stream, count):
    """Each batch as a list, with "end" added to the last of a pass."""
    batches = []
    while len(batches) < count:
        page = stream.take(count - len(batches))
        for index in range(page.start, page.start + page.count):
            (leaf,) = tf.nest.flatten(page.form.batch(page.tensors, index))
            batches.append(leaf.numpy().tolist())
        if page.ends_pass:
            batches[-1].append("end")
    return batches


def generated(function, dtype=tf.int64):
    return Dataset.from_generator(function, output_signature=tf.TensorSpec([], dtype))


def drawn():
    return generated(lambda: (np.random.randint(1000) for _ in range(7)))


class Drawing(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.ids = np.arange(4)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.ids[index : index + 1] + (np.random.randint(1000) if self.workers == 1 else 0)

    def on_epoch_end(self):
        np.random.shuffle(self.ids)


class Items:
    """Has `__len__` and `__getitem__`, and nothing else."""

    def __init__(self, count, load):
        self.count, self.load = count, load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def in_batches(size, *arrays):
    for start in range(0, len(arrays[0]), size):
        yield tuple(array[start : start + size] for array in arrays)


def examples_of(batches):
    """What `read` gave, with no regard to where one batch ends and the next begins."""
    return [each for batch in batches for each in batch]
