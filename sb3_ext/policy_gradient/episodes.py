"""How much each of REINFORCE's rollouts takes, and the one that is being collected."""

import math

import psutil

from sb3_ext.config import Config
from sb3_ext.observations import Observation, parts_of
from sb3_ext.parts import Part
from sb3_ext.policy_gradient.buffer import EpisodeBuffer
from sb3_ext.policy_gradient.config import is_episodic

DEFAULT_STEPS_PER_UPDATE = 1000
DEFAULT_N_STEPS = 128
DEFAULT_MAX_EPISODE_STEPS = 100_000
# A few episodes say little about the mean length, so the default number of them grows by at most this factor.
_MAX_GROWTH = 8


class Episodes(Part):
    saved = ("default_number", "open_rollout")

    #: The episodes that would have made the last rollout ``DEFAULT_STEPS_PER_UPDATE`` long.
    default_number = 1.0
    #: The buffer, from a rollout's start until it is handed to ``train``.
    open_rollout: EpisodeBuffer | None = None

    def quota(self, config: Config, n_envs: int) -> int:
        """What each env gives to the next rollout. It is fixed beforehand, so it cannot favour any episode."""
        if not is_episodic(config):
            return config.n_steps or DEFAULT_N_STEPS
        fewest = 2 if config.log_gradient_variance else 1
        return math.ceil((config.n_episodes or max(self.default_number, fewest)) / n_envs)

    def close(self, buffer: EpisodeBuffer) -> None:
        self.open_rollout = None
        if buffer.episodic:
            growth = min(DEFAULT_STEPS_PER_UPDATE / buffer.size(), _MAX_GROWTH)
            self.default_number = growth * len(buffer.trajectory_lengths)


def affordable_episode_steps(obs: Observation) -> int:
    """The default of ``max_episode_steps``, for a batch of observations like this."""
    step_bytes = sum(part.nbytes for part in parts_of(obs))
    return min(DEFAULT_MAX_EPISODE_STEPS, psutil.virtual_memory().total // (4 * step_bytes))
