"""Another's logs, with what the evaluated agent would have done in each of their states."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext import rows
from sb3_ext.evaluation.coverage import STATES_PER_ACTION, coverage, similar_states
from sb3_ext.observations import Observation, map_parts
from sb3_ext.off_policy.offline import Offline
from sb3_ext.replay.logs import LogBuffer
from sb3_ext.replay.transitions import Transitions

_STATES_PER_CALL = 1024


class AgentLogs(LogBuffer):
    """Each state's mask allows one action ã, drawn from the agent. A window goes on only while ã is the logged action.

    That needs nobody's action probabilities, and is a sampled tree backup (Precup et al. 2000).
    """

    coverage: float

    def follow(self, logs: Transitions, ask: Callable[[Observation, Any], np.ndarray], gamma: float) -> None:
        """:param ask: the agent's actions for a batch of observations and their masks"""
        n_rows, space = len(logs), self.action_space
        assert isinstance(space, spaces.Discrete)
        # Where a sequence stops short of a termination, its next state is in no other row.
        is_open = ~logs.goes_on & ~logs.terminations
        following = np.where(is_open, n_rows + is_open.cumsum() - 1, np.arange(n_rows) + logs.goes_on)

        def of_states(first: Any, last: Any) -> Any:
            if isinstance(first, dict):
                return {key: of_states(first[key], last[key]) for key in first}
            return None if first is None else np.concatenate([first, last[is_open]])

        names = ("observations", "next_observations")
        states = of_states(*(rows.members(name, getattr(logs, name), self.observation_space, n_rows) for name in names))
        masks, n_states = of_states(logs.action_masks, logs.next_action_masks), n_rows + int(is_open.sum())
        batches = (slice(at, at + _STATES_PER_CALL) for at in range(0, n_states, _STATES_PER_CALL))
        answers = [ask(map_parts(itemgetter(at), states), None if masks is None else masks[at]) for at in batches]
        answered: Any = rows.members("The agent's action", np.concatenate(answers), space, n_states)
        chosen, logged = (part.astype(np.int64).ravel() - int(space.start) for part in (answered, self.actions))

        forbidden = chosen[:, None] != np.arange(space.n)
        self.storage.fill(
            {name: table.host[:, 0] for name, table in self.storage.tables.items()}
            | {"forbidden": forbidden[:n_rows], "next_forbidden": forbidden[following]}
            | {"off_policy": chosen[:n_rows] != logged}
        )
        offsets = similar_states(states, self.observation_space, STATES_PER_ACTION * int(space.n)) * int(space.n)
        pairs, is_first = offsets + chosen, ~np.roll(logs.goes_on, 1)
        self.coverage = coverage(
            offsets[:n_rows] + logged, pairs[:n_rows][is_first], pairs[following], gamma * ~logs.terminations
        )


class WeighedOffline(Offline):
    """An evaluator needs no caution, so that input of the loss carries the logs' share of all the evidence."""

    #: How many of the agent's own steps the logs count for.
    worth = 1.0

    @property
    def caution(self) -> float:
        return self.worth / (self.worth + self.steps_since)
