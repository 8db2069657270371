"""Finds the user's Module from words such as `digits.py:Digits` or `project.models:Digits`."""

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.messages import suggest
from trainer.module import Module


def located(source: str, config: str) -> str:
    """Finds a config's source file: in the working folder, else in the config's folder or one above it."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or os.path.exists(file):
        return source
    for folder in Path(config).absolute().parents:
        if (folder / file).exists():
            return f"{folder / file}:{name}"
    return source


def load(source: str) -> tuple[Callable[..., Module], dict[str, Any]]:
    """The subclass of Module, or a function that returns one, and all the names in its file."""
    place, _, name = source.rpartition(":")
    if not place or not name.isidentifier():
        place, name = source, ""
    python = _import_file(place) if place.endswith(".py") else _import_package(place)
    classes = [key for key, value in vars(python).items() if _is_module_class(value)]
    if not name:
        raise ValueError(f"Name the Module after a colon, such as {place}:{classes[0] if classes else 'MyModule'}")
    if not hasattr(python, name):
        raise ValueError(f"{place} has no {name!r}. {_hint(name, classes)}")
    found = getattr(python, name)
    if not _is_module_class(found) and not inspect.isfunction(found):
        raise TypeError(f"{source} is not a subclass of Module, or a function that returns one. {_hint(name, classes)}")
    return found, vars(python)


@contextlib.contextmanager
def importing_nothing_from(run_dir: str) -> Iterator[None]:
    """Blocks imports from a run's directory. It may be untrusted, so reading the run must not execute its code."""
    folder = Path(run_dir).resolve()

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> None:
            spec = PathFinder.find_spec(name, path)
            file = Path(spec.origin).resolve() if spec and spec.origin else None
            if file and file.is_relative_to(folder) and not file.is_relative_to(Path(sys.prefix).resolve()):
                raise PermissionError(
                    f"{file} is code in the run's own directory. If you trust it, name the Module with --source."
                )

    sys.meta_path.insert(0, Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(Finder)


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Module) and value is not Module


def _hint(name: str, classes: Sequence[str]) -> str:
    return suggest(name, classes) if classes else "It has no subclass of trainer.Module."


def _import_file(file: str) -> ModuleType:
    """Imports a file under its own name, with its folder on `sys.path`, so that flags can name its other classes."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {file} in {os.getcwd()}. Give the Module as path/to/file.py:Class.")
    if "." in path.stem:
        raise ImportError(f"Python cannot import {file}, as its name has a second dot. Rename the file.")
    _search_first(str(path.parent))
    python = importlib.import_module(path.stem)
    if Path(getattr(python, "__file__", None) or "").resolve() != path:
        raise ImportError(f"{file} has the name of another Python module, {path.stem!r}. Rename the file.")
    return python


def _import_package(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"Give the Module as file.py:Class or package.module:Class; got {name!r}.")
    _search_first(os.getcwd())
    return importlib.import_module(name)


def _search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
