import pytest
import torch as th

from sb3_ext.acceleration import compiled, rewrites, tracing
from sb3_ext.off_policy import learner
from sb3_ext.policy_gradient import sampler

# Tests run side by side, one to a core.
th.set_num_threads(1)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    return request.param


@pytest.fixture
def traced_not_compiled(monkeypatch):
    """Run the traced graph as it is. It shows what a capture freezes, without the wait for the compiler."""
    graphs = []

    def interpret(function):
        module, tensors = tracing.trace(function, rewrites.FOR_COMPILING, fusing=True)
        graphs.append(module)
        return th.no_grad()(lambda: module(*tensors)[0])

    monkeypatch.setattr(compiled, "compile_function", interpret)
    return graphs


@pytest.fixture
def records_at_once(monkeypatch):
    monkeypatch.setitem(learner.UPDATES_TO_REPAY, "recorded", 0)
    monkeypatch.setitem(sampler.CALLS_TO_REPAY, "recorded", 0)
