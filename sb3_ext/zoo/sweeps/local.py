"""A sweep's workers on this machine."""

import os
from queue import SimpleQueue

import joblib
import torch as th

from sb3_ext.zoo.sweeps.children import Children
from sb3_ext.zoo.sweeps.worker import Orders, Run, thread_limits, work


def slots(n_jobs: int | None, device: str) -> list[dict[str, str]]:
    """For each run that goes on at once, the environment variables that give it its cores and its GPU."""
    n_gpus = th.cuda.device_count() if device in ("auto", "cuda") else 0
    n_cores = joblib.cpu_count()
    n_jobs = n_jobs or n_gpus or (n_cores if device in ("auto", "cpu") else 1)
    # The share does not depend on how many runs are left, so that a repeated sweep times them alike.
    threads = thread_limits(max(n_cores // n_jobs, 1))
    if not n_gpus:
        return [threads] * n_jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(n_gpus)]
    return [threads | {"CUDA_VISIBLE_DEVICES": gpus[slot % n_gpus].strip()} for slot in range(n_jobs)]


def run_locally(runs: list[Run], orders: Orders, n_jobs: int | None, device: str) -> list[str]:
    """Return a report of each failure."""
    queue: SimpleQueue[Run] = SimpleQueue()
    for run in runs:
        queue.put(run)
    shares, children = slots(n_jobs, device)[: len(runs)], Children()
    try:
        # Threads suffice, since a worker only waits for its process.
        reports = joblib.Parallel(len(shares), backend="threading", batch_size=1)(
            joblib.delayed(work)(queue, orders, variables, children) for variables in shares
        )
    finally:
        children.stop()
    return [failure for report in reports for failure in report]
