import pytest
import torch as th

# Tests run side by side, one to a core.
th.set_num_threads(1)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not th.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    return request.param
