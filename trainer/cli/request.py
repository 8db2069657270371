"""What a command line and its config files ask for: a Module, a Trainer, and the config that repeats both."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import docstring_parser

from trainer import migration_hints
from trainer.checkpoints import directory
from trainer.cli import configs, parts, sources
from trainer.cli.calls import Call, Flags, Parser
from trainer.messages import warn
from trainer.module import Module
from trainer.settings import Settings
from trainer.trainer import Trainer

_FIELDS = attrs.fields_dict(Settings)
SETTINGS = [name for name in _FIELDS if name != "strategy"]
_TEXT = ("source", "run_dir", "output", "split", "model", "call", "checkpoint")  # Never parsed as YAML.
_SWITCH = {"yes": True, "on": True, "no": False, "off": False}
_TEXT_OR_LIST = ("start_from", "validate_on")


class Request:
    def __init__(self, arguments: list[str], options: dict[str, str], settings: list[str]) -> None:
        """Parses the command line without importing user code. `options` maps the verb's own flags to their help."""
        self._options, self._settings = options, settings
        self.words: list[str] = []
        """The positional arguments: the Module, or a run's directory."""
        self.flags: Flags = []
        self.config: configs.Config = {"module": {}}
        rest = iter(arguments)
        for word in rest:
            name, equals, text = word.removeprefix("--").partition("=")
            if word in ("-h", "--help", "--print_config"):
                self.flags.append(("help" if word == "-h" else name, "true"))
            elif not word.startswith("--"):
                self.words.append(word)
            elif not equals and (text := next(rest, "--")).startswith("--"):
                raise ValueError(f"{word} has no value. Each flag takes one value, as in `--progress false`.")
            else:
                self.flags.append((name, text))

    def read_configs(self, *first: str) -> None:
        """Merges the config files, then the flags, except flags of the Module and of the Trainer's parts."""
        for path in [*first, *(os.path.expanduser(path) for name, path in self.flags if name == "config")]:
            more = configs.read(path)
            if more.get("source"):
                more["source"] = sources.located(str(more["source"]), path)
            if directory.was_written_by_its_run(path):  # A run's own config resumes that run, even if it has moved.
                more["run_dir"] = os.path.dirname(path) or "."
            self.config |= more | {"module": self.config["module"] | more["module"]}
        for name, text in self.flags:
            if name != "config" and _group(name) not in ("module", *parts.MEANINGS):
                self.config[name] = None if text == "null" else text
        for name, value in self.config.items():
            if isinstance(value, str):
                self.config[name] = _setting(name, value)

    def has(self, flag: str) -> bool:
        return any(name == flag for name, _ in self.flags)

    @property
    def wants_help(self) -> bool:
        return any(name.rpartition(".")[2] == "help" and _group(name) != "module" for name, _ in self.flags)

    def print_help(self, usage: str, description: str) -> None:
        maker, users_names = self._source if self.config.get("source") else (None, {})
        parser = Parser(usage=usage, description=description)
        for flag, name in self.flags:
            if flag.endswith(".help") and (part := _group(flag)) in parts.MEANINGS:
                parser = Parser(usage=f"--{part} {name} [flags]", add_help=False)
                parser.add_signature(parts.find(part, name, users_names), part)
                return parser.print_help()
        for name, meaning in {"config": "Flags in YAML. Those on the line win.", **self._options}.items():
            form: Any = {"action": "store_true"} if name == "print_config" else {"metavar": "X"}
            parser.add_argument(f"--{name}", help=meaning, **form)
        meanings = {each.arg_name: each.description for each in docstring_parser.parse_from_object(Settings).params}
        group = parser.add_argument_group("The Trainer")
        for name in self._settings:
            default = None if name in parts.MEANINGS else _FIELDS[name].default
            group.add_argument(f"--{name}", metavar="X", default=default, help=(meanings | parts.MEANINGS).get(name))
        if maker:
            parser.add_signature(maker, "module")
        return parser.print_help()

    def make_module(self) -> Module:
        module = self._module_call()
        if not isinstance(module, Module):
            raise TypeError(f"{self.config['source']} must return a trainer.Module; it returned {module!r}.")
        return module

    def make_trainer(self) -> tuple[Trainer, configs.Config]:
        """The Trainer and its config. The config includes defaults, so it repeats the run even if those change."""
        self._refuse_unknown([*self.config, *(_group(name) for name, _ in self.flags)])
        made = {}
        written = {"source": self.config.get("source"), "module": self._module_call.as_config(with_defaults=True)}
        for name in self._settings:
            value = self.config.get(name)
            if name in parts.MEANINGS:
                made[name], written[name] = parts.make(name, value, self._flags_of(name), self._source[1])
            elif name in self.config:
                made[name] = written[name] = value
            else:
                written[name] = _FIELDS[name].default
        if self.has("optimizer.learning_rate") and made.get("schedule") is not None:
            warn("--optimizer.learning_rate has no effect, as the schedule sets the rate. Change --schedule instead.")
        given = {name: value for name, value in made.items() if value is not None or name not in parts.MEANINGS}
        return Trainer(**given), written

    @functools.cached_property
    def _source(self) -> tuple[Callable[..., Module], dict[str, Any]]:
        if not self.config.get("source"):
            raise ValueError("Name the Module, such as `digits.py:Digits`, or give a --config that has a `source`.")
        return sources.load(self.config["source"])

    @functools.cached_property
    def _module_call(self) -> Call:
        return Call(self._source[0], "module", self.config["module"], self._flags_of("module"))

    def _flags_of(self, group: str) -> Flags:
        return [(name, text) for name, text in self.flags if _group(name) == group]

    def _refuse_unknown(self, names: Iterable[str]) -> None:
        known = ["config", "source", "module", *self._options, *self._settings]
        for name in names:
            if name in known:
                continue
            if name in inspect.signature(self._source[0]).parameters:
                raise ValueError(f"There is no setting {name!r}. Did you mean 'module.{name}'?")
            raise ValueError(f"There is no setting {name!r}. {migration_hints.hint_for_argument(name, known)}")


def _setting(name: str, text: str) -> Any:
    """The value of a flag, or one that a config has in quotes."""
    if name in (*_TEXT, *parts.MEANINGS) or (name in _TEXT_OR_LIST and not text.startswith("[")):
        return text
    if name in _FIELDS and _FIELDS[name].type is bool and text.lower() in _SWITCH:
        return _SWITCH[text.lower()]
    return configs.parse(text, f"The value of {name}")


def _group(flag: str) -> str:
    return flag.partition(".")[0].removesuffix("+")
