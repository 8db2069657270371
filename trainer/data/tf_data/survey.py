"""What a pipeline is made of, as far as that bears on reading it ahead and on resuming it."""

import tensorflow as tf

from trainer.data.tf_data import stages


class Survey:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        every = list(stages.walk(dataset))
        each_pass = list(stages.walk(dataset, stop="Cache"))  # What feeds a cache runs on the first pass alone.

        self.shuffles = list(dict.fromkeys(filter(stages.has_seeds, every)))
        shuffles = (stage for stage in self.shuffles if stages.is_a(stage, "Shuffle"))
        self.buffers = {stage: int(stages.setting(stage, "buffer_size")) for stage in shuffles}
        self.generators = list(filter(stages.is_generator, each_pass))
        self.variables = _variables(each_pass)
        self.runs_python = any(map(stages.runs_python, every))
        self.hooks_reach_it = self.runs_python or bool(self.variables)
        self.hides_datasets = any(map(stages.holds_datasets, every))
        self.is_random = any(stages.reshuffles(stage) or stages.draws(stage) for stage in each_pass)
        self.repeats = any(stages.is_a(stage, "Repeat") for stage in every)
        self.mixes = any(map(stages.is_mix, every))
        self.has_finite_mix = any(stages.is_mix(stage) and not stages.is_endless(stage) for stage in every)
        is_unordered = any(stages.setting(stage, "deterministic") in ("false", False) for stage in every)
        self.is_unordered = is_unordered or dataset.options().deterministic is False

        # The Trainer's reader takes the place of a last prefetch.
        threaded = filter(stages.has_threads, stages.walk(stages.without_last_prefetch(dataset)))
        read_ahead = {stage for last in threaded for stage in stages.walk(last)}
        self.python_is_read_ahead = any(map(stages.runs_python, read_ahead))
        self.variables_read_ahead = _variables([stage for stage in each_pass if stage in read_ahead])

    @property
    def saves_its_iterator(self) -> bool:
        """Where a pass is no bound on a replay. A generator's iterator cannot be saved."""
        every = list(stages.walk(self.dataset))
        if any(map(stages.is_generator, every)):
            return False
        if self.mixes:  # After a change of its weights, a replay would lose the sources' places.
            return True
        has_memory_cache = any(stages.cache_file(stage) == "" for stage in every)  # The state would hold all of it.
        return (self.repeats or stages.is_endless(self.dataset)) and not has_memory_cache


def _variables(some_stages: list[tf.data.Dataset]) -> list[tf.Variable]:
    return [each for stage in some_stages for each in stages.variables(stage)]
