"""A call of a class or a function, whose arguments jsonargparse checks and converts by the signature."""

import argparse
import contextlib
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jsonargparse

from trainer import intervals
from trainer.cli import configs, errors
from trainer.logs.flat import flatten
from trainer.masking import holds_mask, masked, masked_text, secrets_in
from trainer.messages import suggest
from trainer.model import hyperparameters

Flags = list[tuple[str, str]]
"""(name without its dashes, value) pairs."""
_UNKNOWN_NAME = re.compile(r"(?:[Oo]ption '|unrecognized arguments: --)([\w.-]+)")
_NOISE = re.compile(r"\s*(Does not validate|Subtypes:|Errors:|Given value type:|- Expected a <class 'NoneType'>)")

jsonargparse.typing.register_type(intervals.Interval, deserializer=intervals.parse)
jsonargparse.set_loader("tf-trainer", configs.parse_flag, (ValueError,))


class _Result:
    """A placeholder return type, so that a function needs no return annotation."""


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """Leaves out the types, which are long."""
        text = action.help or ""
        if action.default in (None, argparse.SUPPRESS) or action.nargs == 0:
            return text
        default = getattr(action.default, "name", action.default)  # Of an enum.
        return f"{text} (default: {str(masked(default, action.dest)).replace('%', '%%')})"


class Parser(jsonargparse.ArgumentParser):
    """A parser with short help, which raises ValueError instead of exiting on an error."""

    def __init__(self, *positional: Any, **options: Any) -> None:
        ours = {"formatter_class": _Help, "allow_abbrev": False, "print_config": None, "parser_mode": "tf-trainer"}
        options |= ours
        super().__init__(*positional, **options)

    def add_signature(self, function: Callable, key: str) -> list[str]:
        """Adds a flag under `key` for each parameter, and returns the flags' names."""
        kind = function if isinstance(function, type) else jsonargparse.class_from_function(function, _Result)
        parameters = inspect.signature(function).parameters.values()
        # Array defaults cannot be compared.
        arrays = {each.name for each in parameters if hasattr(each.default, "__array__")}
        self.add_class_arguments(kind, key, fail_untyped=False, skip=arrays)
        return [name for name in self.get_defaults().keys() if name.startswith(f"{key}.")]  # noqa: SIM118

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(message)


class Call:
    def __init__(self, function: Callable, key: str, arguments: configs.Config, flags: Flags) -> None:
        """`flags`, whose names begin with `key`, override the config's `arguments`."""
        self._key, self._parser = key, Parser()
        self._names = self._parser.add_signature(function, key)
        self._parser.add_argument("--config", action="config")
        _require_again(_take_masked(arguments, f"{key}."), flags)
        nested = [{f"{key}.{name}": value} for name, value in arguments.items()]
        nested += [{name.rstrip("+"): _as_mapping(text)} for name, text in flags]
        given = {name: value for each in nested for name, value in (flatten(each) or each).items()}
        self._given = [name.replace(".init_args", "") for name in given]

        self._check_required(function)
        words = [f"--config={configs.as_text({key: arguments})}"] if arguments else []
        words += [f"--{name}={text}" for name, text in flags]
        try:
            self._values = self._parser.parse_args(words)
        except ValueError as error:
            raise ValueError(self._reworded(masked_text(str(error), set(secrets_in(nested))))) from None
        errors.note_secrets([nested, self._values.as_dict()])
        for name, text in given.items():
            if str(text).startswith("#") and self._values.get(name, "") is None:
                raise ValueError(f"{name} would be read as a comment. Give that parameter the type `str | None`.")

    def __call__(self) -> Any:
        return self._parser.instantiate(self._values)[self._key]

    def as_config(self, with_defaults: bool) -> configs.Config:
        """The arguments as a config. Defaults that are objects or secrets are always left out."""
        values = self._values.clone()
        for name, value in self._values.items():
            if not self._has(name) and not (with_defaults and _can_be_written(name, value)):
                del values[name]
        text = self._parser.dump(values, format="json", skip_unset=False, skip_validation=True)
        return json.loads(text).get(self._key, {})

    def _has(self, name: str) -> bool:
        """Whether the argument was given, whole or in part. Naming a class does not count as giving its arguments."""
        its_class = name.rpartition(".init_args")[0].replace(".init_args", "")
        name = name.replace(".init_args", "")
        within = (each for each in self._given if len(each) > len(its_class))
        return any(f"{name}.".startswith(f"{each}.") or each.startswith(f"{name}.") for each in within)

    def _check_required(self, function: Callable) -> None:
        for name, parameter in inspect.signature(function).parameters.items():
            flag = f"{self._key}.{name}"
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_group = any(each.startswith(f"{flag}.") for each in self._names)
            if is_named and parameter.default is parameter.empty and not is_group and not self._has(flag):
                raise ValueError(f"{function.__name__} needs a value for {name!r}. Give --{flag}.")

    def _reworded(self, message: str) -> str:
        """An error of jsonargparse's on one line, with a suggestion for an unknown name."""
        if (unknown := _UNKNOWN_NAME.search(message)) and "\n" not in message:
            in_group = re.match(r"Group '([\w.]+)'", message)
            name = f"{in_group[1]}.{unknown[1]}" if in_group else unknown[1]
            group, _, last = name.rpartition(".")
            siblings = [each.removeprefix(f"{group}.") for each in self._names if each.startswith(f"{group}.")]
            return f"There is no setting {name!r}. {suggest(last, siblings) if siblings else 'See --help.'}"
        message = " ".join(line.strip(" -") for line in message.splitlines() if not _NOISE.match(line))
        message = re.sub(r"<class '([\w.]+)'>", r"\1", message)
        return message.replace("Parser key ", "").replace("Expected a ", "Expected ")


def _as_mapping(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return configs.parse_flag(text) if text.startswith("{") else text
    return text


def _can_be_written(name: str, default: Any) -> bool:
    with contextlib.suppress(hyperparameters.NotPlain):
        plain = hyperparameters.as_json(default)
        return masked(plain, name.rpartition(".")[2]) == plain
    return False


def _take_masked(config: configs.Config, prefix: str) -> Iterator[str]:
    """Removes each masked secret from the config, and yields its flag name."""
    for key, value in list(config.items()):
        if holds_mask(value, str(key)) and not isinstance(value, dict):
            del config[key]
            yield f"{prefix}{key}"
        elif isinstance(value, dict):
            yield from _take_masked(value, prefix if key == "init_args" else f"{prefix}{key}.")


def _require_again(names: Iterator[str], flags: Flags) -> None:
    given = [f"{name.replace('.init_args', '')}." for name, _ in flags]
    missing = [f"--{name}" for name in names if not f"{name}.".startswith(tuple(given))]
    if missing:
        raise ValueError(
            f"The config has a mask in place of a secret. Give {' and '.join(missing)} again, "
            "or fill the secret into a copy of the config."
        )
