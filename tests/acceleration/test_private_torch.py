"""torch may rename what is private. It would mend its own uses, so here only sb3_ext's are made to fail."""

import subprocess
import sys

SCRIPT = """
import builtins, sys
import torch as th, torch._dynamo

PRIVATE = ("torch._", "torch.fx", "torch.utils._", "torch.optim.adam")

def is_ours():
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("sb3_ext.acceleration", "sb3_ext.nn"))

def importing(name, *arguments, real=builtins.__import__, **keywords):
    if name.startswith(PRIVATE) and is_ours():
        raise ImportError(name)
    return real(name, *arguments, **keywords)

def failing(real):
    def call(*arguments, **keywords):
        if is_ours():
            raise AttributeError(real)
        return real(*arguments, **keywords)
    return call

builtins.__import__ = importing
th._C._InferenceMode = failing(th._C._InferenceMode)
th.ops.mkldnn._linear_pointwise = None
for name in dir(th):
    if name.startswith("_foreach_"):
        setattr(th, name, failing(getattr(th, name)))

from sb3_ext import RainbowDQN

for mode, budget in (("never", 60), ("auto", 10_000), ("auto", 10_000_000)):
    model = RainbowDQN("MlpPolicy", "CartPole-v1", learning_starts=20, accelerate=mode, seed=0, device="cpu")
    before = model.policy.parameters_to_vector()
    model.learn(budget, lambda *_: model.num_timesteps < 60)
    print(model.plan.path, (model.policy.parameters_to_vector() != before).any())
"""


def test_without_torchs_private_names_an_agent_learns_eagerly():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines() == ["eager True"] * 3
