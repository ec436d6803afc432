"""The ``VecEnv`` around an env that a user gives unwrapped."""

import gymnasium as gym
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs
from stable_baselines3.common.vec_env.util import dict_to_obs


class SingleVecEnv(DummyVecEnv):
    """Copies the observation's arrays directly: ``deepcopy`` takes as long as a step of CartPole."""

    def _obs_from_buf(self) -> VecEnvObs:
        return dict_to_obs(self.observation_space, {key: part.copy() for key, part in self.buf_obs.items()})


def vectorized(env: gym.Env | VecEnv, monitor: bool) -> gym.Env | VecEnv:
    """Wrap a Gymnasium env as SB3 would. Anything else is left to SB3."""
    if not isinstance(env, gym.Env):
        return env
    single = Monitor(env) if monitor and not is_wrapped(env, Monitor) else env
    return SingleVecEnv([lambda: single])
