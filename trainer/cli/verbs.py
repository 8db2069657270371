"""The command's verbs. Each takes its arguments and a purpose for the help text, and returns the exit code."""

import argparse
import collections
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import attrs
import numpy as np

from trainer.arguments import to_count
from trainer.backend import cluster, devices, files
from trainer.callback import Callback, Run
from trainer.checkpoints import directory
from trainer.checkpoints.outputs import CONFIG
from trainer.cli import configs, errors, launcher, npz, sources, table
from trainer.cli.request import SETTINGS, Request
from trainer.logs.console import Console
from trainer.masking import masked
from trainer.report import Report
from trainer.trainer import Trainer

_SOURCE = (
    "SOURCE is the Module, as file.py:Class or package.module:Class. Give it before --help to see its flags too. "
    "`--schedule.help Cosine` lists the flags of a class."
)
_OF_FIT = {"workers": "Starts this many workers on this machine.", "print_config": "Prints the config, and exits."}
_OF_A_RUN = {
    "checkpoint": "best, or a step. If not given, the run's final model.",
    "source": "The Module, as file.py:Class, if the run has no config.yaml or the code has moved.",
}
_FOR_INFERENCE = ["accelerator", "devices", "precision", "compile", "batch_size", "progress"]
_print = Console(True).tell


def fit(arguments: list[str], purpose: str) -> int:
    request = _for_source("fit", arguments, purpose, _OF_FIT)
    workers = to_count(request.config.get("workers", 1), "workers")
    if not request.has("print_config"):
        if workers > 1 and cluster.size() == 1:
            return launcher.launch(workers, ["fit", *arguments])
        launcher.join()
    trainer, config = request.make_trainer()
    config["workers"] = workers
    if request.has("print_config"):
        _print_yaml(masked(config))
    else:
        trainer.callbacks = [*trainer.callbacks, SaveConfig(config)]
        trainer.fit(request.make_module())
    return 0


@attrs.define(eq=False)
class SaveConfig(Callback):
    """Writes config.yaml. It is the last callback, so a run that another callback refuses gets no config."""

    _config: configs.Config = attrs.field(repr=False)

    def on_start(self, run: Run) -> None:
        if not run.already_finished:
            drawn = {"seed": run.settings["trainer"]["seed"], "run_dir": run.history.run_dir}
            text = configs.as_text(masked(self._config | drawn))
            run.write_file(CONFIG, lambda path: Path(path).write_text(text, encoding="utf-8"))


def check(arguments: list[str], purpose: str) -> int:
    request = _for_source("check", arguments, purpose, {})
    return _show(request.make_trainer()[0].check(request.make_module()))


def verify(arguments: list[str], purpose: str) -> int:
    request = _for_source("verify", arguments, purpose, {})
    return _show(request.make_trainer()[0].verify(request.make_module))


def evaluate(arguments: list[str], purpose: str) -> int:
    options = {"split": "What Module.data is asked for. (default: val)"}
    with _for_run("evaluate", ["RUN_DIR"], arguments, purpose, options) as (request, trainer):
        module = request.make_module()
        trainer.restore(module, request.config.get("checkpoint"))
        results = trainer.evaluate(module, request.config.get("split", "val"))
        _print_yaml({name: np.asarray(value).tolist() for name, value in results.items()})
    return 0


def predict(arguments: list[str], purpose: str) -> int:
    options = {
        "split": "What Module.data is asked for. (default: test)",
        "output": "The .npz file to write.",
        "model": "A key, where the Module builds a dict of models.",
    }
    with _for_run("predict", ["RUN_DIR"], arguments, purpose, options) as (request, trainer):
        output = os.path.expanduser(str(request.config.get("output")))
        if not output.endswith(".npz") or os.path.isdir(output):
            raise ValueError("Name the .npz file to write, as in `--output predictions.npz`.")
        module = request.make_module()
        trainer.restore(module, request.config.get("checkpoint"))
        batches = trainer.predict_batches(
            module, request.config.get("split", "test"), model=request.config.get("model")
        )
        with contextlib.closing(batches):  # type: ignore[type-var]
            if devices.find(trainer.accelerator, trainer.devices, None).team.is_chief:
                shapes = npz.write(output, batches)
                _print(f"Wrote {output}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")
            collections.deque(batches, maxlen=0)  # The other workers compute their shares.
    return 0


