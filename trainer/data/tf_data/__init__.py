"""A `tf.data.Dataset` as a source of batches that resumes exactly.

`stages` says what a pipeline is made of. `plan`, `copying` and `stateless` make the copy that is read, whose
randomness all follows from the run's seed. `pipeline` resumes it by a replay, and `saved` by loading its iterator.
"""

import tensorflow as tf

from trainer.data.source import Source
from trainer.data.tf_data import iterators, mistakes, probe
from trainer.data.tf_data.mistakes import advice, warn_of_shuffled_inputs
from trainer.data.tf_data.pipeline import Pipeline
from trainer.data.tf_data.saved import SavedPipeline
from trainer.data.tf_data.stages import Survey

__all__ = ["advice", "open_pipeline", "warn_of_shuffled_inputs"]


def open_pipeline(
    dataset: tf.data.Dataset, name: str, seed: int, training: bool, float64: bool, keep_order: bool = False
) -> Source:
    probe.check()
    mistakes.check_batches(dataset, name)
    survey = Survey(dataset)
    if survey.runs_python and not iterators.is_local(dataset):
        raise ValueError(
            f"{name} runs Python code, as from_generator and numpy_function do, which a pod's hosts cannot call. "
            "Read files with tf.data's own ops, or return arrays or a keras.utils.PyDataset."
        )
    mistakes.check_randomness(dataset, name, training)
    source = (SavedPipeline if training else Pipeline)(survey, name, seed, training, float64)
    if keep_order and not training:
        source.change(keeps_order=True)
    return source
