"""How the command shows a warning, a mistake or a traceback, each without secrets."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from trainer.masking import masked_text, secrets_in
from trainer.messages import TrainerWarning

_MISTAKES = (ValueError, TypeError, OSError, RuntimeError, ImportError, FloatingPointError)
_LIBRARIES = {"trainer", "callbacks", "jsonargparse", "attr", "keras", "tensorflow", *sys.stdlib_module_names}
_SHORTEST_SECRET = 4  # Masking a shorter value would also hide line numbers and words.
_secrets: set[str] = set()


def note_secrets(arguments: Any) -> None:
    """Remembers secret values for masking, as a message may quote one without the name that marks it secret."""
    _secrets.update(secret for secret in secrets_in(arguments) if len(secret) >= _SHORTEST_SECRET)


def without_secrets(text: str) -> str:
    return masked_text(text, _secrets)


def mask_tracebacks() -> None:
    """Masks secrets in tracebacks for the rest of the process, as Python prints one only after `main` has ended."""
    _secrets.clear()
    sys.excepthook = lambda *error: sys.stderr.write(without_secrets("".join(traceback.format_exception(*error))))


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    usual = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *place: Any) -> str:
        is_ours = issubclass(category, TrainerWarning)  # These have no user's line to show.
        return without_secrets(f"Warning: {message}\n" if is_ours else usual(message, category, *place))

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.formatwarning = usual


def is_a_mistake(error: Exception) -> bool:
    """Whether the message alone is enough. An error that passed through the user's code needs its traceback."""
    return isinstance(error, _MISTAKES) and not _passed_through_users_code(error)


def show(message: str) -> None:
    print(f"tf-trainer: error: {without_secrets(message)}", file=sys.stderr)


def _passed_through_users_code(error: BaseException | None) -> bool:
    if error is None:
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_users = any(module.partition(".")[0] not in _LIBRARIES for module in modules)
    return is_users or _passed_through_users_code(error.__cause__)
