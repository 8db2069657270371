"""One trainer at one setting, in a process of its own that has the GPU to itself while it trains."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from gpu.works import TINY, WORKS

BENCHMARKS = Path(__file__).resolve().parent.parent
TIMED_EPOCHS, TIMED_SECONDS = 3, 5  # Whichever comes first.
TIME_LIMIT = 300  # Seconds for the imports, and for each epoch.


def wait_for_turn():
    """In the contender's process, after its imports. Returns its work, whether that is tiny, and its options."""
    name, tiny, options = json.loads(sys.argv[1])
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit()
    return (TINY if tiny else WORKS)[name], tiny, options


class Contender:
    """Its imports begin at once, beside those of the others. It leaves the GPU alone until `train`."""

    def __init__(self, script, name, tiny, python=None, **options):
        self.options, self.steps = options, (TINY if tiny else WORKS)[name].steps
        self.epochs, self.mode, self.error = [], None, None
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "stderr")
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, [BENCHMARKS, BENCHMARKS.parent])),
            "CUDA_VISIBLE_DEVICES": "-1" if tiny else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "KERAS_BACKEND": "jax" if python else "tensorflow",  # The peers' Python needs no TensorFlow.
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TORCHINDUCTOR_CACHE_DIR": self._folder.name,  # Everyone compiles from nothing.
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python or sys.executable, "-m", f"gpu.{script}", json.dumps([name, tiny, options])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._folder.name,
                env=os.environ | environment,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._end()
        self._folder.cleanup()

    def wait_for_imports(self):
        self._read("ready")

    def train(self):
        """The first epoch compiles, and is not timed. The process then ends, which frees the GPU."""
        while not self.error and len(self._timed) < TIMED_EPOCHS and sum(self._timed) < TIMED_SECONDS:
            os.write(self._process.stdin.fileno(), b"\n")
            if answer := self._read("result"):
                self.epochs.append(json.loads(answer))
        self._end()

    @property
    def step_seconds(self):
        return statistics.median(self._timed) / self.steps

    @property
    def first_step_seconds(self):
        return self.epochs[0]["first"]

    @property
    def peak_bytes(self):
        """Of the timed epochs, as the first holds the scratch memory of autotuning."""
        return max(epoch["peak"] for epoch in self.epochs[1:])

    @property
    def losses(self):
        return [epoch["loss"] for epoch in self.epochs]

    @property
    def _timed(self):
        return [epoch["seconds"] for epoch in self.epochs[1:]]

    def _read(self, prefix):
        """The rest of the next line that starts so. If the process ends first, `error` says why."""
        limit = threading.Timer(TIME_LIMIT, self._process.kill)
        limit.start()
        try:
            for line in self._process.stdout:
                if mode := re.search(r"^Training .*compile=(\w+)", line):
                    self.mode = mode[1]
                if line.startswith(prefix):
                    return line.removeprefix(prefix)
            cause = f"no answer in {TIME_LIMIT} s" if limit.finished.is_set() else f"exit code {self._process.wait()}"
        finally:
            limit.cancel()
        self.error = f"{cause}\n{self._log.read_text(errors='replace')[-3000:]}"
        return None

    def _end(self):
        self._process.kill()
        self._process.wait()
