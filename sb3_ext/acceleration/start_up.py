"""Whether a run is long enough for ``accelerate="auto"`` to pay for compiling or capturing."""

from typing import NamedTuple

import torch as th

#: The ``doubt`` for ``make_plan`` when it is not.
TOO_SHORT = "the run is too short to repay the start-up"


class StartUp(NamedTuple):
    """What accelerating a function costs, in calls of it. No clock is read, so a seed gives the same run twice.

    :param calls_to_repay: by device type
    :param weight_of_done: how much a past call counts. Many short runs suggest more to come, but promise none
    """

    calls_to_repay: dict[str, int]
    weight_of_done: float

    def pays(self, device: th.device, budgeted: float, done: int, paid_before: bool) -> bool:
        """Decide for a new run. A start-up that this process has already made is not given up.

        :param budgeted: the calls that the run will make
        :param done: the calls since the model was built or loaded
        :param paid_before: the decision for the previous run
        """
        expected = budgeted + self.weight_of_done * done
        return (paid_before and done > 0) or expected >= self.calls_to_repay.get(device.type, 0)
