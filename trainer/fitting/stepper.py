"""Feeds the compiled loop, and always stops at a step boundary, even after an error."""

from typing import NamedTuple

import numpy as np

from trainer.backend.workers import Team
from trainer.checks import inputs
from trainer.data import Page
from trainer.fitting.feed import Feed
from trainer.fitting.learner import Learner
from trainer.traced.blocks import CAPACITY
from trainer.traced.columns import Records


class Block(NamedTuple):
    """The results of consecutive whole steps, with one line per batch."""

    records: Records
    reported: np.ndarray
    """The rates and the `Scheduled` values."""
    edges: np.ndarray
    """The line at which each step begins, and then the number of lines."""
    ended_pass: bool = False
    error: Exception | None = None
    """What the input or a schedule raised after these steps."""
    input_seconds: float = 0.0
    """Spent waiting for this host's input."""
    compiling_seconds: float = 0.0
    """Spent on tracing and compiling for new forms of page."""

    @property
    def steps(self) -> int:
        return len(self.edges) - 1

    @property
    def ends_badly(self) -> bool:
        return bool(self.steps and self.records.bad[-1])

    def part(self, start: int, stop: int) -> "Block":
        lines = slice(self.edges[start], self.edges[stop])
        records = Records(*(column[lines] for column in self.records))
        return Block(records, self.reported[lines], self.edges[start : stop + 1] - self.edges[start])


class _Job(NamedTuple):
    page: Page
    is_last_batch: np.ndarray
    plan: np.ndarray
    reported: np.ndarray


class Stepper:
    def __init__(self, learner: Learner, feed: Feed, accumulate: int, epochs_are_passes: bool, team: Team) -> None:
        self.feed = feed
        self._learner, self._team = learner, team
        self._accumulate, self._epochs_are_passes = accumulate, epochs_are_passes
        self.failed_mid_step = False
        """Whether the compiled loop has raised, so that the variables may be in the middle of a step."""

    def advance(self, step: int, count: int, epoch: int, rate_scale: float) -> Block:
        """Takes `count` steps, or fewer if the epoch ends, a step is bad, or the input or a schedule raises.

        After a bad step, call `skip` or `take_back`.
        """
        columns, stream = self._learner.records, self.feed.stream
        lines: list[np.ndarray] = []  # One for each batch, as in `reported`.
        reported: list[np.ndarray] = []
        edges, ended_pass, is_bad, error = [0], False, False, None
        waited, compiled = stream.waited_seconds, self._learner.blocks.compiling_seconds
        while len(edges) <= count and not ended_pass and not is_bad:
            done = len(edges) - 1
            try:
                job = self._next_job(step + done, count - done, epoch, rate_scale)
            except Exception as raised:
                error = raised
                self.take_back()
                break
            its_lines = self._run(job, step + done)
            ran, last = len(its_lines), columns.unpack(its_lines[-1])
            runs_again = bool(last.again)  # The step asks for a rerun, as after a float16 overflow.
            is_bad = bool(last.bad) and not runs_again
            ends = np.flatnonzero(job.is_last_batch[:ran]) + 1
            good_ends = ends[:-1] if is_bad or runs_again else ends
            self.feed.move_on(ran, used_up=int(good_ends.max(initial=0)))
            edges += (len(lines) + (good_ends if runs_again else ends)).tolist()
            lines.extend(its_lines)
            reported.extend(job.reported[:ran])
            if runs_again:
                del lines[edges[-1] :], reported[edges[-1] :]
                self.take_back()
            elif job.page.ends_pass and ran == job.page.count:
                ended_pass = self._epochs_are_passes
                try:
                    stream.finish_pass()
                except Exception as raised:
                    error = raised
                    if not is_bad:
                        self.take_back()
                    break

        def table(rows: list[np.ndarray], width: int) -> np.ndarray:
            return np.array(rows[: edges[-1]]).reshape(edges[-1], width)

        return Block(
            columns.unpack(table(lines, columns.width)),
            table(reported, len(self._learner.planner.reported_names)),
            np.array(edges),
            ended_pass,
            error,
            stream.waited_seconds - waited,
            self._learner.blocks.compiling_seconds - compiled,
        )

    def skip(self) -> None:
        self._learner.skip_step()
        self.feed.drop_open_step()

    def take_back(self) -> None:
        """Rolls back the unfinished step, and requeues its batches."""
        if self.feed.open_count:
            self._learner.take_back_step()
        self.feed.take_back_open_step()

    def _next_job(self, step: int, count: int, epoch: int, rate_scale: float) -> _Job:
        """Takes and plans the next page, which holds the batches of at most `count` steps."""
        opened = self.feed.open_count
        most = 1 if self._learner.mode == "eager" else CAPACITY  # Eager code gets its RNGs seeded for each batch.
        page = self.feed.next_page(min(count * self._accumulate - opened, most))
        inputs.check_agreement(self.feed.stream, page, self._team)
        steps, places = np.divmod(opened + np.arange(page.count), self._accumulate)
        is_last_batch = places == self._accumulate - 1
        if self._epochs_are_passes and page.ends_pass:
            is_last_batch[-1] = True  # An epoch's last step takes what is left.
        plan, reported = self._learner.planner.plan(step + steps, places == 0, is_last_batch, epoch, rate_scale)
        self._learner.blocks.function(page, plan)  # Trace here, where a failure leaves the variables untouched.
        return _Job(page, is_last_batch, plan, reported)

    def _run(self, job: _Job, step: int) -> np.ndarray:
        with self._learner.seeded_for(step, self.feed.open_count):
            self.failed_mid_step = True
            (lines,) = self._learner.blocks.run(job.page, job.plan)
            self.failed_mid_step = False
        return lines
