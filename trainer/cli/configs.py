"""Reads and writes the YAML of config files and flag values."""

import collections
import os
import re
from typing import Any

import yaml

from trainer.backend import files

Config = dict[str, Any]
_MOST = {"characters": 1_000_000, "keys": 5_000, "values": 50_000, "levels": 32}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Resolves scalars as YAML 1.2 does. To PyYAML, 010 is 8, 1:30 is 90, off is false, and 1e-3 is text."""

    yaml_implicit_resolvers: dict = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    """Quotes strings that YAML 1.1 or 1.2 would read as another type."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(\d+(_\d+)*|0x[\da-fA-F]+)",
    "float": r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}.items():
    yaml.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None, _Loader, _Dumper)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value, 16 if "x" in node.value else 10))


def parse(text: str | bytes, origin: str) -> Any:
    """Parses YAML. Errors give the line and column but never the text, which may hold a secret."""
    try:
        excess = _excess(text)
        if not excess:
            return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # The scanner's own limit, which it may reach first.
            raise ValueError(f"{origin} {_too_many('levels')}.") from None
        problem = re.sub(r""" (['"])[^'"]{3,}\1""", "", error.problem or "")
        mark = error.context_mark or error.problem_mark
        place = f", from line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = "Indent with spaces, and put text with odd signs in single quotes."
        raise ValueError(f"{origin} is not valid YAML{place}: {problem.removeprefix('but ')}. {hint}") from None
    except yaml.YAMLError:
        raise ValueError(f"{origin} is not text in UTF-8. Save it in that encoding.") from None
    except (ValueError, KeyError, AttributeError):
        raise ValueError(f"{origin} is not valid YAML: a value does not fit its type.") from None
    raise ValueError(f"{origin} {excess}.")


def parse_flag(text: str) -> Any:
    """Parses a flag's value. On one line, `#ff0000` and `Q: why` stay strings; a list or dict needs brackets."""
    value = parse(text, "The value")
    is_bare = "\n" not in text and not text.lstrip().startswith(("[", "{"))
    return text if is_bare and ("#" in text or isinstance(value, dict | list)) else value


def _excess(text: str | bytes) -> str:
    """Why the YAML is refused, or "": a size limit exceeded, with aliases expanded, or a duplicate key."""
    if len(text) > _MOST["characters"]:
        return _too_many("characters")
    depth = 0
    for event in yaml.parse(text, _Loader):  # Check the depth first, as `compose` is recursive.
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST["levels"]:
            return _too_many("levels")
    counts = dict.fromkeys(_MOST, 0)
    waiting = [(yaml.compose(text, _Loader), 0)]
    while waiting:
        node, counts["levels"] = waiting.pop()
        members = node.value if isinstance(node, yaml.CollectionNode) else []
        counts["values"] += len(members)
        if isinstance(node, yaml.ScalarNode):
            counts["characters"] += len(node.value)
        elif isinstance(node, yaml.MappingNode):
            counts["keys"] += len(members)
            keys = collections.Counter(key.value for key, _ in members if isinstance(key, yaml.ScalarNode))
            if repeated := [key for key, count in keys.items() if count > 1]:
                return f"is ambiguous: {repeated[0]!r} is given twice"
            members = [member for pair in members for member in pair]
        for what, most in _MOST.items():
            if counts[what] > most:
                return _too_many(what)
        waiting += [(member, counts["levels"] + 1) for member in members]
    return ""


def _too_many(what: str) -> str:
    return f"has over {_MOST[what]:,} {what}, the limit of a config. Let the Module read data from a file"


def as_text(config: Config, unicode: bool = True) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=unicode)


def read(path: str) -> Config:
    if not files.exists(path) or os.path.isdir(path):
        raise FileNotFoundError(f"There is no config file {path}. A run's own is the config.yaml in its directory.")
    config = parse(files.read(path), path) or {}
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise ValueError(f"{path} must hold settings by name, in lines such as `max_epochs: 5`.")
    module = config.pop("module", None) or {}
    if not isinstance(module, dict):
        raise ValueError(f"In {path}, `module` holds the Module's arguments. Name it as `source: file.py:Class`.")
    dotted = {key.removeprefix("module."): config.pop(key) for key in list(config) if key.startswith("module.")}
    return config | {"module": module | dotted}
