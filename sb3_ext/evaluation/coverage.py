"""How much of what an agent would do some logs have seen, judged on a table of similar states."""

import numpy as np
from gymnasium import spaces

from sb3_ext.observations import Observation

#: A group of similar states has at least so many of them for each action.
STATES_PER_ACTION = 16
#: An action is covered in a group if it was logged there so many times.
ENOUGH_ROWS = 5
_N_SPLITS, _CHUNK_NUMBERS = 32, 2**22
_LONGEST_WALK, _NEGLIGIBLE = 1000, 1e-3


def similar_states(states: Observation, space: spaces.Space, smallest: int) -> np.ndarray:
    """(states,), each one's group, by a random projection tree (Dasgupta and Freund 2008).

    States with different Discrete parts never share a group. No split leaves a group with fewer than ``smallest``.
    """
    pairs = [(states[key], space[key]) for key in states] if isinstance(states, dict) else [(states, space)]  # type: ignore[index]
    n_states, rng = len(pairs[0][0]), np.random.default_rng(0)
    groups, projections = np.zeros(n_states, np.int64), np.zeros((n_states, _N_SPLITS))
    for part, part_space in pairs:
        if isinstance(part_space, spaces.Discrete):
            groups = np.unique(groups * int(part_space.n) + part, return_inverse=True)[1]
            continue
        features = part.reshape(n_states, -1)
        n_chunks = min(features.size // _CHUNK_NUMBERS + 1, features.shape[1])
        for chunk in np.array_split(features, n_chunks, axis=1):
            centred = chunk - chunk.mean(axis=0, dtype=np.float64)
            spread = centred.std(axis=0)
            projections += centred / np.where(spread > 0, spread, 1) @ rng.standard_normal((len(spread), _N_SPLITS))
    # Rounding keeps equal states equal, whatever order their sums were taken in.
    for values in projections.T.astype(np.float32):
        sizes = np.bincount(groups)
        is_above = values > (np.bincount(groups, values) / sizes)[groups]
        n_above = np.bincount(groups, is_above)
        splits = np.minimum(n_above, sizes - n_above) >= smallest
        groups = np.where(is_above & splits[groups], (len(sizes) + splits.cumsum() - 1)[groups], groups)
    return groups


def coverage(logged: np.ndarray, starts: np.ndarray, following: np.ndarray, discounts: np.ndarray) -> float:
    """Walks the agent through the logs: from a (group, action) pair, on as a random row with that pair went on.

    :param logged: (rows,), the number of each row's pair
    :param starts: the pairs that the agent begins with, which are equally likely
    :param following: (rows,), the agent's pair in each row's next state
    :param discounts: (rows,), γ, or 0 after a termination
    :return: (1 − the discounted chance of meeting a pair that was never logged) × the share of steps that are covered
    """
    n_pairs = max(logged.max(), starts.max(), following.max()) + 1
    counts = np.bincount(logged, minlength=n_pairs)
    moves, move_of_row = np.unique(logged * n_pairs + following, return_inverse=True)
    sources, ends = np.divmod(moves, n_pairs)
    chances = np.bincount(move_of_row, discounts) / counts[sources]
    mass, visits = np.bincount(starts, minlength=n_pairs) / len(starts), np.zeros(n_pairs)
    for _ in range(_LONGEST_WALK):
        visits += mass
        mass = np.bincount(ends, mass[sources] * chances, n_pairs)  # type: ignore[assignment]
        if mass.sum() < _NEGLIGIBLE:
            break
    stays = max(1 - visits[counts == 0].sum(), 0.0)
    return float(stays and stays * visits[counts >= ENOUGH_ROWS].sum() / max(visits[counts > 0].sum(), _NEGLIGIBLE))