def export(arguments: list[str], purpose: str) -> int:
    options = {"call": "The name of a method of the Module, which is served in place of the model."}
    with _for_run("export", ["RUN_DIR", "PATH"], arguments, purpose, options) as (request, trainer):
        chosen = {name: request.config.get(name) for name in ("checkpoint", "call")}
        for folder in trainer.export(request.make_module(), os.path.expanduser(request.words[1]), **chosen):
            _print(f"Wrote {folder}")
    return 0


def runs(arguments: list[str], purpose: str) -> int:
    parser = argparse.ArgumentParser("tf-trainer runs", description=purpose)
    parser.add_argument("folders", nargs="*", default=["runs"], help="Runs, or folders of them. (default: runs)")
    parser.add_argument("--sort", metavar="COLUMN", help="Orders the rows by a column, from low to high.")
    options = parser.parse_args(arguments)
    width = shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None
    _print(table.of_runs(options.folders, options.sort, width))
    return 0


def _for_source(verb: str, arguments: list[str], purpose: str, options: dict[str, str]) -> Request:
    request = Request(arguments, options, SETTINGS)
    if len(request.words) > 1:
        raise ValueError(
            f"{verb} takes one Module, and then flags. Each flag takes one value, as in `--devices [0,1]`."
        )
    request.read_configs()
    if request.words:
        request.config["source"] = request.words[0]
    if request.wants_help:
        request.print_help(f"tf-trainer {verb} SOURCE [flags]", f"{purpose} {_SOURCE}")
        sys.exit(0)
    if "workers" not in options:
        request.config.pop("workers", None)
    return request


@contextlib.contextmanager
def _for_run(
    verb: str, subjects: list[str], arguments: list[str], purpose: str, options: dict[str, str]
) -> Iterator[tuple[Request, Trainer]]:
    """For the verbs that read a run. The Module and the settings are those of its config."""
    request = Request(arguments, options | _OF_A_RUN, _FOR_INFERENCE)
    usage = f"tf-trainer {verb} {' '.join(subjects)} [flags]"
    if request.wants_help:
        request.print_help(usage, f"{purpose} The Module and its flags, such as --module.width, are the run's.")
        sys.exit(0)
    if len(request.words) != len(subjects):
        raise ValueError(f"Name the run's directory, as in `{usage}`.")
    run_dir = os.path.expanduser(request.words[0])
    if directory.stored_seed(run_dir) is None:
        raise FileNotFoundError(f"There is no run in {run_dir}. Give the run_dir of a fit.")
    own = directory.own_file(run_dir, CONFIG)
    reads_own = files.exists(own) and (directory.was_written_by_its_run(own) or not request.has("source"))
    request.read_configs(*([own] if reads_own else []))
    if "source" not in request.config:
        raise ValueError(f"{run_dir} has no {CONFIG}. Give --source file.py:Class, and the Module's flags.")
    for name in {"workers", *SETTINGS} - set(_FOR_INFERENCE):
        request.config.pop(name, None)
    launcher.join()
    with contextlib.nullcontext() if request.has("source") else sources.importing_nothing_from(run_dir):
        trainer, _ = request.make_trainer()
        trainer.run_dir = run_dir
        yield request, trainer


def _print_yaml(values: configs.Config) -> None:
    _print(configs.as_text(values, unicode="utf" in str(getattr(sys.stdout, "encoding", "")).lower()).rstrip("\n"))


def _show(report: Report) -> int:
    _print(errors.without_secrets(str(report)))
    return 0 if report.ok else 1
