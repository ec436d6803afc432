"""Finding a config, reading it, and choosing an env's entry."""

import difflib
import importlib
import re
import runpy
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from sb3_ext.zoo.errors import UsageError

# Inside the package in a wheel, and at the top of a checkout.
_PACKAGED = Path(__file__).with_name("zoo_configs")
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "zoo_configs"


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value != "<<" and key.value in keys[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}; keep one of them")
        return node


# To YAML 1.1, 1e-4 and 1.5e5 are text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def find_config(algo: str, name: str) -> str:
    """What ``-conf`` names: a folder of ``<algo>.yml`` files, the user's or a shipped one, or else a file or module."""
    for folder in (Path(name), SHIPPED / name):
        if (path := folder / f"{algo}.yml").is_file():
            return str(path)
    for folder in (Path(name), SHIPPED / name):
        if others := sorted(path.stem for path in folder.glob("*.yml")):
            raise UsageError(f"-conf {name} has no config for {algo}, only for {', '.join(others)}; choose among those")
    return name


def _load(source: str) -> Any:
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml", ".py") and Path(source).is_file():
        if suffix == ".py":
            return runpy.run_path(source).get("hyperparams")
        try:
            return yaml.load(Path(source).read_bytes(), _Loader)
        except yaml.YAMLError as error:
            raise UsageError(f"{source} is not valid YAML: {error}") from error
    if suffix not in (".yml", ".yaml", ".py") and all(part.isidentifier() for part in source.split(".")):
        try:
            return getattr(importlib.import_module(source), "hyperparams", None)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
    names = ", ".join(sorted({path.parent.name for path in SHIPPED.glob("*/*.yml")}))
    raise UsageError(f"-conf ({source}) must be a .yml or .py file, a module, a folder of configs, or one of {names}")


def _resembles(key: str, env_id: str) -> bool:
    key, env_id = key.casefold(), env_id.casefold()
    return (len(key) > 3 and key in env_id) or difflib.SequenceMatcher(None, key, env_id).ratio() >= 0.8


def read_entry(source: str, env_id: str, is_atari: bool) -> tuple[str, dict[str, Any]]:
    """The entry that applies to an env, and its key."""
    entries = _load(source)
    if not isinstance(entries, dict) or not entries:
        raise UsageError(f"{source} must map env ids to settings; in Python, as a dict named hyperparams")
    fallback = "atari" if is_atari else "default"
    key = env_id if env_id in entries else fallback
    if key != env_id:
        for other in map(str, entries):
            if other not in ("atari", "default", *gym.registry) and _resembles(other, env_id):
                raise UsageError(
                    f"{source} has an entry for {other}, which is not a registered env, and none for {env_id}; "
                    f"correct the name, or give {env_id} its own entry"
                )
    if key not in entries:
        raise UsageError(f"{source} has entries for {', '.join(map(str, entries))}; add {env_id} or {fallback}")
    if not isinstance(entries[key], dict):
        raise UsageError(f"{key} in {source} is {entries[key]!r}; indent its settings below it")
    return key, dict(entries[key])
