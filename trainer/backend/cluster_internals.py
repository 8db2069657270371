"""The private names of TensorFlow that workers need. tests/processes/test_workers.py fails when one moves."""

import contextlib
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import coordination_config_pb2
from tensorflow.python.eager import context

from trainer.backend import patching

_until_the_runtime_starts = contextlib.ExitStack()


def abort_all_workers(message: str) -> None:
    """Makes every worker's collectives fail with the message. No public call reaches a worker that waits in one."""
    with contextlib.suppress(tf.errors.OpError):  # The cluster may be gone already.
        context.context().report_error_to_cluster(tf.errors.ABORTED, message)


def runtime_has_started() -> bool:
    """Whether it is too late to join a cluster. TensorFlow reports that only after waiting for the other workers."""
    return context.context()._initialized


def has_global_seed() -> bool:
    return context.global_seed() is not None


def limit_connecting(jobs: dict[str, list[str]], seconds: int) -> None:
    """Sets the handshake's timeout by configuring the coordination service, as the strategy has no argument for it."""
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(jobs))}/replica:0/task:0",
        cluster_register_timeout_in_ms=1000 * seconds,
        coordinated_jobs=[
            coordination_config_pb2.CoordinatedJob(name=job, num_tasks=len(tasks)) for job, tasks in jobs.items()
        ],
    )


def call_before_runtime_starts(function: Callable[[], None] | None) -> None:
    """Calls `function` once, just before the first tensor: the last moment to join a cluster. None cancels it."""
    runtime = context.context()
    _until_the_runtime_starts.close()
    if function is None or runtime._initialized:
        return

    def ensure_initialized() -> None:
        call_before_runtime_starts(None)
        if runtime._collective_leader is None and runtime.get_server_def() is None:  # Else the script has a cluster.
            with tf.init_scope():
                function()
        runtime.ensure_initialized()

    _until_the_runtime_starts.enter_context(patching.replaced(runtime, "ensure_initialized", ensure_initialized))
