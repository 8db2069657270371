"""Starts scripts as real processes without the seconds that each would spend importing TensorFlow.

One server imports TensorFlow and Keras, never starts their runtime, and forks a child for each script. The child
imports this package afresh, and exits as any Python process does.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parent
_NEW_PID_NAMESPACE, _NETWORK_NAMESPACE = 0x2000_0000, 0x4000_0000  # From sched.h.


class Process:
    """`python *arguments`, where those start with a script or with "-m". As a context it kills what is left of it.

    `network` names a network namespace to run in. `as_pid_1` makes it the first process of a PID namespace, as in a
    container. Both need root.
    """

    def __init__(self, *arguments, environment=(), network=None, as_pid_1=False):
        server, folder = _server()
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        request = {
            "arguments": list(map(str, arguments)),
            "environment": {**os.environ, "PYTHONPATH": f"{TESTS.parent}:{TESTS}", **dict(environment)},
            "directory": os.getcwd(),
            "folder": str(self._folder),
            "network": network,
            "as_pid_1": as_pid_1,
        }
        print(json.dumps(request), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.send_signal(signal.SIGKILL)

    @property
    def output(self):
        return (self._folder / "output").read_text()

    @property
    def returncode(self):
        """None while it runs, and minus the signal that ended it, as with Popen."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self._folder / "code").read_text())

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, timeout=300):
        with self:
            wait_until(lambda: self.returncode is not None, timeout, lambda: self.output)
        return self.returncode


def wait_until(condition, timeout=300, explanation=str):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s. {explanation()}"
        time.sleep(0.1)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def start_worker(index, addresses, *arguments, **options):
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    return Process(*arguments, environment={"TF_CONFIG": json.dumps(config)}, **options)


def finish(processes, timeout=300):
    """Their outputs, and their exit codes."""
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.enter_context(process)
        is_over = lambda: all(process.returncode is not None for process in processes)  # noqa: E731
        wait_until(is_over, timeout, lambda: "\n----\n".join(process.output for process in processes))
    return [process.output for process in processes], [process.returncode for process in processes]


def run_cluster(count, *arguments, timeout=300):
    """Runs a script as that many workers on loopback. Returns their outputs, and their exit codes."""
    addresses = free_addresses(count)
    return finish([start_worker(index, addresses, *arguments) for index in range(count)], timeout)


@functools.cache
def _server():
    """It ends when its input closes."""
    folder = tempfile.TemporaryDirectory()
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    return server, folder.name


def _serve():
    """Returns only in a child, with its request. A parent in between reports the child's pid and exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request = json.loads(line)
        output = os.open(f"{request['folder']}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        was_refused = request["as_pid_1"] and ctypes.CDLL(None).unshare(_NEW_PID_NAMESPACE)
        child = os.fork()
        if child:
            print(child, flush=True)
        for stream, target in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
            os.dup2(target, stream)
        if not child:
            assert not was_refused, "A PID namespace cannot be made here."
            return request
        Path(request["folder"], "code").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        os._exit(0)
    os._exit(0)


def _run(request):
    if request["network"]:
        with open(f"/run/netns/{request['network']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE) == 0
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.modules["numpy"].random.seed()
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = request["arguments"]
    sys.path[:1] = [os.path.dirname(sys.argv[0]), str(TESTS.parent), str(TESTS)]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    import keras  # noqa: F401
    import numpy.random  # noqa: F401
    import tensorflow  # noqa: F401

    gc.freeze()
    gc.set_threshold(20_000)  # As in conftest.py.
    _run(_serve())
