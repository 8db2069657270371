"""The `tf-trainer` command: chooses the verb, and turns a mistake into a message."""

import argparse
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from trainer.backend import exits, workers
from trainer.cli import launcher
from trainer.masking import masked_text
from trainer.messages import TrainerWarning, suggest

VERBS = {
    "fit": "Train a Module, or resume its run.",
    "evaluate": "Give the results of a run's checkpoint on a split.",
    "predict": "Write a run's predictions for a split to an .npz file.",
    "export": "Write a run's model as a SavedModel, for serving.",
    "check": "Tell what would stop a Module on an accelerator, which need not be here.",
    "verify": "Try in short runs whether a Module repeats, resumes and splits over devices.",
    "runs": "Compare runs in a table: the settings that differ, and the results.",
}
_EXAMPLES = """\
examples:
  tf-trainer fit digits.py:Digits --max_epochs 5 --module.width 64 --run_dir runs/a
  tf-trainer fit --config runs/a/config.yaml --run_dir runs/b
  tf-trainer evaluate runs/a --split test --checkpoint best
  tf-trainer export runs/a served/1 --checkpoint best
  tf-trainer runs runs/

`tf-trainer VERB --help` lists a verb's flags. `tf-trainer [--workers N] script.py` runs a script on a cluster."""

_MISTAKES = (ValueError, TypeError, OSError, RuntimeError, ImportError, FloatingPointError)
_LIBRARIES = {"trainer", "callbacks", "jsonargparse", "attr", "keras", "tensorflow", *sys.stdlib_module_names}


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit code. Example: `main(["fit", "digits.py:Digits", "--max_epochs", "5"])`"""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("-h", "--help"):
        _overview().print_help()
        return 0 if arguments else 2
    first = arguments[0]
    if first in VERBS:
        return _run(first, arguments[1:])
    if first.isalpha() and not os.path.isfile(first):
        return _fail(f"There is no verb {first!r}. {suggest(first, VERBS)}")
    return launcher.main(arguments)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-trainer", epilog=_EXAMPLES, formatter_class=argparse.RawTextHelpFormatter)
    verbs = parser.add_subparsers(title="verbs", metavar="VERB")
    for verb, purpose in VERBS.items():
        verbs.add_parser(verb, help=purpose)
    return parser


def _run(verb: str, arguments: list[str]) -> int:
    from trainer.cli import verbs  # Here, so that a cluster's script runs without jsonargparse.

    usual = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any) -> str:
        if issubclass(category, TrainerWarning):  # No line of the user's led here.
            return f"Warning: {message}\n"
        return usual(message, category, *place)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        return getattr(verbs, verb)(arguments, VERBS[verb])
    except KeyboardInterrupt:
        return 130
    except workers.WorkerLost as error:
        _fail(str(error))
        return exits.LOST_WORKER
    except _MISTAKES as error:
        if _passed_through_users_code(error):
            raise
        return _fail("\n".join([str(error), *getattr(error, "__notes__", ())]))
    finally:
        warnings.formatwarning = usual


def _passed_through_users_code(error: BaseException | None) -> bool:
    """Then a traceback shows them their line."""
    if error is None:
        return False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return True
    return _passed_through_users_code(error.__cause__)


def _fail(message: str) -> int:
    print(f"tf-trainer: error: {masked_text(message)}", file=sys.stderr)
    return 2
