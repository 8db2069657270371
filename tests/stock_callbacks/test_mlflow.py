"""`callbacks.MLflow` against a real store on disk. The module's loss at step n is 1 - n."""

import http.server
import math
import os
import shutil
import sys
import threading

import pytest
from helpers import Rate, crash, curves, fit, sgd

from callbacks import MLflow, outbox
from callbacks.mlflow_run import MLflowRun
from trainer import History, Run, TrainerWarning


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def logger(uri, request, monkeypatch):
    monkeypatch.setattr(outbox, "_FIRST_PAUSE", 0)
    return lambda **options: MLflow(request.node.name, uri, **{"timeout": 300, **options})


@pytest.fixture
def stored(logger):
    """Gives the runs of this test's experiment, oldest first, each with its curves."""
    callback = logger()  # It turns telemetry off before MLflow is imported.
    client = sys.modules["mlflow"].MlflowClient(callback.tracking_uri)

    def curve(run, name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    def stored():
        experiment = client.get_experiment_by_name(callback.experiment)
        runs = client.search_runs([experiment.experiment_id], order_by=["start_time"])
        return [(run, {name: curve(run, name) for name in run.data.metrics}) for run in runs]

    return stored


def options(steps, **more):
    return {"run_dir": "run", "optimizer": sgd(), "max_steps": steps, "log_every": 1, **more}


def losses(steps):
    return [(step, 1 - step) for step in range(1, steps + 1)]


def fail(self, items):
    raise ConnectionError("https://me:hunter2@host is down")


def test_a_killed_run_goes_on_in_the_same_mlflow_run(logger, stored):
    def module():
        made = Rate(val=[0.0])
        made.width, made.api_key = 8, "hunter2"
        return made

    crash(module(), 2, [logger()], **options(8, checkpoint_every=3))  # Before the first checkpoint.
    crash(module(), 5, [logger()], **options(8, checkpoint_every=3))
    assert [(run.info.status, points["loss"]) for run, points in stored()] == [("FAILED", losses(5))]
    fit(module(), callbacks=[logger()], **options(9, checkpoint_every=3))
    ((run, points),) = stored()
    assert points["loss"] == losses(9) and points["val_loss"] == curves("run/val")["loss"]
    assert [step for step, _ in points["steps_per_second"]] == list(range(1, 10))
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["module.width"], run.data.params["module.api_key"]) == ("8", "***")
    assert (run.data.params["trainer.max_steps"], run.data.tags["now.trainer.max_steps"]) == ("8", "9")


def test_what_a_stalled_store_never_got_is_sent_by_the_next_fit(logger, stored, monkeypatch):
    released = threading.Event()
    with monkeypatch.context() as patch, pytest.warns(TrainerWarning, match="took over 0 seconds.*run this again"):
        patch.setattr(MLflowRun, "send", lambda self, items: released.wait())
        assert fit(Rate(), callbacks=[logger(timeout=0)], **options(4)).steps[-1] == 4
    released.set()
    with pytest.warns(TrainerWarning, match="already finished"):
        fit(Rate(), callbacks=[logger()], **options(4))
    assert [(run.data.params["trainer.max_steps"], points["loss"]) for run, points in stored()] == [("4", losses(4))]


def a_run(path, step=0, is_chief=True, width=8, **more):
    os.makedirs(path, exist_ok=True)
    settings = {"trainer": {"checkpoint_every": 1}, "module": {"width": width}}
    place = {"dir": os.path.abspath(path), "is_chief": is_chief, "history": History(path, settings=settings)}
    return Run(module=Rate(), optimizer=None, writer=None, export=None, names=[], step=step, **place, **more)


def log(callback, run, *points):
    callback.on_start(run)
    for step, values in points:
        callback.on_log(run, step, values)
    callback.on_close(run, None)


def test_a_failing_store_is_a_warning_without_its_password(logger, monkeypatch):
    monkeypatch.setattr(MLflowRun, "send", fail)
    with pytest.warns(TrainerWarning, match=r"me:\*\*\*@host is down"):
        log(logger(), a_run("a"), (1, {"loss": 1}))


def test_a_write_whose_answer_is_lost_is_not_doubled(logger, stored, monkeypatch):
    client = sys.modules["mlflow"].MlflowClient
    write, answers = client.log_batch, iter([False])

    def flaky(self, run_id, metrics=(), **more):
        write(self, run_id, metrics, **more)
        if metrics and not next(answers, True):
            raise TimeoutError

    monkeypatch.setattr(client, "log_batch", flaky)
    log(logger(), a_run("a"), (1, {"loss": 0}), (2, {"loss": -1}))
    assert [(run.info.status, points) for run, points in stored()] == [("KILLED", {"loss": losses(2)})]


