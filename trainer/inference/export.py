"""`Trainer.export` and `Run.export`: a SavedModel of each model in inference, or of the user's function."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Self

import attrs

from trainer.backend import files
from trainer.callback import Run
from trainer.checkpoints.outputs import name_within
from trainer.data import Stream
from trainer.inference import endpoints, saved_model, trained
from trainer.inference.endpoints import Endpoint, Sample
from trainer.messages import suggest
from trainer.model.built import Built

Place = Callable[[str, Callable[[str], object]], object]
"""(path, write): has `write` fill a scratch folder, and then moves that to `path`, like `Run.write_file`."""


def _replace_folder(path: str, write: Callable[[str], object]) -> None:
    with files.replacing(path) as scratch:
        write(scratch)


def refuse_other_folders(paths: Iterable[str]) -> None:
    """Raises if a path holds anything other than an earlier export."""
    for path in paths:
        names = files.entries(path)
        if os.path.isfile(path) or (names and {"saved_model.pb", "fingerprint.pb"}.isdisjoint(names)):
            what = f"holds {names[0]!r} and no SavedModel" if names else "is a file"
            raise FileExistsError(f"Cannot export to {path}, which {what}. Nothing was changed. Name a new folder.")


@attrs.frozen
class Export:
    built: Built
    call: Callable | None
    specs: list[Any] | None
    paths: dict[str, str]
    """The folder for each model's key. A lone model, and `call`, have the key ""."""

    @classmethod
    def plan(cls, built: Built, path: str, call: Callable | str | None, input_signature: Any) -> Self:
        path = path.rstrip("/") or path
        if isinstance(call, str):
            if not callable(getattr(built.module, call, None)):
                hint = suggest(call, [name for name in dir(type(built.module)) if not name.startswith("_")])
                raise ValueError(f"call={call!r} is no method of {type(built.module).__name__}. {hint}")
            call = getattr(built.module, call)
        if not (call is None or callable(call)):
            raise TypeError(f"call must be a function of the inputs, or the name of a module's method; got {call!r}.")
        specs = None if input_signature is None else endpoints.signature(input_signature)
        paths = {key: f"{path}-{key}" if key else path for key in (built.models if call is None else [""])}
        return cls(built, call, specs, paths)

    def build_layers(self) -> None:
        """Builds the model by tracing the endpoints, for when there is no data to call it on."""
        with self.built.hardware.scope():
            for key in self.paths:
                endpoint = self._endpoint(key, None)
                endpoints.trace(self.built, endpoint.function, endpoint.specs)

    def write(self, stream: Stream | None, place: Place = _replace_folder) -> None:
        """Every worker exports, as creating variables under a strategy is collective. Only the chief's copy is kept."""
        team = self.built.hardware.team
        sample = None if stream is None else Sample(stream.peek(), stream.spec)
        for key, endpoint in {key: self._endpoint(key, sample) for key in self.paths}.items():
            write = functools.partial(saved_model.write, self.built, endpoint)
            if team.is_chief:
                place(self.paths[key], write)
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    write(scratch)
        team.gather(None, "the end of an export")  # A barrier, so that the export exists when any worker returns.

    def _endpoint(self, key: str, sample: Sample | None) -> Endpoint:
        built = self.built
        function = self.call or built.models[key]
        if self.specs is not None:
            return endpoints.with_signature(built, function, self.specs, sample)
        if self.call is not None:
            return endpoints.of_function(built, function, sample)
        if built.traits.predict_call is not None:  # As for keras-hub's tasks, which take raw text or images.
            return endpoints.of_function(built, built.traits.predict_call, sample, "the model")
        return endpoints.of_model(built, built.models[key], sample)


def during_fit(built: Built, stream: Stream, run: Run, path: str, which: Any, call: Any, input_signature: Any) -> None:
    """What `Run.export` does. `which` chooses a checkpoint."""
    export = Export.plan(built, path, call, input_signature)
    if run.is_chief:  # Inside the run's directory, `write_file` already avoids overwriting the user's files.
        refuse_other_folders(each for each in map(run.path, export.paths.values()) if not name_within(run.dir, each))
    if which is None:
        export.write(stream, run.write_file)
    else:
        with trained.temporarily(built, trained.read(run.dir, which, built.module)):
            export.write(stream, run.write_file)
