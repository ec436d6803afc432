"""What the agent learns from, as opposed to what is scored."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn


class VecLearningSignal(VecEnvWrapper):
    """Clips rewards and ends episodes at lost lives, above the monitor, which so keeps raw whole-game scores.

    :param venv: a monitored ``AtariVecEnv``
    :param terminal_on_life_loss: report a lost life as a terminal state, while the game and its frame stack go on
    :param clip_reward: give the sign of each reward
    """

    def __init__(self, venv: VecMonitor, terminal_on_life_loss: bool, clip_reward: bool) -> None:
        super().__init__(venv)
        self.metadata = venv.unwrapped.metadata
        self._terminal_on_life_loss = terminal_on_life_loss
        self._clip_reward = clip_reward

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self.reset_infos = self.unwrapped.reset_infos
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        assert isinstance(observations, np.ndarray)
        if self._terminal_on_life_loss:
            for i, info in enumerate(infos):
                if info["life_lost"]:
                    dones[i] = True
                    # The frame limit may fall on the same step: the state is then terminal all the same.
                    info["TimeLimit.truncated"] = False
                    info.setdefault("terminal_observation", observations[i].copy())
        return observations, np.sign(rewards) if self._clip_reward else rewards, dones, infos

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # Owning up to the monitor makes a second VecMonitor warn that it would overwrite the scores.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
