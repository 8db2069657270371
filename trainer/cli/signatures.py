"""jsonargparse's parser, with short help and with errors that name the fix."""

import argparse
import inspect
import re
from collections.abc import Callable
from typing import Any, NoReturn, Union

import attrs
import docstring_parser
import jsonargparse

from trainer import intervals, migration_hints
from trainer.logs.masking import masked
from trainer.messages import suggest
from trainer.settings import Settings

_UNKNOWN_NAME = re.compile(r"(?:[Oo]ption '|unrecognized arguments: --)([\w.-]+)")
_NOISE = re.compile(r"\s*(Does not validate|Subtypes:|Errors:|Given value type:|- Expected a <class 'NoneType'>)")

jsonargparse.typing.register_type(intervals.Interval, deserializer=intervals.parse)


class _Result:
    """Stands for what a function returns, which need not be annotated."""


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """Leaves out the types, which are long."""
        text = action.help or ""
        if action.default in (None, argparse.SUPPRESS) or action.nargs == 0:
            return text
        default = getattr(action.default, "name", action.default)  # Of an enum.
        if isinstance(default, tuple):
            default = list(default)
        return f"{text} (default: {str(masked(default, action.dest)).replace('%', '%%')})"


class Parser(jsonargparse.ArgumentParser):
    """Raises ValueError for a mistake."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        ours: dict[str, Any] = {"formatter_class": _Help, "allow_abbrev": False, "print_config": None}
        super().__init__(*positional, **options | ours)
        self.names: list[str] = []

    def add_settings(self, names: list[str]) -> None:
        """The Trainer takes more than its annotations say, such as 1e5 steps, and has its own words for the rest."""
        group = self.add_argument_group("The Trainer")
        meanings = {each.arg_name: each.description for each in docstring_parser.parse_from_object(Settings).params}
        for name in names:
            field = attrs.fields_dict(Settings)[name]
            kind = Union[field.type, Any]  # type: ignore[name-defined]  # noqa: UP007
            group.add_argument(f"--{name}", type=kind, default=field.default, help=meanings.get(name), metavar="X")
        self.names += names

    def add_signature(self, maker: Callable, key: str) -> None:
        """A flag under `key` for each parameter of a class or a function. `instantiate` then calls it."""
        kind = maker if isinstance(maker, type) else jsonargparse.class_from_function(maker, _Result)
        parameters = inspect.signature(maker).parameters.values()
        arrays = {each.name for each in parameters if hasattr(each.default, "__array__")}  # They cannot be compared.
        self.names += self.add_class_arguments(kind, key, fail_untyped=False, skip=set(arrays))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        unknown = _UNKNOWN_NAME.search(message)
        if unknown and "\n" not in message:
            group = re.match(r"Group '([\w.]+)'", message)
            name = f"{group[1]}.{unknown[1]}" if group else unknown[1]
            raise ValueError(f"There is no setting {name!r}. {self._hint(name)}")
        lines = [line.strip(" -") for line in message.splitlines() if not _NOISE.match(line)]
        text = re.sub(r"<class '([\w.]+)'>", r"\1", " ".join(lines))
        raise ValueError(text.replace("Parser key ", "").replace("Expected a ", "Expected "))

    def _hint(self, name: str) -> str:
        if f"module.{name}" in self.names:
            return f"Did you mean 'module.{name}'?"
        group, _, last = name.rpartition(".")
        if not group:
            return migration_hints.hint_for_argument(name, self.names)
        siblings = [each.removeprefix(f"{group}.") for each in self.names if each.startswith(f"{group}.")]
        return suggest(last, siblings) if siblings else "See --help."


def require_untyped(maker: Callable, key: str, values: jsonargparse.Namespace) -> None:
    """jsonargparse gives None to a parameter that has neither a type nor a default."""
    for name, parameter in inspect.signature(maker).parameters.items():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and f"{key}.{name}" not in values:
            raise ValueError(f"{maker.__name__} needs a value for {name!r}. Give --{key}.{name}.")
