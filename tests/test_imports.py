import subprocess
import sys

import pytest

import sb3_ext


def test_names_and_subpackages_are_found_on_first_use():
    code = "import sb3_ext; print(sb3_ext.nn.GridCNN.__name__); from sb3_ext import *; print(QRTD.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["GridCNN", "QRTD"]


def test_importing_the_agents_leaves_the_slow_parts_of_torch_alone():
    code = "import sys; from sb3_ext import *; print(sorted({'sympy', 'torch._inductor'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="RainbowDDQN"):
        _ = sb3_ext.RainbowDDQN
