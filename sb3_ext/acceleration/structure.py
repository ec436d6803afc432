"""Notices a change to a network that a captured function would not follow."""

from operator import is_
from typing import Any

from torch import nn

from sb3_ext.acceleration.modules import is_known


class Structure:
    """The submodules, parameters and buffers under ``root`` now, and the settings of its layers, such as dropout's p.

    A change in place to a tensor's values is not a change of structure. Looking takes a few microseconds.
    """

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        modules = list(root.modules())
        parts: list[Any] = [part for each in modules for part in (each._modules, each._parameters, each._buffers)]
        # Any other module might keep notes in its attributes. One that is proved plain reads none of them.
        settings = [vars(module) for module in modules if is_known(module)]
        self._holders = parts + settings
        self._n_entries = sum(map(len, self._holders))
        self._parts = _Entries([(part, name) for part in parts for name in part])
        self._settings = _Entries([(held, name) for held in settings for name in held if _is_setting(name, held[name])])

    def has_changed(self) -> bool:
        return (
            sum(map(len, self._holders)) != self._n_entries
            or not all(map(is_, self._parts.now(), self._parts.before))
            or self._settings.now() != self._settings.before
        )


class _Entries:
    def __init__(self, places: list[tuple[dict, str]]) -> None:
        self._holders, self._names = [holder for holder, _ in places], [name for _, name in places]
        self.before = self.now()

    def now(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._names))


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | tuple | None) and name != "training" and not name.startswith("_")
