"""One run in an MLflow store. All calls to MLflow are here."""

import os
import re
from typing import Any

import attrs

_KEY_TAG = "tf_trainer.key"
_LONGEST_NAME = 250


@attrs.define(kw_only=True, eq=False)
class MLflowRun:
    tracking_uri: str
    experiment: str
    experiment_id: str | None
    """If set, it overrides `experiment`."""
    given_id: str | None
    """The id of an MLflow run that the user has already opened."""
    ends_given: bool
    key: str
    """The value of a tag, by which the run is found again."""
    is_new: bool
    first_step: int
    run_dir: str
    settings: dict[str, Any]
    """Flattened, with dotted names."""
    _client: Any = attrs.field(init=False, default=None)
    _id: str | None = attrs.field(init=False, default=None)
    _last_steps: dict[str, int] = attrs.field(init=False, factory=dict)

    def send(self, items: list) -> None:
        """Each item is a point, `[step, milliseconds, values]`, or the status with which the run ends.

        A point that MLflow has already is left out, as a resumed run repeats those since its checkpoint.
        """
        try:
            if self._id is None:
                self._connect()
            self._send_points([item for item in items if not isinstance(item, str)])
            if items and isinstance(items[-1], str) and (self.ends_given or self._id != self.given_id):
                self._client.set_terminated(self._id, items[-1])
        except Exception:
            self._id = None  # Some points may have arrived, so MLflow must be asked again which it has.
            raise

    def probe(self) -> None:
        """Raises at once if the server is down. The client would report that only after minutes of retries."""
        if self.tracking_uri.startswith(("http://", "https://")):
            from mlflow.utils.credentials import get_default_host_creds
            from mlflow.utils.rest_utils import http_request

            server = get_default_host_creds(self.tracking_uri)
            http_request(server, "/api/2.0/mlflow/experiments/get", "GET", max_retries=0, params={"experiment_id": "0"})

    def _connect(self) -> None:
        import mlflow

        client = self._client = mlflow.MlflowClient(self.tracking_uri)
        given = client.get_run(self.given_id) if self.given_id else None
        earlier = None if self.is_new else self._find()
        self.is_new = False  # The server may create a run even if its reply is lost.
        tags = {_KEY_TAG: self.key, "tf_trainer.run_dir": self.run_dir}
        if given and given.data.tags.get(_KEY_TAG, self.key) == self.key:
            run = given
            for name, value in tags.items():
                client.set_tag(run.info.run_id, name, value, synchronous=True)
        elif earlier:
            run = earlier
        else:
            # Each further fit under the user's run, such as a trial of a search, is a child of it.
            tags |= {"mlflow.parentRunId": given.info.run_id} if given else {}
            experiment_id = given.info.experiment_id if given else self._experiment_id()
            run = client.create_run(experiment_id, tags=tags, run_name=os.path.basename(self.run_dir.rstrip("/")))
        client.update_run(run.info.run_id, status="RUNNING")
        self._id = run.info.run_id
        self._last_steps = {}
        for step, _, values in self._points(run):
            self._last_steps |= dict.fromkeys(values, step)
        self._send_settings(run.data)
        if earlier and earlier.info.run_id != self._id:
            self._send_points([point for point in self._points(earlier) if point[0] <= self.first_step])

    def _find(self) -> Any:
        """The newest other run with the key. Searches all experiments, as ours may have been renamed."""
        page = self._client.search_experiments()
        ids = [experiment.experiment_id for experiment in page]
        while page.token:
            page = self._client.search_experiments(page_token=page.token)
            ids += [experiment.experiment_id for experiment in page]
        batches = (ids[start : start + 100] for start in range(0, len(ids), 100))
        runs = [run for some in batches for run in self._client.search_runs(some, f"tags.`{_KEY_TAG}` = '{self.key}'")]
        others = [run for run in runs if run.info.run_id != self.given_id]
        return max(others, key=lambda run: run.info.start_time, default=None)

    def _experiment_id(self) -> str:
        if self.experiment_id:
            return self.experiment_id
        experiment = self._client.get_experiment_by_name(self.experiment)
        return experiment.experiment_id if experiment else self._client.create_experiment(self.experiment)

    def _points(self, run: Any) -> list:
        metrics = [each for name in run.data.metrics for each in self._client.get_metric_history(run.info.run_id, name)]
        return [[each.step, each.timestamp, {each.key: each.value}] for each in sorted(metrics, key=lambda m: m.step)]

    def _send_settings(self, known: Any) -> None:
        """Logs the settings. MLflow's params are immutable, so a value changed on resume becomes a `now.` tag."""
        from mlflow.entities import Param, RunTag

        params, tags = [], []
        for name, value in {_allowed(name): str(value) for name, value in self.settings.items()}.items():
            if name not in known.params:
                params.append(Param(name, value))
            elif value != known.tags.get(f"now.{name}", known.params[name]):
                tags.append(RunTag(_allowed(f"now.{name}"), value))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def _send_points(self, points: list) -> None:
        from mlflow.entities import Metric

        metrics = []
        for step, milliseconds, values in points:
            for given_name, value in values.items():
                name = _allowed(given_name)
                if step > self._last_steps.get(name, -1):
                    self._last_steps[name] = step
                    metrics.append(Metric(name, value, milliseconds, step))
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)


def _allowed(name: str) -> str:
    """Sanitises a name. MLflow rejects a whole batch over one odd character, or a name like a path traversal."""
    name = re.sub(r"[^\w./ -]", "_", name[:_LONGEST_NAME])
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in name.split("/"))
