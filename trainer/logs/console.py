"""What a run prints: a bar in a terminal or notebook, and plain lines anywhere else.

An output that is closed or broken, as after `| head` or a lost terminal, never ends training.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 30  # The longest gap between progress lines in a log file.
_SHORT_SECONDS = 2  # A shorter pass shows no progress.
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}"
_COUNTER = "{desc} {unit} {n_fmt} [{elapsed}]{postfix}"


class Console:
    def __init__(self, enabled: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._enabled = enabled
        self._clock = clock
        self._bar: Any = None
        self._total: int | None = None
        self._first_step = 0
        self._began = self._last_line_at = clock()

    def tell(self, line: str) -> None:
        """Prints even with progress off."""
        self._last_line_at = self._clock()
        if sys.stdout is None:
            return
        with _ignoring_broken_output(sys.stdout):
            tqdm.write(_encodable(line), file=sys.stdout)
            sys.stdout.flush()

    def say(self, line: str) -> None:
        if self._enabled:
            self.tell(line)

    def start(self, step: int, total: int | None) -> None:
        self._first_step, self._total = step, total
        self._began = self._last_line_at = self._clock()
        if self._enabled:
            self._bar = _open_bar("", "step", step, total)

    def advance(self, step: int, epoch: int, values: dict[str, float]) -> None:
        if self._bar is not None:
            with _ignoring_broken_output(sys.stdout):
                self._bar.set_description_str(f"epoch {epoch + 1}", refresh=False)
                self._bar.set_postfix_str(_encodable(_listed(values)), refresh=False)
                self._bar.update(step - self._bar.n)
        elif self._is_line_due():
            self.row(step, epoch + 1, values)

    def row(self, step: int, epoch: int, values: dict[str, float]) -> None:
        elapsed = self._clock() - self._began
        times = tqdm.format_interval(elapsed)
        if self._total and self._first_step < step < self._total:
            seconds_a_step = elapsed / (step - self._first_step)
            times += "<" + tqdm.format_interval(seconds_a_step * (self._total - step))
        self.say(f"epoch {epoch}  step {_out_of(step, self._total)}  {_listed(values)}  [{times}]")

    @contextlib.contextmanager
    def passing(self, title: str, total_batches: int | None) -> Iterator[Callable[[int], None]]:
        """Shows the progress of a pass over data. Yields a function to call with the number of batches just done."""
        began = self._clock()
        done, is_shown, bar = 0, False, None

        def advance(batches: int) -> None:
            nonlocal done, is_shown, bar
            done += batches
            elapsed = self._clock() - began
            if not self._enabled or elapsed < _SHORT_SECONDS:
                return
            if not is_shown:
                bar = _open_bar(title, "batch", done, total_batches)
            if bar is not None:
                with _ignoring_broken_output(sys.stdout):
                    bar.update(done - bar.n)
            elif not is_shown or self._is_line_due():
                self.say(f"{title}  batch {_out_of(done, total_batches)}  [{tqdm.format_interval(elapsed)}]")
            is_shown = True

        try:
            yield advance
        finally:
            _close_bar(bar)

    def close(self) -> None:
        _close_bar(self._bar)
        self._bar = None
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:
                with _ignoring_broken_output(stream):
                    stream.flush()

    def _is_line_due(self) -> bool:
        return self._clock() - self._last_line_at > _QUIET_SECONDS


def _encodable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextlib.contextmanager
def _ignoring_broken_output(stream: Any) -> Iterator[None]:
    try:
        yield
    except ValueError:
        pass  # It is closed.
    except OSError:  # A broken pipe: redirect it to devnull, or Python's flush at exit would fail the process.
        with contextlib.suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _open_bar(title: str, unit: str, done: int, total: int | None) -> Any:
    """A progress bar, or None if the output is a file or a pipe."""
    with _ignoring_broken_output(sys.stdout):
        if _is_interactive():
            return tqdm(
                desc=_encodable(title),
                unit=unit,
                initial=done,
                total=total,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format=_BAR if total else _COUNTER,
                miniters=1,
            )
    return None


def _close_bar(bar: Any) -> None:
    if bar is not None:
        with _ignoring_broken_output(sys.stdout):
            bar.close()


def _is_interactive() -> bool:
    """In a terminal or a notebook."""
    if hasattr(sys.stdout, "isatty") and sys.stdout.isatty():
        return True
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _out_of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)


def _listed(values: dict[str, float]) -> str:
    return "  ".join(f"{name.replace('learning_rate', 'rate')} {value:.4g}" for name, value in values.items())
