"""The factor on a network's outputs that lets the default learning rate reach large returns.

Under Adam a weight moves about one learning rate per update, however large the error. Outputs of some hundreds are
learned well; outputs of a million never are.
"""

import numpy as np

# Returns up to LIMIT times the scale are left alone. Past that, the scale makes them outputs of about AIM.
LIMIT, AIM = 2000.0, 500.0
#: The rewards are looked at again each time that the run has grown by this factor.
CHECK_AT_GROWTH = 1.1


def return_size(rewards: np.ndarray, terminations: np.ndarray, gamma: float) -> float:
    """Roughly how large returns get: the largest reward, or the mean one over the steps that count."""
    sizes = np.abs(rewards)
    horizon = 1 / max(1 - gamma, float(terminations.mean()), 1 / sizes.size)
    return max(float(sizes.max()), float(sizes.mean()) * horizon)


def needed_scale(size: float, scale: float) -> float:
    """The scale for returns of that size, which is never below the present one."""
    return size / AIM if size > LIMIT * scale else scale
