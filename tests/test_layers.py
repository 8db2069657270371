"""Imports go one way, as docs/architecture.md draws it, and private names stay in their files."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT

LAYERS = [
    "masking",
    "messages",
    "intervals migration_hints pace",
    "arguments",
    "backend",
    "checkpoints logs tracebacks",
    "weighted schedules history report traits",
    "scheduled range_test",
    "from_keras",
    "module",
    "callback",
    "data model",
    "traced",
    "checks",
    "keras_callbacks",
    "settings",
    "resuming",
    "setup",
    "inference",
    "fitting",
    "verifying",
    "trainer",
    "fit_keras",
    "__init__",
    "cli",
    "__main__",
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}


def imports(path):
    """Each as a dotted name, also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(*packages):
    return [path for package in packages for path in (ROOT / package).rglob("*.py")]


def test_a_package_imports_only_from_those_listed_before_it():
    for path in sources("trainer"):
        own = path.relative_to(ROOT / "trainer").parts[0].removesuffix(".py")
        for name in imports(path):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            if package == "trainer" and other != own:
                assert RANK.get(other, RANK["__init__"]) < RANK[own], f"{path} imports {name}"
            assert package != "examples" and (package != "callbacks" or own == "cli"), f"{path} imports {name}"


def test_callbacks_and_examples_use_only_what_trainer_exports():
    import trainer

    for path in sources("callbacks", "examples"):
        for name in imports(path):
            if name.startswith("trainer."):
                assert name.removeprefix("trainer.") in trainer.__all__, f"{path} imports {name}"


def test_private_names_stay_in_their_files_and_nothing_is_mocked_or_unpickled():
    for path in sources("trainer", "callbacks", "examples"):
        forbidden = ("pickle", "unittest")
        if not path.name.endswith("internals.py"):
            forbidden += ("keras.src", "tensorflow.python")
            assert "__internal__" not in path.read_text(), path
        assert [name for name in imports(path) if name.startswith(forbidden)] == [], path


@pytest.mark.slow
def test_the_wheel_holds_every_source_file(tmp_path):
    for name in ("trainer", "callbacks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    expected = {str(path.relative_to(ROOT)) for path in sources("trainer", "callbacks")}
    assert expected | {"trainer/py.typed", "callbacks/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
