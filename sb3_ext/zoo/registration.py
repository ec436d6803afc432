"""Every change that we make to rl_zoo3's modules."""

from functools import partial

import rl_zoo3.enjoy
import rl_zoo3.train
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_ext.zoo import search_spaces
from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.atari import create_test_env
from sb3_ext.zoo.envs import register_minatar
from sb3_ext.zoo.flags import StorePairs
from sb3_ext.zoo.manager import Manager


def register_all() -> None:
    for name, agent in AGENTS.items():
        rl_zoo3.ALGOS[name] = agent
        HYPERPARAMS_SAMPLER[name] = partial(search_spaces.sample, name)
        HYPERPARAMS_CONVERTER[name] = search_spaces.convert
    # The two programs take no arguments, and look these names up when they run.
    vars(rl_zoo3.train).update(ExperimentManager=Manager, StoreDict=StorePairs)
    vars(rl_zoo3.enjoy).update(create_test_env=create_test_env, StoreDict=StorePairs)
    register_minatar()
