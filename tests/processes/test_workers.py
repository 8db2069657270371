"""Real workers, which talk over loopback. tests/network/ has hosts with addresses of their own."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from forks import TESTS, Process, finish, free_addresses, run_cluster, start_worker, wait_until
from stand_ins import cases

from trainer.backend.workers import is_listening

pytestmark = pytest.mark.slow
JOB = TESTS / "processes/job.py"


def result(name, worker=0):
    return json.loads(Path(f"{name}.{worker}.json").read_text())


def newest_step(directory):
    return int(max(os.listdir(f"{directory}/checkpoints")).removeprefix("step-"))


TOLD_TO_BOTH = {
    "more_batches": r"worker 0 has \S*8.*worker 1 has \S*10",
    "more_batches_unforeseen": "different batches .worker 1",
    "more_validation_batches": "different batches .worker 1",
    "validation_on_one": "worker 1",
    "other_rows": "worker 1.*Sharded",
    "sharded_by_hand": "worker 1.*Sharded",
    "other_settings": "differ in accumulate: worker 0 has 1, and worker 1 has 2",
    "other_model": "differ in .*worker 1",
    "more_layers": "differ in a variable.*worker 1",
    "other_callbacks": "out of step.*worker 1.*same arguments and callbacks",
    "the_chief_evaluates_alone": "out of step.*worker 1",
}


def test_two_workers_equal_one_cpu_and_no_mismatch_hangs():
    addresses, script = free_addresses(2), TESTS / "processes/team_job.py"
    with start_worker(0, addresses, script) as first, start_worker(1, addresses, script) as second:
        is_over = lambda: len(list(Path().glob("outcomes.*"))) == 2 or first.returncode or second.returncode  # noqa: E731
        wait_until(is_over, 600, lambda: first.output + second.output)
    assert first.returncode in (None, -signal.SIGKILL), first.output
    chief, other = result("outcomes", 0), result("outcomes", 1)

    for case in cases.FOR_WORKERS:
        assert chief[case.__name__] == other[case.__name__]
        cases.assert_as_on_one_cpu(case, chief[case.__name__])
    assert chief["values_of_any_length"] == [["", "é" * length] for length in (0, 80, 1000)]
    assert chief["one_seed_and_directory"] == other["one_seed_and_directory"]
    assert os.path.isdir(chief["one_seed_and_directory"][0])
    assert chief["the_chief_decides"] == other["the_chief_decides"] == 1 + 0.5 + 0.5
    for name, pattern in TOLD_TO_BOTH.items():
        assert re.search(pattern, str(chief[name])) and re.search(pattern, str(other[name])), (name, chief[name])
    assert other["a_hook_fails_on_one"].startswith("ZeroDivisionError")
    assert "failed (worker 1) with 'ZeroDivisionError" in chief["a_hook_fails_on_one"]
    assert "failed (worker 1) with 'MemoryError: No room." in chief["one_fails_while_the_other_is_in_a_step"]
    assert "The others mostly wait for worker 1, which is slow in its hooks" in first.output
    assert "retracing" not in first.output + second.output


def test_a_worker_is_killed_and_then_one_gets_sigterm_and_the_run_ends_as_if_unbroken():
    outputs, codes = run_cluster(2, JOB, "run", f"signal_at=(8, {signal.SIGKILL:d})")
    assert codes == [138, -signal.SIGKILL], outputs
    assert re.search(r"WorkerLost: Another worker died.*worker 1 at 127\.0\.0\.1", outputs[0]), outputs[0]

    outputs, codes = run_cluster(2, JOB, "run", f"signal_at=(13, {signal.SIGTERM:d})")
    assert codes == [-signal.SIGTERM] * 2, outputs
    assert newest_step("run") == 13

    master, worker = free_addresses(2)  # As Kubeflow writes a Master, a Worker and an Evaluator.
    jobs = {"worker": [worker], "master": [master], "evaluator": ["127.0.0.1:1"]}
    configs = [json.dumps({"cluster": jobs, "task": {"type": role, "index": 0}}) for role in ("master", "worker")]
    outputs, codes = finish([Process(JOB, "run,unbroken", environment={"TF_CONFIG": config}) for config in configs])
    assert codes == [0, 0], outputs
    assert result("run") == result("unbroken") == result("run", 1)
    assert [output.count("on 2 CPUs on 2 workers") for output in outputs] == [2, 0]  # Only the chief speaks.
    assert len(os.listdir("unbroken/train")) == 1


def run_slurm_step(*arguments):
    """Two tasks with Slurm's variables, and none of its commands."""
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "n1", "STEP_TASKS_PER_NODE": 2}
    step = {f"SLURM_{name}": str(value) for name, value in step.items()} | {"PATH": os.getcwd()}
    return finish([Process(*arguments, environment=step | {"SLURM_PROCID": task}) for task in "01"], 120)


def test_the_tasks_of_a_slurm_step_join_though_the_script_made_a_dataset_and_an_optimizer():
    outputs, codes = run_slurm_step(JOB, "run", "early_dataset=True", "max_epochs=1")
    assert codes == [0, 0] and "on 2 CPUs on 2 workers" in outputs[0], outputs
    assert result("run") == result("run", 1)


@pytest.mark.parametrize("launcher", [[], ["-m", "trainer"]])
def test_a_keras_script_with_a_strategy_of_its_own_spans_a_slurm_step(launcher):
    Path("train.py").write_text("""
import keras, numpy as np, tensorflow as tf
from trainer import fit_keras

with tf.distribute.MultiWorkerMirroredStrategy().scope():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.5), "mse")
fit_keras(model, np.ones((4, 1)), np.array([1.0, 2, 3, 6]), verbose=0, run_dir="run")
print("weight", model.get_weights()[0].item(), "replicas", model.distribute_strategy.num_replicas_in_sync)
""")
    outputs, codes = run_slurm_step(*launcher, "train.py")
    assert codes == [0, 0] and all("weight 3.0 replicas 2" in output for output in outputs), outputs


def test_launched_workers_may_make_tensors_early_and_save_when_their_launcher_is_killed():
    options = ["early_dataset=True", "kill_launcher_at=2", "max_epochs=1000", "checkpoint_every=5000"]
    launcher = Process("-m", "trainer", "--workers", 2, JOB, "run", *options)
    assert launcher.wait() == -signal.SIGKILL, launcher.output
    wait_until(lambda: "Paused by SIGTERM" in launcher.output, 60, lambda: launcher.output)
    assert 2 <= newest_step("run") < 5000


def test_sigterm_ends_a_worker_that_is_still_building():
    outputs, codes = run_cluster(2, JOB, "run", "stuck_in_build=True")
    assert -signal.SIGTERM in codes, outputs


def test_sigterm_ends_a_worker_that_waits_for_the_others():
    addresses = free_addresses(2)
    with start_worker(0, addresses, JOB, "run") as worker:
        wait_until(lambda: is_listening(addresses[0]), 60, lambda: worker.output)
        time.sleep(0.5)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(60) == -signal.SIGTERM, worker.output


def test_with_tf_config_and_no_launcher_a_script_that_makes_tensors_early_is_told_what_to_do():
    worker = start_worker(0, free_addresses(2), JOB, "run", "early_dataset=True")
    assert worker.wait() == 1 and "python -m trainer script.py" in worker.output
