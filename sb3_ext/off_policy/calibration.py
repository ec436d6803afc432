"""Keeps the networks in the task's units: their input statistics, scale, support and masks follow the replay."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.distributions.reward_statistics import RewardStatistics, reward_limit, reward_statistics
from sb3_ext.observations import map_parts, parts_of
from sb3_ext.parts import Part
from sb3_ext.replay import PrioritizedReplayBuffer
from sb3_ext.replay.sampler import joined

#: A review looks at so many observations, or at fewer if they would have more than so many numbers.
SAMPLE_SIZE, SAMPLE_NUMBERS = 2048, 2**22
# Of those, so many go through the network, to tell the range of its values.
N_VALUES = 512
# Reviews are a tenth of the updates so far apart, within these bounds.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 25, 500
# A review reads every stored reward, so in a large buffer it waits for an update for each so many.
TRANSITIONS_PER_UPDATE = 100
#: A buffer that was lost speaks for the task again once it has its former size, or this one.
ENOUGH_TRANSITIONS = 10_000
#: Rewards of this many times their former size come from another task.
NEW_TASK = 2.0


class Calibration(Part):
    """Reviews are timed by the updates alone, so they happen whoever feeds the learner."""

    saved = ("next_review", "n_transitions")

    next_review = 0
    #: How many transitions the last review had.
    n_transitions = 0

    def start_anew(self) -> None:
        """New logs are reviewed at once, however few they are."""
        self.next_review = self.n_transitions = 0

    def is_due(self, n_updates: int, buffers: list[Any]) -> bool:
        return n_updates >= self.next_review and any(map(_size, buffers))

    def _speaks_for_the_task(self, buffers: list[Any], normalizer: VecNormalize | None, head: Any) -> bool:
        """A buffer that is refilling lacks much of what the network knows, unless its rewards show a new task."""
        capacity = sum(buffer.buffer_size * buffer.n_envs for buffer in buffers)
        if sum(map(_size, buffers)) >= min(self.n_transitions, capacity, ENOUGH_TRANSITIONS):
            return True
        rewards = [buffer._normalize_reward(buffer.rewards[: buffer.size()], normalizer).ravel() for buffer in buffers]
        return head.has_units and reward_limit(np.concatenate(rewards)) > NEW_TASK * head.reward_limit.item()

    @th.no_grad()
    def review(
        self,
        policy: Any,
        buffers: list[Any],
        normalizer: VecNormalize | None,
        gamma: float,
        batch_size: int,
        n_updates: int,
        rng: np.random.Generator,
    ) -> None:
        networks, has_masks = policy.all_networks, any(map(_has_masks, buffers))
        online, target = networks[:2]
        if not self._speaks_for_the_task(buffers, normalizer, online.head):
            self.next_review = n_updates + SHORTEST_INTERVAL
            return
        self.n_transitions = sum(map(_size, buffers))
        longest = max(LONGEST_INTERVAL, self.n_transitions // TRANSITIONS_PER_UPDATE)
        interval = min(max(n_updates // 10, SHORTEST_INTERVAL), longest)
        self.next_review = n_updates + interval
        online.head.review()
        if not online.head.follows_rewards and online.normalizer is None and not has_masks:
            return

        obs, masks, rewards = _sample(buffers, normalizer, gamma, rng)
        if rewards is not None and online.head.follows_rewards:
            values = None if online.head.is_linear else _state_values(target, obs, batch_size)
            for network in networks:
                network.calibrate(rewards, values)
        if online.normalizer is not None:
            # The weights have to follow each move, so the moves get smaller as the run gets older.
            online.normalizer.fit(online.preprocess(obs), share=2 * interval / (n_updates + 2 * interval))
            for network in networks[1:]:
                network.normalizer.load_state_dict(online.normalizer.state_dict())
        if masks is not None:
            policy.learn_masks(obs, masks, rng)


def _has_masks(buffer: Any) -> bool:
    return isinstance(buffer, PrioritizedReplayBuffer) and "forbidden" in buffer.storage.tables


def _size(buffer: Any) -> int:
    return buffer.size() * buffer.n_envs


def _sample(
    buffers: list[Any], normalizer: VecNormalize | None, gamma: float, rng: np.random.Generator
) -> tuple[Any, th.Tensor | None, RewardStatistics | None]:
    """Observations and their masks, drawn uniformly, and the statistics of all rewards, as the update sees them."""
    size = min(SAMPLE_SIZE, max(SAMPLE_NUMBERS // spaces.flatdim(buffers[0].observation_space), 32))
    rewards, terminations = [], []
    for buffer in buffers:
        # Env after env, each from its oldest step on
        rows = np.roll(np.arange(buffer.size()), -buffer.pos if buffer.full else 0)
        rewards.append(buffer._normalize_reward(buffer.rewards[rows], normalizer).T.ravel())
        terminations.append((buffer.dones[rows] > buffer.timeouts[rows]).T.ravel())
    statistics = reward_statistics(np.concatenate(rewards), np.concatenate(terminations), gamma)
    if not isinstance(buffers[0], PrioritizedReplayBuffer):
        batch = buffers[0].sample(size, env=normalizer)
        # HER's batches have rewards that were never stored.
        sampled = batch.rewards.cpu().numpy()
        return batch.observations, None, statistics or reward_statistics(sampled, np.ones(sampled.shape, bool), gamma)
    batch = joined(
        [each.transitions(rng.integers(_size(each), size=size // len(buffers)), normalizer) for each in buffers]
    )
    return batch.observations, batch.action_masks, statistics


def _state_values(network: Any, obs: Any, batch_size: int) -> th.Tensor:
    """maxₐ Q(s, a), in batches that need no more memory than an update, which keeps every layer's output."""
    # Evenly spaced, since the sample has one buffer's observations after another's.
    obs, size = map_parts(lambda part: part[:: max(len(part) // N_VALUES, 1)], obs), 4 * batch_size
    starts = range(0, len(parts_of(obs)[0]), size)
    batches = (map_parts(lambda part, at=at: part[at : at + size], obs) for at in starts)  # type: ignore[misc]
    choices, values = network.choices, []
    for outputs in map(network.outputs, batches):
        best = choices.best(network.head.distribution(outputs).mean())
        values.append(network.head.distribution(choices.pick(outputs, best)).mean())
    return th.cat(values)
