"""The Trainer's arguments that are objects: optimizers, schedules, updates and callbacks.

Each is a name, or `{class_path: name, init_args: {...}}`, or a list or a dict of those. This file finds the class that
a name or a flag means, which jsonargparse cannot do within a dict, and `Call` does the rest.
"""

import inspect
import pkgutil
from typing import Any

import keras
import tensorflow as tf

import callbacks
from trainer import schedules
from trainer.callback import Callback
from trainer.cli import configs
from trainer.cli.calls import Call, Flags
from trainer.messages import suggest

MEANINGS = {
    "optimizer": "Such as `--optimizer AdamW --optimizer.weight_decay 0.01`. If not given, Adam.",
    "schedule": "The learning rate: a number, a function, or such as `--schedule Cosine --schedule.peak 1e-2`.",
    "update": "A function of the step, a key of a dict of optimizers, or a list of those.",
    "callbacks": "Such as `--callbacks+=EarlyStopping --callbacks.patience 5 --callbacks+=CSVLog`.",
}
_MOST = 200
_STOCK: dict[str, dict[Any, type]] = {  # Of two classes with one name, the later wins.
    "optimizer": {keras.optimizers: keras.Optimizer},
    "schedule": {
        keras.optimizers.schedules: keras.optimizers.schedules.LearningRateSchedule,
        schedules: schedules.Schedule,
    },
    "update": {},
    "callbacks": {keras.callbacks: keras.callbacks.Callback, callbacks: Callback},
}


class _Named:
    def __init__(self, name: str, arguments: configs.Config | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.flags: Flags = []


def make(part: str, value: Any, flags: Flags, users_names: dict[str, Any]) -> tuple[Any, Any]:
    """Builds a part from a config's value and the flags. Returns it, and a config value that reproduces it.

    `--part X` replaces it, `--part+ X` adds to its list, and `--part.name X` sets an argument of its last class.
    In a config's list, that is the last class that takes the argument.
    """
    tree = configured = _read(part, value)
    for flag, text in flags:
        path = flag.split(".")[1:]
        members = tree if path and tree is configured and isinstance(tree, list) else []
        if owner := next((each for each in reversed(members) if _takes(part, each, path[0], users_names)), None):
            _with_flag(owner, part, path, text)
        elif path:
            tree = _Named("Adam") if tree is None and part == "optimizer" else tree
            tree = _with_flag(tree, part, path, text)
        else:
            given = _read(part, configs.parse(text, f"The value of --{flag}"))
            tree = _as_list(tree) + _as_list(given) if flag.endswith("+") else given
    leaves = tf.nest.flatten(tree)
    if len(leaves) > _MOST:
        raise ValueError(f"{part} has over {_MOST} members, the limit of a config.")
    pairs = [_made(part, leaf, users_names) for leaf in leaves]
    made, written = (tf.nest.pack_sequence_as(tree, [pair[side] for pair in pairs]) for side in (0, 1))
    return made, written


def find(part: str, name: str, users_names: dict[str, Any]) -> Any:
    """Resolves a dotted path, or the bare name of a stock class or of something in the Module's file."""
    if "." in name:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{part}: {name} cannot be imported: {error}") from None
    bases, stock = tuple(_STOCK[part].values()), _stock(part)
    own = {key: each for key, each in users_names.items() if inspect.isfunction(each) or _is_a(each, bases)}
    if name in own or name.lower() in stock:
        return own.get(name) or stock[name.lower()]
    if part == "update":
        return name  # A key of the optimizers, which the Trainer checks.
    raise ValueError(f"{part} cannot be {name!r}. {suggest(name, [*(each.__name__ for each in stock.values()), *own])}")


def _read(part: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_read(part, member) for member in value]
    if isinstance(value, str):
        rate = configs.parse(value, "The schedule") if part == "schedule" else None  # It may be in quotes.
        return rate if isinstance(rate, int | float) else _Named(value)
    if not isinstance(value, dict):
        return value
    if "class_path" in value:
        arguments = value.get("init_args") or {}
        if value.keys() - {"class_path", "init_args"} or not isinstance(arguments, dict):
            raise ValueError(f"{part}: the arguments of {value['class_path']} go under `init_args`, by name.")
        return _Named(str(value["class_path"]), arguments)
    for key in map(str, value):  # `{name: Adam}` would be read as the optimizer of a model called "name".
        if part == "callbacks" or key.lower() in _stock(part) or key in ("name", "class", "type", "init_args"):
            raise ValueError(f"{part} has the key {key!r}. Describe a class as {{class_path: Name, init_args: {{}}}}.")
    return {str(key): _read(part, member) for key, member in value.items()}


def _with_flag(tree: Any, part: str, path: list[str], text: str) -> Any:
    if not path:
        return _read(part, configs.parse(text, f"The value of --{part}"))
    if isinstance(tree, _Named):
        tree.flags.append((".".join([part, *path]), text))
    elif isinstance(tree, dict):
        tree[path[0]] = _with_flag(tree.get(path[0]), part, path[1:], text)
    elif isinstance(tree, list) and tree:
        _with_flag(tree[-1], part, path, text)
    else:
        raise ValueError(f"{path[-1]!r} is an argument of a class. Name that class first, in --{part}.")
    return tree


def _takes(part: str, leaf: Any, name: str, users_names: dict[str, Any]) -> bool:
    if not isinstance(leaf, _Named) or not callable(found := find(part, leaf.name, users_names)):
        return False
    parameters = inspect.signature(found).parameters.values()
    return any(each.name == name.removesuffix("+") or each.kind is each.VAR_KEYWORD for each in parameters)


def _made(part: str, leaf: Any, users_names: dict[str, Any]) -> tuple[Any, Any]:
    if not isinstance(leaf, _Named):
        return leaf, leaf
    found = find(part, leaf.name, users_names)
    if not isinstance(found, type) and leaf.arguments is None and not leaf.flags:
        return found, leaf.name
    try:
        call = Call(found, part, leaf.arguments or {}, leaf.flags)
        return call(), {"class_path": leaf.name, "init_args": call.as_config(with_defaults=False)}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{leaf.name}: {error}") from error


def _as_list(tree: Any) -> list[Any]:
    if tree is None:
        return []
    return tree if isinstance(tree, list) else [tree]


def _stock(part: str) -> dict[str, type]:
    """The stock classes for a part, by lower-case name."""
    return {
        name.lower(): each
        for package, base in _STOCK[part].items()
        for name, each in vars(package).items()
        if _is_a(each, base) and each is not base
    }


def _is_a(value: Any, bases: type | tuple[type, ...]) -> bool:
    return isinstance(value, type) and issubclass(value, bases)
