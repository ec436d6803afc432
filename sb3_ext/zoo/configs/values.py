"""From the values that people write in a config to those that a constructor takes."""

import pkgutil
import re
from contextlib import suppress
from typing import Any

from rl_zoo3 import exp_manager
from stable_baselines3.common.utils import LinearSchedule

import sb3_ext
import sb3_ext.nn
from sb3_ext.zoo.configs.spelling import COUNTS, read_scalar
from sb3_ext.zoo.errors import UsageError

_EXPRESSIONS = re.compile(
    r"(policy|replay_buffer|monitor|env|optimizer|features_extractor)_kwargs|.*_class|.*_fn|normalize"
)


def with_integers(value: Any, name: object = "") -> Any:
    """Whole numbers such as 1e5 and "64" become integers where the name is that of a count, at any depth."""
    if type(value) is dict:
        return {key: with_integers(item, key) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_integers(item, name) for item in value)
    is_whole = value.is_integer() if isinstance(value, float) else isinstance(value, str) and value.isdecimal()
    if is_whole and COUNTS.fullmatch(str(name)):
        return int(value)
    return value


def with_numbers(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that has numbers where they were meant, and can still be written as YAML."""
    return with_integers(
        {name: read_scalar(name, value) if isinstance(value, str) else value for name, value in config.items()}
    )


def schedule(rate: Any) -> Any:
    """``lin_3e-3`` falls linearly to 0, and ``lin_3e-3_1e-4`` to the second number.

    The schedule is SB3's and not the zoo's, so that the saved model loads without rl_zoo3.
    """
    if not isinstance(rate, str):
        return rate
    kind, *texts = rate.split("_")
    if any(text.isdigit() and text != "0" for text in texts[1:]):
        raise UsageError(
            f"learning_rate ({rate!r}) is unclear, since _ separates the start from the end; "
            "write each without _, as in lin_5e-4 or lin_5e-4_1e-5"
        )
    with suppress(ValueError):
        ends = [float(text) for text in texts]
        if kind == "lin" and len(ends) in (1, 2) and all(0 <= end < float("inf") for end in ends):
            return LinearSchedule(ends[0], ends[1] if ends[1:] else 0.0, end_fraction=1.0)
    raise UsageError(f"learning_rate ({rate!r}) must be a number, lin_START or lin_START_END, as in lin_3e-3")


def _evaluate(name: str, text: str) -> Any:
    """Configs are code, as in the zoo. They see the names that the zoo's see, and ours."""
    ours = {name: getattr(module, name) for module in (sb3_ext, sb3_ext.nn) for name in module.__all__}
    names = vars(exp_manager) | ours | {"sb3_ext": sb3_ext}
    try:
        if re.fullmatch(r"\w+(\.\w+)+", text) and text.split(".")[0] not in names:
            return pkgutil.resolve_name(text)
        return eval(text, names)
    except (NameError, SyntaxError, AttributeError, ImportError) as error:
        raise UsageError(
            f"{name} ({text!r}) must be a Python expression, or a class's full name such as my_module.MyClass: {error}"
        ) from error


def with_objects(config: dict[str, Any]) -> dict[str, Any]:
    """A copy in which the text for a class or a dict of arguments has become one."""
    result = {}
    for name, value in config.items():
        if isinstance(value, str) and _EXPRESSIONS.fullmatch(name):
            value = _evaluate(name, value)
        if name.endswith("_kwargs") and not isinstance(value, dict | None):
            raise UsageError(f'{name} ({value!r}) must be a mapping, or text such as "dict(net_arch=[64, 64])"')
        result[name] = with_objects(value) if name == "policy_kwargs" and value else value
    return with_integers(result)
