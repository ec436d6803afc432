"""The CPU's path for shorter runs: the traced operators, called in turn on tensors that are allocated once.

It needs no compiler and starts in a fraction of a second. What it saves is autograd, the modules' Python, every view
and most allocations, which for a small network take longer than the arithmetic.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from sb3_ext.acceleration.modes import no_autograd


class Recorded:
    """Each call has the effect of one call of ``function``. The first also makes the list that the others run.

    :param on_failure: told if the list cannot be made; unless it raises, ``function`` then runs eagerly
    """

    def __init__(self, function: Callable[[], Tensor], on_failure: Callable[[Exception], None] | None = None) -> None:
        # These use private parts of torch, which only a fast path may need.
        from sb3_ext.acceleration.calls import Program
        from sb3_ext.acceleration.rewrites import FOR_RECORDING
        from sb3_ext.acceleration.tracing import trace

        module, self._tensors = trace(function, FOR_RECORDING, fusing=False)
        self._program, self._function, self._on_failure = Program(module.graph), function, on_failure
        self._has_failed = False
        self._calls: list[Callable[[], object]] = []
        self._addresses: list[int] | None = None

    def __call__(self) -> Tensor:
        if not self._has_failed:
            try:
                return self._run()
            except Exception as error:
                if self._calls or self._on_failure is None:
                    raise
                # What fails is an operator of the network, and those come before any write to the weights.
                self._on_failure(error)
                self._has_failed = True
        return self._function()

    # torch does not warn of an overflow or a NaN.
    @np.errstate(all="ignore")
    def _run(self) -> Tensor:
        # A user may swap a parameter's memory (``parameter.data = ...``), which the recorded views would not follow.
        addresses = list(map(Tensor.data_ptr, self._tensors))
        with no_autograd():
            if addresses == self._addresses:
                for call in self._calls:
                    call()
            else:
                self._calls, self._output = self._program.run_and_record(self._tensors)
                self._addresses = addresses
        return self._output.clone()
