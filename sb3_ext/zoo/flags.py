"""The flags of rl_zoo3's programs."""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from rl_zoo3.utils import StoreDict

_WORDS = {"true": True, "false": False, "null": None}


class StoreTexts(StoreDict):
    """Collects ``KEY:VALUE`` pairs without evaluating them. A repeated flag adds to the earlier pairs."""

    def value(self, parser: argparse.ArgumentParser, key: str, text: str) -> Any:
        return text

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = dict(getattr(namespace, self.dest, None) or {})
        for pair in values:
            key, _, text = pair.partition(":")
            if not key or not text:
                parser.error(f"{option_string} takes KEY:VALUE without spaces, as in gamma:0.98, but got {pair!r}")
            pairs[key] = self.value(parser, key, text)
        setattr(namespace, self.dest, pairs)


class StorePairs(StoreTexts):
    """A value is Python, as in the zoo, or else text: ``per_mode:rank`` and ``lin_3e-3`` need no quotes."""

    def value(self, parser: argparse.ArgumentParser, key: str, text: str) -> Any:
        evaluated = argparse.Namespace()
        try:
            StoreDict.__call__(self, parser, evaluated, [f"{key}:{text}"])
        except (NameError, SyntaxError):
            return _WORDS.get(text, text)
        return getattr(evaluated, self.dest)[key]


class _ParserBuilt(Exception):
    pass


class _Intercepted(argparse.ArgumentParser):
    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        raise _ParserBuilt(self)


def parser_of(program: Callable[[], None], name: str, pairs: type[StoreTexts] = StorePairs) -> argparse.ArgumentParser:
    """The parser that the zoo's ``train`` or ``enjoy`` builds inside itself. The program goes no further.

    :param name: for the usage line and the errors
    :param pairs: the action of the flags that take ``KEY:VALUE``
    """
    stand_ins = {"argparse": SimpleNamespace(ArgumentParser=_Intercepted), "StoreDict": pairs}
    try:
        with patch.dict(program.__globals__, stand_ins):
            program()
    except _ParserBuilt as built:
        return argparse.ArgumentParser(name, parents=[built.args[0]], add_help=False)
    raise RuntimeError(f"rl_zoo3's {program.__name__} built no parser")
