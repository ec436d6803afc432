"""Our algorithms, by their names in the zoo."""

from sb3_ext import REINFORCE, DoubleDuelingPERDQN, PrioritizedQRDQN, RainbowDQN
from sb3_ext.persistence import ResumableAlgorithm

AGENTS: dict[str, type[ResumableAlgorithm]] = {
    "per_dqn": DoubleDuelingPERDQN,
    "rainbow": RainbowDQN,
    "per_qrdqn": PrioritizedQRDQN,
    "reinforce": REINFORCE,
}
