"""Fits the tf.data sources to the input protocol, until they follow it themselves."""

from typing import Any

from trainer.data import iterators
from trainer.data.mistakes import check_dataset
from trainer.data.pipelines import Pipeline
from trainer.data.saved_pipelines import SavedPipeline
from trainer.data.source import Description, Source
from trainer.data.survey import Survey


class _Ported:
    lead = None

    @property
    def max_prefetch(self: Any) -> Any:
        return self.lead

    def get_state(self) -> Any:
        return None

    def set_state(self: Any, place: Any, state: Any) -> Any:
        start = self.seek(place, state)
        return start._replace(examples=state.get("examples", 0)) if start and start.position else start

    def paused(self: Any) -> Any:
        return self.held()

    def describe(self: Any) -> Description:
        return Description(
            caveats=self.caveats(), checksum=self.contents, fingerprint=self.fingerprint, first_rows=self.first_rows
        )


class _Replayed(_Ported, Pipeline):  # type: ignore[misc]
    pass


class _Saved(_Ported, SavedPipeline):  # type: ignore[misc]
    @property
    def snapshot(self) -> Any:  # type: ignore[override]
        return self._take if self.saves else None

    def _take(self, prefetched: Any, end: Any) -> Any:
        if not self.save(prefetched, end):
            return None
        return SavedPipeline.get_state(self, prefetched[0].place if prefetched else end)


def open_pipeline(data: Any, name: str, seed: int, training: bool, float64: bool) -> Source:
    check_dataset(data, name, training)
    survey = Survey(data)
    if survey.python_tokens and not iterators.is_local(data):
        raise ValueError(
            f"{name} runs Python code, as from_generator and numpy_function do, which a pod's hosts cannot call. "
            "Read files with tf.data's own ops, or return arrays or a keras.utils.PyDataset."
        )
    kind = _Saved if training and survey.wants_its_iterator_saved else _Replayed
    return kind(survey, name, seed, training, float64)
