import pytest
import torch as th

from sb3_ext import DoubleDuelingPERDQN
from sb3_ext.acceleration import compiled, products
from sb3_ext.acceleration.recorded import Recorded
from tests.agents import STEADY, assert_same_weights, small

pytestmark = pytest.mark.skipif(not th.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "_MKL_IS_SLOW", True)


@pytest.mark.parametrize("shape", [(64, 256), (8, 16, 256)])
def test_a_recording_gives_torchs_own_result(shape):
    th.manual_seed(0)
    layer, inputs = th.nn.Linear(256, 200), th.randn(shape)
    assert products.suits_onednn(inputs, layer.weight)
    quick = Recorded(lambda: layer(inputs))()
    th.testing.assert_close(quick, th.nn.functional.linear(inputs, layer.weight, layer.bias), atol=1e-5, rtol=0)


def test_a_compiled_update_with_large_products_agrees_with_the_eager_one():
    eager, fast = (
        small(DoubleDuelingPERDQN, accelerate=mode, batch_size=64, policy_kwargs=STEADY | {"net_arch": [256, 128]})
        for mode in ("never", "always")
    )
    assert_same_weights(eager.learn(60), fast.learn(60), atol=2e-5)
    assert any("sb3_ext.linear" in key[0] for key in compiled._COMPILED)


def test_thin_products_of_views_compile_to_torchs_own_results():
    th.manual_seed(0)
    table = th.randn(40, 40)

    def products_of_views():
        rows = table[3:7]
        pairs = [(table[5:, :4], rows), (table[5:, :4], table[9:, 2:6].T), (table[2:], rows.T), (rows, table[:, 1:3])]
        return th.cat([(left @ right).flatten() for left, right in pairs])

    th.testing.assert_close(compiled.compile_function(products_of_views)(), products_of_views())
