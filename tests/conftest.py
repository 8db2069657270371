import gc
import os
import signal

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["MPLBACKEND"] = "agg"
for name in ("TF_CONFIG", "TPU_NAME", "SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS"):  # Each could reach another machine.
    os.environ.pop(name, None)


# A shell ignores SIGINT in a job that it starts in the background, as nohup does SIGHUP. Child processes inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_finish():
    """Tracing makes many objects, and each full garbage collection would walk all of TensorFlow's modules again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


pytest_plugins = ["stand_ins.tpu"]
