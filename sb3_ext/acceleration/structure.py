"""Notices a change to a network that a captured function would not follow."""

from operator import is_
from typing import Any

from torch import nn

from sb3_ext.acceleration.modules import is_known
from sb3_ext.acceleration.plain_forward import attributes_read, is_plain


class Structure:
    """The submodules, parameters and buffers under ``root`` now, and the settings of its layers, such as dropout's p.

    A change in place to a tensor's values is not a change of structure. Looking takes a few microseconds.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        modules = list(root.modules())
        parts: list[Any] = [part for each in modules for part in (each._modules, each._parameters, each._buffers)]
        proved = {
            each: names for each in modules if not is_known(each) and (names := attributes_read(each)) is not None
        }
        read = frozenset[str]().union(*proved.values())
        # Any other module might keep notes in its attributes.
        capturable = [each for each in modules if is_known(each) or each in proved]
        self._counted = parts + [vars(each) for each in capturable]
        self._n_entries = sum(map(len, self._counted))
        places = [(part, name) for part in parts for name in part] + [
            (vars(each), name)
            for each in capturable
            for name, value in vars(each).items()
            if name in read or (each not in proved and _is_setting(name, value))
        ]
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self._values = list(map(dict.get, self._holders, self._names))

    def has_changed(self) -> bool:
        if sum(map(len, self._counted)) != self._n_entries:
            return True
        now = list(map(dict.get, self._holders, self._names))
        if not all(map(is_, now, self._values)):
            if not all(map(_is_same, now, self._values)):
                return True
            self._values = now
        return False


def _is_same(now: Any, before: Any) -> bool:
    # By ``repr``, since 1 == 1.0 == True, and each gives a tensor of another type.
    return now is before or (is_plain(now) and repr(now) == repr(before))


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | tuple | None) and name != "training" and not name.startswith("_")
