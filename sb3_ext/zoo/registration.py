"""Every change that we make to rl_zoo3's modules."""

from collections import ChainMap
from functools import partial

import rl_zoo3.enjoy
import rl_zoo3.exp_manager
import rl_zoo3.train
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_ext.zoo.agents import AGENTS
from sb3_ext.zoo.configs import search_spaces
from sb3_ext.zoo.envs import register_minatar
from sb3_ext.zoo.flags import StorePairs
from sb3_ext.zoo.manager import Manager
from sb3_ext.zoo.masks import Evaluation, TrialEvaluation
from sb3_ext.zoo.player import Player


def register_all() -> None:
    for name, agent in AGENTS.items():
        rl_zoo3.ALGOS[name] = agent
        HYPERPARAMS_SAMPLER[name] = partial(search_spaces.sample, name)
        HYPERPARAMS_CONVERTER[name] = search_spaces.convert
    # The two programs take no arguments, and look these names up when they run.
    vars(rl_zoo3.train).update(ExperimentManager=Manager, StoreDict=StorePairs)
    vars(rl_zoo3.exp_manager).update(EvalCallback=Evaluation, TrialEvalCallback=TrialEvaluation)
    players = ChainMap[str, object]({name: Player(agent) for name, agent in AGENTS.items()}, rl_zoo3.ALGOS)  # type: ignore[arg-type]
    vars(rl_zoo3.enjoy).update(ALGOS=players, create_test_env=Player.create_env, StoreDict=StorePairs)
    register_minatar()
