"""Mistakes that a user can mend from the message alone."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec

ZOO_MODULES = ("rl_zoo3", "requests", "filelock")


class UsageError(ValueError):
    """The command prints this without a traceback."""


def require_extra(user: str, extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UsageError(f"{user} needs {module}, which the {extra} extra brings: pip install 'sb3-ext[{extra}]'")


def suggestion(name: object, choices: Iterable[str], otherwise: str) -> str:
    """The way out of a name that is not among ``choices``."""
    closest = difflib.get_close_matches(str(name), list(choices), n=1)
    return f"did you mean {closest[0]}?" if closest else otherwise
