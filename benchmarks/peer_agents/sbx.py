"""SBX's DQN, through ``learn()``."""

import jax
from sbx import DQN

from peer_agents import ENV, Task, Work


class Agent:
    def __init__(self, task: Task) -> None:
        self.model = DQN("MlpPolicy", ENV, **task.sb3_arguments(), policy_kwargs={"net_arch": task.net_arch})

    def learn(self, n_steps: int) -> None:
        self.model.learn(n_steps, reset_num_timesteps=False)

    def work(self) -> Work:
        state = self.model.policy.qf_state
        return Work(self.model.num_timesteps, int(state.step), sum(part.size for part in jax.tree.leaves(state.params)))

    def describe(self) -> str:
        return jax.default_backend()
