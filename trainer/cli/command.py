"""The `tf-trainer` command: chooses the verb, and turns a mistake into a message."""

import argparse
import os
import sys
from collections.abc import Sequence

from trainer.backend import exits, workers
from trainer.cli import errors, launcher
from trainer.messages import suggest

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


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit code. Example: `main(["fit", "digits.py:Digits", "--max_epochs", "5"])`"""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or arguments[0] in ("-h", "--help"):
        _overview().print_help()
        return 0 if arguments else 2
    errors.mask_tracebacks()
    first = arguments[0]
    if first in VERBS:
        return _run(first, arguments[1:])
    if first.isalpha() and not os.path.isfile(first):
        errors.show(f"There is no verb {first!r}. {suggest(first, VERBS)}")
        return 2
    return launcher.main(arguments)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-trainer", epilog=_EXAMPLES, formatter_class=argparse.RawTextHelpFormatter)
    verbs = parser.add_subparsers(title="verbs", metavar="VERB")
    for verb, purpose in VERBS.items():
        verbs.add_parser(verb, help=purpose)
    return parser


def _run(verb: str, arguments: list[str]) -> int:
    from trainer.cli import verbs  # Here, so that a cluster's script runs without jsonargparse.

    try:
        with errors.plain_warnings():
            return getattr(verbs, verb)(arguments, VERBS[verb])
    except KeyboardInterrupt:
        return 130
    except workers.WorkerLost as error:
        errors.show(str(error))
        return exits.LOST_WORKER
    except Exception as error:
        if not errors.is_a_mistake(error):
            raise
        errors.show("\n".join([str(error), *getattr(error, "__notes__", ())]))
        return 2
