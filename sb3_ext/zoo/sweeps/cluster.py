"""A sweep's workers on a Ray cluster. Needs the ``ray`` extra."""

import math

import joblib
import ray
from ray.util.joblib import register_ray
from ray.util.queue import Queue

from sb3_ext.zoo.errors import UsageError
from sb3_ext.zoo.sweeps.worker import Orders, Run, work


def shares(nodes: list[dict[str, float]], n_jobs: int | None, use_gpus: bool) -> tuple[int, dict[str, float]]:
    """The number of workers and what each reserves, such that all of them fit on the nodes at once.

    :param nodes: each node's resources
    """
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0)) * use_gpus) for node in nodes]
    n_cores, n_gpus = map(sum, zip(*sizes, strict=True))
    n_jobs = n_jobs or n_gpus or n_cores
    per_gpu = math.ceil(n_jobs / n_gpus) if n_gpus else 0
    for cores in range(max(size[0] for size in sizes), 0, -1):
        room = sum(min(cpus // cores, gpus * per_gpu) if n_gpus else cpus // cores for cpus, gpus in sizes)
        if room >= n_jobs > 0:
            # Ray counts resources to four decimals.
            return n_jobs, {"num_cpus": cores, "num_gpus": 10_000 // per_gpu / 10_000 if n_gpus else 0}
    raise UsageError(f"--jobs ({n_jobs}) is more than the cluster has cores for, one to a job; lower it")


def run_on_ray(runs: list[Run], orders: Orders, n_jobs: int | None, device: str, address: str) -> list[str]:
    """Return a report of each failure. Ray tells each worker its cores and its GPU, and the runs inherit that."""
    try:
        ray.init(address)
    except ConnectionError as error:
        raise UsageError(f"--ray ({address}) must be the address of a running cluster: {error}") from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        n_jobs, resources = shares(nodes, n_jobs, use_gpus=device != "cpu")
        n_jobs = min(n_jobs, len(runs))
        # Ray's pool deals tasks out in turn, whoever is busy. So each worker gets one task: to empty this queue.
        queue = Queue(actor_options={"num_cpus": 0})
        queue.put_nowait_batch(runs)
        if n_jobs == 1:
            # joblib would do a single job on this machine.
            return ray.get(ray.remote(work).options(**resources).remote(queue, orders, {}))  # type: ignore[arg-type]
        register_ray()
        with joblib.parallel_config("ray", ray_remote_args=resources):
            reports = joblib.Parallel(n_jobs, batch_size=1)(
                joblib.delayed(work)(queue, orders, {}) for _ in range(n_jobs)
            )
        return [failure for report in reports for failure in report]
    finally:
        ray.shutdown()
