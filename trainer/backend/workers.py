"""How the workers of a run agree, and how they fail together."""

import contextlib
import contextvars
import json
import re
import socket
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import attrs
import tensorflow as tf

from trainer.backend import cluster_internals, exchange, exits

_FAILED = "failed"
_FAILURE = "Another worker failed"  # Prefix of a failure report. After an abort it is inside TensorFlow's error text.
_REPORT_SECONDS = 15  # How long a worker that has failed waits for the others to take its report.
_SIGNAL_SECONDS = 20  # How long a worker still waits for the others after receiving a signal.
_PROBE_SECONDS = 2
_NETWORK_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
_RESTART = "Start all the workers again with the same run_dir, and the run goes on from its last checkpoint."
_has_signal: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar("has_signal", default=bool)


class WorkerError(RuntimeError):
    """Another worker failed, or is out of step with this one."""


class WorkerLost(WorkerError):
    """Another worker died or cannot be reached. Starting all of them again may help, and the exit code says so."""


def lost(cause: str) -> WorkerLost:
    exits.set_code_for_uncaught(WorkerLost, exits.LOST_WORKER)
    return WorkerLost(f"{cause} {_RESTART}")


class _Message(NamedTuple):
    rank: int
    topic: str
    value: Any


@attrs.frozen
class Team:
    """The workers of a run. A single process is a team of one, and sends nothing."""

    strategy: Any = None

    @property
    def is_chief(self) -> bool:
        return self.strategy is None or self.strategy.extended.should_checkpoint

    @property
    def names(self) -> list[str]:
        """Such as "worker 1", in the order of `gather`."""
        return list(self._addresses) if self.strategy else ["worker 0"]

    @property
    def rank(self) -> int:
        """This worker's index in `gather`."""
        if self.strategy is None:
            return 0
        resolver = self.strategy.cluster_resolver
        return self.names.index(f"{resolver.task_type} {resolver.task_id}")

    @property
    def _addresses(self) -> dict[str, str]:
        spec = self.strategy.cluster_resolver.cluster_spec()
        jobs = [job for job in ("chief", "worker") if job in spec.jobs]
        return {f"{job} {task}": spec.task_address(job, task) for job in jobs for task in spec.task_indices(job)}

    def gather(self, value: Any, topic: str = "another call") -> list[Any]:
        """All-gathers a JSON value, the chief's first. `topic` names the call, and must be the same on every worker."""
        if self.strategy is None:
            return [value]
        messages = self._exchange(topic, value)
        for message in messages:
            if message.topic == _FAILED:
                raise WorkerError(f"{message.value} {_RESTART}")
        for message in messages:
            if message.topic != messages[0].topic:
                raise WorkerError(
                    f"The workers are out of step: {self.names[0]} is at {messages[0].topic}, and "
                    f"{self.names[message.rank]} at {message.topic}. Every worker must make the same calls of the "
                    "Trainer, with the same arguments and callbacks. So call none of them on the chief alone."
                )
        return [message.value for message in messages]

    def agree(self, value: Any, topic: str) -> bool:
        """Whether every worker has the same value."""
        first, *others = self.gather(value, topic)
        return all(other == first for other in others)

    def require_same(self, facts: dict[str, Any], advice: str) -> None:
        """Raises on every worker, unless all have the same JSON value under each name."""
        first, *others = self.gather(facts, "a comparison of settings, models or data")
        for worker, theirs in zip(self.names[1:], others, strict=True):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise ValueError(
                        f"The workers differ in {name}: {self.names[0]} has {first.get(name)}, and {worker} has "
                        f"{theirs.get(name)}. {advice}"
                    )

    def wait_for_chief_to_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_chief and time.monotonic() < deadline and is_listening(self._addresses[self.names[0]]):
            time.sleep(0.2)

    @contextlib.contextmanager
    def giving_up_after(self, has_signal: Callable[[], object]) -> Iterator[None]:
        """For code that defers signals: once `has_signal()` is true, `gather` times out on a stalled worker."""
        token = _has_signal.set(has_signal)
        try:
            yield
        finally:
            _has_signal.reset(token)

    @contextlib.contextmanager
    def propagating_errors(self) -> Iterator[None]:
        """Propagates an error on one worker to all the others, whose errors then name that worker."""
        try:
            yield
        except Exception as error:
            if self.strategy is None or isinstance(error, WorkerError) or hasattr(error, "_told_to_workers"):
                raise
            if isinstance(error, _NETWORK_ERRORS) and (explained := self._explain(error)):
                raise explained from error
            self._report(error)
            raise

    def _report(self, error: Exception) -> None:
        """Tells the other workers of an error. Falls back on an abort, which interrupts steps but ends the cluster."""
        vars(error)["_told_to_workers"] = True
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        text = f"{_FAILURE} ({self.names[self.rank]}) with {summary[:300]!r}."
        try:
            self._exchange(_FAILED, text, _REPORT_SECONDS)
        except (tf.errors.OpError, WorkerError):
            cluster_internals.abort_all_workers(text)

    def _explain(self, error: Exception) -> WorkerError | None:
        """Turns a network error into a WorkerError, or None if no worker caused it: buckets raise the same types."""
        if told := re.search(rf"""{_FAILURE} .*['"]\.""", str(error)):
            return WorkerError(f"{told[0]} {_RESTART}")
        others = self._addresses
        del others[self.names[self.rank]]
        if unreachable := _unreachable(others):
            return lost(f"Another worker died, has left or cannot be reached: {listed(unreachable)}.")
        if re.search("collective|coordination", str(error), re.IGNORECASE):  # E.g. the dead worker has restarted.
            return lost(f"Another worker died or did not answer. TensorFlow says: {str(error)[:1000]}")
        return None

    def _exchange(self, topic: str, value: Any, timeout: float = 0) -> list[_Message]:
        texts = exchange.all_gather(json.dumps([self.rank, topic, value]).encode(), len(self.names), timeout)
        seconds_since_signal = 0
        while not futures.wait([texts], timeout=1).done:
            seconds_since_signal += bool(_has_signal.get()())
            if seconds_since_signal >= _SIGNAL_SECONDS:
                cluster_internals.abort_all_workers(f"A signal ended {self.names[self.rank]} during a collective.")
                raise lost("A signal came, and the other workers do not answer.")
        return sorted((_Message(*json.loads(text)) for text in texts.result()), key=lambda message: message.rank)


def listed(addresses: dict[str, str]) -> str:
    return ", ".join(f"{name} at {address}" for name, address in addresses.items())


def is_listening(address: str) -> bool:
    return _probe(address, wants_reply=False) is None


def _unreachable(addresses: dict[str, str]) -> dict[str, str]:
    """The workers to blame. Silent ones come first, as one that refuses connections may merely have exited early."""
    with futures.ThreadPoolExecutor(64) as pool:
        errors = dict(zip(addresses, pool.map(_probe, addresses.values()), strict=True))
    failed = [name for name, error in errors.items() if error]
    silent = [name for name in failed if not isinstance(errors[name], ConnectionError)]
    return {name: addresses[name] for name in silent or failed}


def _probe(address: str, wants_reply: bool = True) -> OSError | None:
    """The error from contacting a worker, or None. A frozen process still accepts connections, but cannot reply."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=_PROBE_SECONDS) as connection:
            if wants_reply:
                connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
                connection.recv(1)
    except OSError as error:
        return error
    return None
