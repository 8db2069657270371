"""A callback that sends a run's settings and points to MLflow."""

import importlib
import json
import os
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

import attrs
import tensorflow as tf

from callbacks.mlflow_run import MLflowRun
from callbacks.outbox import Outbox
from trainer import Callback, History, Run, TrainerWarning

_FILE = "mlflow.json"


@attrs.define(eq=False, slots=False)
class MLflow(Callback):
    """Sends the settings and the points to MLflow, from a thread. A resumed run goes on in the same MLflow run.

    Example: `MLflow("digits", "sqlite:///mlflow.db")`
    """

    experiment: str | None = None
    """If not given, the one that is set in MLflow or its environment, or else the name of the Module's class."""
    tracking_uri: str | None = attrs.field(default=None, repr=False)
    """If not given, MLflow's own choice, such as MLFLOW_TRACKING_URI."""
    timeout: float = attrs.field(default=30, kw_only=True, converter=float, validator=attrs.validators.ge(0))
    """The most seconds that the end of a `fit` waits for MLflow."""
    _outbox: Outbox | None = attrs.field(init=False, repr=False, default=None)
    _unsent_before: list = attrs.field(init=False, repr=False, factory=list)
    _has_ended: bool = attrs.field(init=False, repr=False, default=False)
    _has_warned: bool = attrs.field(init=False, repr=False, default=False)

    def __attrs_post_init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Before the import, which would start it.
        try:
            importlib.import_module("mlflow")
        except ImportError as error:
            raise ImportError(
                "callbacks.MLflow needs MLflow. Install it: pip install mlflow-skinny sqlalchemy alembic"
            ) from error

    def on_start(self, run: Run) -> None:
        unsent, self._unsent_before = self._unsent_before, []
        self._has_ended = self._has_warned = False
        if run.is_trial or not run.is_chief:
            return
        target = self._target(run)
        self._outbox = Outbox(target.send, unsent, target.probe, patience=min(5, self.timeout / 2))

    def _target(self, run: Run) -> MLflowRun:
        """Runs on the training thread, as MLflow's active run is thread-local."""
        mlflow = importlib.import_module("mlflow")
        uri = self.tracking_uri or mlflow.get_tracking_uri()
        active = mlflow.active_run() if uri == mlflow.get_tracking_uri() else None
        key, is_new = _key(run)
        return MLflowRun(
            tracking_uri=uri,
            experiment=self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or type(run.module).__name__,
            experiment_id=None if self.experiment else os.environ.get("MLFLOW_EXPERIMENT_ID"),  # Or set_experiment.
            given_id=active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID"),
            ends_given=active is None,
            key=key,
            is_new=is_new,
            first_step=run.step,
            run_dir=run.dir,
            settings=(History.load(run.dir) if run.already_finished else run.history).flat_settings,
        )

    def on_log(self, run: Run, step: int, values: dict[str, float]) -> None:
        if self._outbox is None:
            return
        self._outbox.put([step, int(time.time() * 1000), values])
        failure = self._outbox.lasting_failure
        if failure and not self._has_warned:
            self._has_warned = True
            _warn(f"MLflow cannot be written to: {failure!r}. Training goes on, and the points wait.")

    def on_end(self, run: Run) -> None:
        self._has_ended = True

    def on_close(self, run: Run, error: BaseException | None) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is None:
            return
        if isinstance(error, Exception):
            outbox.put("FAILED")
        else:
            outbox.put("FINISHED" if self._has_ended else "KILLED")
        if outbox.close(self.timeout):
            return
        cause = repr(outbox.lasting_failure) if outbox.lasting_failure else f"it took over {self.timeout:g} seconds"
        advice = ""
        if run.settings["trainer"]["checkpoint_every"] is not None:
            advice = " The rest is in the checkpoint: run this again, with the same run_dir, to send it."
        _warn(f"MLflow has not got all of this run: {cause}.{advice}")

    def get_state(self) -> dict[str, Any]:
        """Saves the unsent points, as a resumed run logs again only those after its checkpoint."""
        unsent = self._outbox.waiting() if self._outbox else self._unsent_before
        return {"unsent": json.dumps(unsent)} if unsent else {}

    def set_state(self, state: dict[str, Any]) -> None:
        self._unsent_before = json.loads(state["unsent"])


def _warn(message: str) -> None:
    warnings.warn(message, TrainerWarning, stacklevel=2)


def _key(run: Run) -> tuple[str, bool]:
    """The MLflow run's lookup key, and whether it is new. Kept in a file, as a kill may precede any checkpoint."""
    record = _record(run.path(_FILE))
    starts_differently = run.step == 0 and record.get("settings") != _comparable(run.settings)
    first_dir = record.get("dir", run.dir)
    is_elsewhere = os.path.realpath(first_dir) != os.path.realpath(run.dir)
    original = os.path.join(first_dir, os.path.basename(run.path(_FILE)))
    is_a_copy = is_elsewhere and _record(original).get("key") == record["key"]  # A move leaves no original.
    is_new = not record or starts_differently or (is_a_copy and not run.already_finished)
    key = uuid.uuid4().hex if is_new else record["key"]
    if is_new or not is_a_copy:
        text = json.dumps({"key": key, "dir": run.dir, "settings": _comparable(run.settings)})
        run.write_file(_FILE, lambda path: Path(path).write_text(text))
    return key, is_new


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, without those that do not affect the logged values."""
    return settings | {"trainer": settings["trainer"] | {"run_dir": None, "callbacks": None, "progress": None}}


def _record(path: str) -> dict[str, Any]:
    try:
        with tf.io.gfile.GFile(os.fsencode(path)) as file:
            record = json.loads(file.read())
    except (tf.errors.OpError, ValueError):
        return {}
    return record if isinstance(record, dict) and record.keys() == {"key", "dir", "settings"} else {}
