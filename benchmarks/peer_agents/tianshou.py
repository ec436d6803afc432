"""Tianshou's collector and algorithms, with fused Adam.

The loop is written out because ``OffPolicyTrainer`` searches the whole buffer for NaN after every collection.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from tianshou.algorithm import DQN, QRDQN, RainbowDQN
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.qrdqn import QRDQNPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Collector, PrioritizedReplayBuffer, ReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import NoisyLinear
from tianshou.utils.torch_utils import policy_within_training_step

from peer_agents import ENV, GAMMA, N_ATOMS, N_QUANTILES, PER_ALPHA, PER_BETA, V_MAX, V_MIN, Task, Work


def build_algorithm(task: Task, env: gym.Env) -> Any:
    rainbow = task.algorithm == "rainbow"
    layers = {"linear_layer": NoisyLinear if rainbow else th.nn.Linear}
    network = Net(
        state_shape=env.observation_space.shape,
        action_shape=int(env.action_space.n),
        hidden_sizes=task.net_arch,
        num_atoms={"rainbow": N_ATOMS, "per_qrdqn": N_QUANTILES}.get(task.algorithm, 1),
        softmax=rainbow,
        dueling_param=(layers, layers) if task.dueling else None,
        **layers,
    )
    acting = {"model": network, "action_space": env.action_space, "eps_training": task.epsilon}
    learning = {
        "optim": TorchOptimizerFactory(th.optim.Adam, lr=task.learning_rate, fused=True),
        "gamma": GAMMA,
        "n_step_return_horizon": task.n_steps,
        "target_update_freq": task.updates_per_target,
    }
    if rainbow:
        return RainbowDQN(policy=C51Policy(**acting, num_atoms=N_ATOMS, v_min=V_MIN, v_max=V_MAX), **learning)
    if task.algorithm == "per_qrdqn":
        return QRDQN(policy=QRDQNPolicy(**acting), num_quantiles=N_QUANTILES, **learning)
    double = task.algorithm == "per_dqn"
    return DQN(policy=DiscreteQLearningPolicy(**acting), is_double=double, huber_loss_delta=1.0, **learning)


class Agent:
    def __init__(self, task: Task) -> None:
        np.random.seed(task.seed)
        th.manual_seed(task.seed)
        env = gym.make(ENV)
        self.task, self.algorithm = task, build_algorithm(task, env).to(task.device)
        size = task.buffer_size
        self.buffer = PrioritizedReplayBuffer(size, PER_ALPHA, PER_BETA) if task.prioritized else ReplayBuffer(size)
        self.collector = Collector(self.algorithm, DummyVectorEnv([lambda: env]), self.buffer, exploration_noise=True)
        self.collector.reset(gym_reset_kwargs={"seed": task.seed})

    def learn(self, n_steps: int) -> None:
        task = self.task
        with policy_within_training_step(self.algorithm.policy):
            for _ in range(n_steps // task.train_freq):
                with th.no_grad():
                    self.collector.collect(n_step=task.train_freq)
                if self.collector.collect_step > task.learning_starts:
                    for _ in range(task.gradient_steps):
                        self.algorithm.update(self.buffer, task.batch_size)

    def work(self) -> Work:
        return Work.from_adam(self.collector.collect_step, self.algorithm.optim._optim)

    def describe(self) -> str:
        return self.task.device