def test_odd_names_and_values_block_nothing(logger, stored):
    log(logger(), a_run("a"), (1, {"acc@5 (%)": 1, "../a//b/": 2, "loss": math.nan}))
    ((_, points),) = stored()
    assert math.isnan(points.pop("loss")[0][1]) and points == {"acc_5 ___": [(1, 1)], "_/a/_/b/_": [(1, 2)]}


def test_a_moved_run_goes_on_and_a_copy_or_another_start_does_not(logger, stored):
    callback = logger()
    log(callback, a_run("a"), (1, {"x": 1}))
    os.rename("a", "b")
    log(callback, a_run("b", step=1), (2, {"x": 2}))
    shutil.copytree("b", "c")
    log(callback, a_run("c", step=2), (3, {"x": 3}))
    log(callback, a_run("b", width=9), (1, {"x": 4}))
    log(callback, a_run("d", is_chief=False), (1, {"x": 5}))
    log(callback, a_run("e", is_trial=True), (1, {"x": 6}))
    assert [points["x"] for _, points in stored()] == [[(1, 1), (2, 2)], [(3, 3)], [(1, 4)]]


@pytest.fixture
def mlflow(uri, logger, monkeypatch):
    """With the store as MLflow's own choice, and no choice left over afterwards."""
    logger()
    mlflow = sys.modules["mlflow"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    return mlflow


@pytest.mark.parametrize("way", ["set_experiment", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"])
def test_the_points_go_where_mlflow_is_told(way, mlflow, logger, stored, monkeypatch):
    client = mlflow.MlflowClient()
    experiment = client.create_experiment(logger().experiment)
    if way == "set_experiment":
        mlflow.set_experiment(logger().experiment)
    else:
        monkeypatch.setenv(way, client.create_run(experiment).info.run_id if way == "MLFLOW_RUN_ID" else experiment)
    log(MLflow(), a_run("a"), (1, {"x": 1}))
    log(MLflow(), a_run("a", step=1), (2, {"x": 2}))
    assert [(run.info.status, points) for run, points in stored()] == [("KILLED", {"x": [(1, 1), (2, 2)]})]


def test_an_active_run_gets_the_whole_curve_and_stays_open_and_a_second_fit_is_its_child(mlflow, logger, stored):
    mlflow.set_experiment(logger().experiment)
    with mlflow.start_run():
        log(MLflow(), a_run("a"), (1, {"x": 1}), (2, {"x": -1}))
    with mlflow.start_run() as active:
        log(MLflow(), a_run("a", step=1), (2, {"x": 2}))
        log(MLflow(), a_run("b"), (1, {"x": 3}))
        _, (resumed, whole), (child, its_own) = stored()
    assert (resumed.info.run_id, resumed.info.status, whole) == (active.info.run_id, "RUNNING", {"x": [(1, 1), (2, 2)]})
    assert (child.data.tags["mlflow.parentRunId"], its_own) == (active.info.run_id, {"x": [(1, 3)]})


def test_a_run_goes_on_in_an_experiment_that_was_renamed(mlflow, uri, logger, stored):
    client = mlflow.MlflowClient()
    log(MLflow("old name", uri), a_run("a"), (1, {"x": 1}))
    client.rename_experiment(client.get_experiment_by_name("old name").experiment_id, logger().experiment)
    log(MLflow("old name", uri), a_run("a", step=1), (2, {"x": 2}))
    assert [points for _, points in stored()] == [{"x": [(1, 1), (2, 2)]}]
    assert client.get_experiment_by_name("old name") is None


def test_a_server_that_answers_503_is_named_within_the_fit():
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        callback = MLflow("a", f"http://me:hunter2@127.0.0.1:{server.server_port}", timeout=3)
        with pytest.warns(TrainerWarning, match="503") as caught:
            assert fit(Rate(), callbacks=[callback], **options(2)).steps[-1] == 2
        server.shutdown()
    assert not any("hunter2" in str(warning.message) for warning in caught)


def test_telemetry_is_off_unless_asked_for_and_a_missing_mlflow_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY", raising=False)
    with pytest.raises(ImportError, match="pip install mlflow-skinny"):
        MLflow()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
