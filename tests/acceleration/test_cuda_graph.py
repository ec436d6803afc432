"""What comes before a capture. Meta tensors stand in for a GPU's, and mocks for its streams and graphs."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch as th

from sb3_ext.acceleration.cuda_graph import WARMUP_CALLS, CudaGraphed
from sb3_ext.acceleration.host_trips import device_tensors

HOST_SCALAR, HOST_ROWS = th.tensor(2.0), th.tensor([0, 1])
TRIPS = {
    "branch": lambda x: x if x.amax() > 100 else -x,
    "number": lambda x: x * x.sum().item(),
    "selection": lambda x: x[x > 0].sum(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x + th.ones(3).to(x.device),
    "scalar on the host": lambda x: x * HOST_SCALAR,
    "indices on the host": lambda x: x[HOST_ROWS],
}


@pytest.mark.parametrize("trip", TRIPS)
def test_a_trip_to_the_host_is_found(trip):
    values = th.ones(3, device="meta")
    with pytest.raises((ValueError, RuntimeError), match=r"host|depend"):
        device_tensors(lambda: TRIPS[trip](values))


def test_plain_tensor_code_passes_and_its_tensors_are_found():
    weight, total = th.ones(3, device="meta", requires_grad=True), th.zeros(3, device="meta")

    def function():
        (gradient,) = th.autograd.grad(th.where(weight > 0, weight * 2, 0.0).sum(), weight)
        return total.add_(gradient + th.arange(3, device="meta"))

    assert set(device_tensors(function)) == {weight, total}


@pytest.fixture
def captures(monkeypatch):
    """For each capture, how many were under way once it had started."""
    under_way, counts = [], []

    @contextmanager
    def graph(*_, **__):
        under_way.append(1)
        time.sleep(0.05)
        counts.append(len(under_way))
        yield
        under_way.pop()

    for name in ("Stream", "CUDAGraph", "device", "stream", "current_stream"):
        monkeypatch.setattr(th.cuda, name, MagicMock())
    monkeypatch.setattr(th.cuda, "graph", graph)
    monkeypatch.setattr(th.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    return counts


def test_a_capture_that_would_fail_is_never_started(captures):
    count, failures = th.zeros(()), []
    graphed = CudaGraphed(lambda: count.add_(1 if count > 0 else 2), th.device("cuda"), [], failures.append)
    assert [graphed().item() for _ in range(6)] == [2, 3, 4, 5, 6, 7]
    assert (len(failures), captures) == (1, [])


def test_threads_capture_one_at_a_time(captures):
    def run(_):
        graphed = CudaGraphed(lambda: th.ones(2), th.device("cuda"), [], pytest.fail)
        for _ in range(WARMUP_CALLS + 2):
            graphed()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert captures == [1, 1, 1]
