"""Finding a config, reading it, and choosing an env's entry."""

import difflib
import importlib
import re
import runpy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml

from sb3_ext.zoo.configs.spelling import require_clear
from sb3_ext.zoo.errors import UsageError

# Inside the package in a wheel, and at the top of a checkout.
_PACKAGED = Path(__file__).parents[1] / "zoo_configs"
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "zoo_configs"


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would read in a way that its writer did not mean."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        #: The top-level keys whose values have an anchor, and so may be there only to be referred to.
        self.templates: set[str] = set()
        self._key = ""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        line = event.start_mark.line
        if isinstance(index, yaml.ScalarNode):
            self._key = index.value
            if event.anchor and index.start_mark.column == 0 and not isinstance(event, yaml.AliasEvent):
                self.templates.add(index.value)
        if isinstance(event, yaml.ScalarEvent) and index is not None and not (event.style and event.tag is None):
            try:
                require_clear(self._key, event.value)
            except UsageError as error:
                raise UsageError(f"line {line + 1}: {error}") from None
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for index, (key, value) in enumerate(node.value):
            line = f"line {key.start_mark.line + 1}"
            if key.value != "<<" and key.value in keys[:index]:
                raise UsageError(f"{line} repeats the key {key.value}; keep one of them")
            if node.flow_style and value.value == "" and not value.style:
                raise UsageError(f"{line} has {key.value} with no key or no value; write pairs as in {{gamma: 0.99}}")
        return node


# To YAML 1.1, 1e-4, -.5 and None are text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+|\.\d+)$"),
    list("-+.0123456789"),
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


def find_config(algo: str, name: str) -> str:
    """What ``-conf`` names: a folder of ``<algo>.yml`` files, the user's or a shipped one, or else a file or module."""
    for folder in (Path(name), SHIPPED / name):
        if (path := folder / f"{algo}.yml").is_file():
            return str(path)
    for folder in (Path(name), SHIPPED / name):
        if others := sorted(path.stem for path in folder.glob("*.yml")):
            raise UsageError(f"-conf {name} has no config for {algo}, only for {', '.join(others)}; choose among those")
    return name


def _load(source: str) -> tuple[Any, Collection[str]]:
    """The entries, and the names of those that are templates."""
    suffix = Path(source).suffix.lower()
    if suffix in (".yml", ".yaml", ".py") and Path(source).is_file():
        if suffix == ".py":
            return runpy.run_path(source).get("hyperparams"), ()
        try:
            loader = _Loader(Path(source).read_bytes())
            return loader.get_single_data(), loader.templates
        except UsageError as error:
            raise UsageError(f"{source}, {error}") from None
        except (yaml.YAMLError, ValueError) as error:
            raise UsageError(f"{source} is not valid YAML: {error}") from error
    if suffix not in (".yml", ".yaml", ".py") and all(part.isidentifier() for part in source.split(".")):
        try:
            return getattr(importlib.import_module(source), "hyperparams", None), ()
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
    names = ", ".join(sorted({path.parent.name for path in SHIPPED.glob("*/*.yml")}))
    raise UsageError(f"-conf ({source}) must be a .yml or .py file, a module, a folder of configs, or one of {names}")


def _resembles(key: str, env_id: str) -> bool:
    key, env_id = key.casefold(), env_id.casefold()
    return (len(key) > 3 and key in env_id) or difflib.SequenceMatcher(None, key, env_id).ratio() >= 0.8


def read_entry(source: str, env_id: str, is_atari: bool, settings: Collection[str] = ()) -> tuple[str, dict[str, Any]]:
    """The entry that applies to an env, and its key.

    :param settings: the names that belong inside an entry
    """
    entries, templates = _load(source)
    if not isinstance(entries, dict) or not entries:
        raise UsageError(f"{source} must map env ids to settings; in Python, as a dict named hyperparams")
    for name, entry in entries.items():
        if name not in templates and (name in settings or not isinstance(entry, dict | None)):
            raise UsageError(f"{source} has {name} ({entry!r}) where an env's id belongs; indent it below its env")
        if isinstance(entry, dict) and env_id in entry:
            raise UsageError(f"{source} has {env_id} among the settings of {name}; remove its indent")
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
