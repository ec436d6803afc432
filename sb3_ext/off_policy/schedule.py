"""The default learning rate."""

from stable_baselines3.common.utils import LinearSchedule


class PerCallSchedule(LinearSchedule):
    """Falls linearly over each ``learn()`` call.

    SB3's progress spans all the calls so far, so a run made of many short calls would be stuck at the end value.
    """

    def __init__(self, start: float, end: float) -> None:
        super().__init__(start, end, end_fraction=1.0)
