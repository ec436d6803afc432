import pytest
import torch as th
from torch.profiler import ProfilerActivity, profile

from sb3_ext import RainbowDQN
from sb3_ext.acceleration import memory
from sb3_ext.acceleration.recorded import Recorded
from tests.acceleration.test_recorded import assert_agrees
from tests.agents import small


def peak_bytes(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return th.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max().item()


@pytest.mark.parametrize(("size", "n_recordings"), [(2**16, 1), (2**23, 2)], ids=["kept", "too large to keep"])
def test_recordings_need_little_more_memory_than_their_eager_code(size, n_recordings):
    values = th.ones(size)

    def function():
        result = values
        for _ in range(8):
            result = result.neg()
        return result.sum()

    def run(wrap):
        functions = [wrap(function) for _ in range(n_recordings)]
        assert all(each() == size for each in functions * 2)

    assert 2 * values.nbytes <= peak_bytes(lambda: run(Recorded)) <= 1.3 * peak_bytes(lambda: run(lambda same: same))


def test_a_graph_that_is_too_large_to_keep_its_results_agrees_with_eager(records_at_once, monkeypatch):
    monkeypatch.setattr(memory, "_LARGEST_BLOCK", 0)
    assert_agrees(lambda: small(RainbowDQN))


def test_constants_are_computed_once_and_unused_results_never():
    values = th.zeros(3)
    recorded = Recorded(lambda: (values.sin(), values + (th.arange(3) + 0.5) / 2)[1])
    recorded()
    values += 1
    assert recorded().tolist() == [1.25, 1.75, 2.25]
    assert len(recorded._calls) == 1
