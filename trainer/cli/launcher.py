"""`python -m trainer [--workers N] script.py`: runs a script as one or several workers of a cluster."""

import argparse
import contextlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from trainer.backend import devices, exits

_GRACE = 30  # Seconds that workers get to save and exit, once another has failed or the launcher is gone.
_PARENT_PIPE = "TF_TRAINER_LAUNCHER_PIPE"  # Its file descriptor. A worker reads EOF from it when the launcher dies.


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer", description="Runs a script on several workers.")
    parser.add_argument("--workers", type=int, help="start this many on this machine; without it, join the cluster")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    options = parser.parse_args(arguments)
    if not os.path.isfile(options.script):
        parser.error(f"there is no script {options.script}")
    command = [options.script, *options.arguments]
    if options.workers is None:
        join()
        sys.argv = command
        sys.path[0] = os.path.dirname(os.path.abspath(options.script))
        runpy.run_path(options.script, run_name="__main__")
        return 0
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    return launch(options.workers, command)


def join() -> None:
    """Makes this process a worker, if there are several. Call it before the user's code makes a tensor."""
    if _PARENT_PIPE in os.environ:
        threading.Thread(target=_end_with_launcher, args=[int(os.environ.pop(_PARENT_PIPE))], daemon=True).start()
    devices.join_before_the_script()


def launch(count: int, arguments: Sequence[str]) -> int:
    """Runs `python -m trainer *arguments` once per worker. Returns 0, or the exit code of the first that failed."""
    if sys.platform == "win32":
        raise SystemExit(
            "--workers needs POSIX signals and pipes, which Windows lacks. Use WSL, or start each worker with a "
            "TF_CONFIG of its own. For several GPUs in one machine, Trainer(devices=N) needs no workers."
        )
    addresses = free_addresses(count)
    pipe, our_end = os.pipe()
    with open(pipe, "rb"), open(our_end, "wb"), _caught_signals() as caught:
        workers = [_start(index, addresses, arguments, pipe) for index in range(count)]
        return _supervise(workers, caught)


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def _end_with_launcher(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE)
    os.kill(os.getpid(), signal.SIGKILL)


def _start(index: int, addresses: list[str], arguments: Sequence[str], pipe: int) -> subprocess.Popen:
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    environment = {**os.environ, "TF_CONFIG": json.dumps(config), _PARENT_PIPE: str(pipe)}
    gpus = devices.gpus_of_local_worker(index, len(addresses))
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = gpus
    return subprocess.Popen([sys.executable, "-m", "trainer", *arguments], env=environment, pass_fds=[pipe])


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Catches the signals that would end the launcher, and yields the list to which they are appended."""
    caught: list[int] = []
    previous = {}
    for kind in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(kind) != signal.SIG_IGN:  # Ignored signals stay so, as under nohup.
            previous[kind] = signal.signal(kind, lambda number, frame: caught.append(number))
    try:
        yield caught
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)


def _supervise(workers: list[subprocess.Popen], caught: list[int]) -> int:
    failure, deadline = 0, float("inf")
    while True:
        while caught:
            _forward(caught.pop(0), workers)
        codes = [worker.poll() for worker in workers]
        if not failure and any(codes):
            deadline = time.monotonic() + _GRACE
        if failure in (0, exits.LOST_WORKER) and time.monotonic() < deadline:  # Prefer the root cause's code.
            failure = next((code for code in codes if code and code != failure), failure)
        if None not in codes:
            return failure if failure >= 0 else exits.code_for(-failure)
        if time.monotonic() > deadline:
            for worker in workers:
                worker.kill()
        time.sleep(0.1)


def _forward(number: int, workers: list[subprocess.Popen]) -> None:
    if number == signal.SIGINT:
        if _in_foreground():
            return  # The terminal sends Ctrl-C to the workers too, and a second one makes them exit without saving.
        number = signal.SIGTERM
    for worker in workers:
        worker.send_signal(number)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
