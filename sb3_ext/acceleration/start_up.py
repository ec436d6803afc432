"""Which fast paths would repay their start-up in a run, for ``accelerate="auto"``."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch as th


class StartUp(NamedTuple):
    """What accelerating a function costs, in calls of it. No clock is read, so a seed gives the same run twice.

    :param calls_to_repay: for each fast path
    :param weight_of_done: how much a past call counts. Many short runs suggest more to come, but promise none
    """

    calls_to_repay: dict[str, int]
    weight_of_done: float

    def repaid(self, budgeted: float, done: int, before: Collection[str]) -> list[str]:
        """The paths that a new run is long enough for. A start-up that this process has made is not given up.

        :param budgeted: the calls that the run will make
        :param done: the calls since the model was built or loaded
        :param before: the result for the previous run
        """
        expected = budgeted + self.weight_of_done * done
        return [path for path, calls in self.calls_to_repay.items() if expected >= calls or (done and path in before)]

    def drawbacks(self, repaid: Collection[str], parameters: Iterable[th.Tensor]) -> dict[str, str]:
        """For ``make_plan``: the paths that would not pay, and why."""
        found = dict.fromkeys(self.calls_to_repay.keys() - repaid, "the run is too short to repay the start-up")
        if any(parameter.dim() > 2 for parameter in parameters):
            found["recorded"] = "a recording does not speed up convolutions"
        return found
