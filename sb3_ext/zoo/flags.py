"""The flags of rl_zoo3's programs."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from rl_zoo3.utils import StoreDict

from sb3_ext.zoo.configs.spelling import read_word, require_clear
from sb3_ext.zoo.errors import UsageError


@contextmanager
def replaced(names: dict[str, Any], **values: Any) -> Iterator[None]:
    """Give a module's names other values for a while. The zoo's programs take no arguments."""
    before = {name: names[name] for name in values}
    names.update(values)
    try:
        yield
    finally:
        names.update(before)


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
            require_clear(key, text)
            StoreDict.__call__(self, parser, evaluated, [f"{key}:{text}"])
        except (NameError, SyntaxError, AttributeError):
            return read_word(text)
        except UsageError as error:
            parser.error(str(error))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            parser.error(f"{key} ({text!r}) fails as a Python expression: {error}")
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
    try:
        with replaced(program.__globals__, argparse=SimpleNamespace(ArgumentParser=_Intercepted), StoreDict=pairs):
            program()
    except _ParserBuilt as built:
        return argparse.ArgumentParser(name, parents=[built.args[0]], add_help=False)
    raise RuntimeError(f"rl_zoo3's {program.__name__} built no parser")
