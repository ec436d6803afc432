"""Arguments left at None, and arguments that apply only beside others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Settings:
    """Fills in defaults while remembering that they were defaults.

    ``load(path, per_mode="uniform")`` must not trip over a ``per_alpha`` that nobody gave, and a saved model keeps
    its values when a later release has other defaults.
    """

    _defaults_used: dict[str, Any]
    _load_arguments: tuple[str, ...]

    def _is_given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and (name in self._load_arguments or self._defaults_used.get(name) != value)

    def _settle(self, name: str, default: Any, unless: str | bool = False) -> None:
        """Give attribute ``name`` its default if it has no value.

        :param unless: the reason why the argument cannot apply, if it cannot; a given value then raises
        """
        if unless:
            if self._is_given(name):
                raise ValueError(f"{name} ({getattr(self, name)!r}) cannot apply {unless}; leave it unset")
            setattr(self, name, None)
            self._defaults_used.pop(name, None)
        elif getattr(self, name) is None and default is not None:
            setattr(self, name, default)
            if not callable(default):
                self._defaults_used[name] = default

    @contextmanager
    def _temporarily(self, **attributes: Any) -> Iterator[None]:
        """Show SB3's own methods other values of some attributes."""
        before = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(before)


def given_arguments(constructor_locals: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from the ``locals()`` of its first line, to be passed on by name."""
    return {name: value for name, value in constructor_locals.items() if name not in ("self", "__class__")}
