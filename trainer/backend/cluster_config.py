"""Who the workers are, and how TF_CONFIG names them."""

import json
import re
from typing import Any

import attrs

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_ADDRESS = re.compile(r"[^\s/]+:\d{1,5}")


@attrs.frozen
class Cluster:
    jobs: dict[str, list[str]]
    """The "host:port" of each task, under "chief" and "worker", in that order."""
    job: str
    task: int
    """This process's index within `job`."""
    protocol: str = "grpc"

    @property
    def size(self) -> int:
        return sum(map(len, self.jobs.values()))

    @property
    def name(self) -> str:
        return f"{self.job} {self.task}"

    @property
    def addresses(self) -> dict[str, str]:
        """Each task's address by a name such as "worker 1", the chief's first."""
        return {f"{job} {task}": address for job, tasks in self.jobs.items() for task, address in enumerate(tasks)}


def from_tf_config(text: str) -> Cluster | None:
    """Parses TF_CONFIG; None for a single process. Raises on roles that synchronous training does not have."""
    try:
        config = json.loads(text)
        jobs = {job: tasks for job, tasks in (config.get("cluster") or {}).items() if tasks}
        task = config.get("task") or {}
        role, index = task.get("type"), int(task.get("index", 0))
    except (ValueError, TypeError, AttributeError) as error:  # The text is not quoted, as it may hold a job's secrets.
        raise ValueError(f"TF_CONFIG must be JSON such as {_EXAMPLE}. Reading it gave: {error}.") from None
    _refuse_other_roles(config, jobs, role)
    jobs.pop("evaluator", None)  # It takes no part in training.
    for job, tasks in jobs.items():
        if not isinstance(tasks, list) or not all(_ADDRESS.fullmatch(str(address)) for address in tasks):
            raise ValueError(f'TF_CONFIG must give "{job}" a list of "host:port", as in {_EXAMPLE}; got {tasks!r}.')
    if not jobs or (role is None and sum(map(len, jobs.values())) == 1):
        return None
    if not isinstance(role, str) or not 0 <= index < len(jobs.get(role, ())):
        counts = " and ".join(f"{len(tasks)} of type {job!r}" for job, tasks in jobs.items())
        raise ValueError(
            f'The "task" of TF_CONFIG must be one of its chief and workers. It has the type {role!r} and the index '
            f"{index}, and the cluster has {counts}, counted from 0."
        )

    chiefs = jobs.get("chief", []) + jobs.get("master", [])  # The older name of the same role.
    if len(chiefs) > 1:
        raise ValueError(
            f'TF_CONFIG has {len(chiefs)} tasks as "chief" or "master". Keep one, and make the rest workers.'
        )
    roles = {job: tasks for job, tasks in (("chief", chiefs), ("worker", jobs.get("worker"))) if tasks}
    cluster = Cluster(roles, "worker" if role == "worker" else "chief", index, config.get("rpc_layer") or "grpc")
    if len(set(cluster.addresses.values())) < cluster.size:
        raise ValueError(f"TF_CONFIG gives two tasks the same address: {cluster.addresses}. Give each its own port.")
    return cluster if cluster.size > 1 else None


def _refuse_other_roles(config: dict[str, Any], jobs: dict[str, Any], role: Any) -> None:
    if "sparseCluster" in config:
        raise ValueError(
            'TF_CONFIG has a "sparseCluster", which does not list the other workers, and synchronous training needs '
            "them all. Remove enableDynamicWorker from the TFJob."
        )
    if "ps" in jobs or role == "ps":
        raise ValueError(
            'TF_CONFIG has parameter servers ("ps"). The Trainer is synchronous and keeps the weights on every worker, '
            'so remove them and leave only "chief" and "worker".'
        )
    if role == "evaluator":
        raise ValueError(
            'TF_CONFIG makes this process an "evaluator". The workers validate as they train, so remove that role. '
            "To evaluate their checkpoints in this process, set TF_CONFIG={} and call Trainer.evaluate."
        )
    for job in jobs:
        if job not in ("chief", "master", "worker", "evaluator"):
            raise ValueError(f'TF_CONFIG has the unknown role {job!r}. Use "chief", "master" and "worker".')
