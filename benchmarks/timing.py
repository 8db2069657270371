"""Clocks, and Markdown tables."""

import json
import os
import re
import statistics
import sys
import time
from pathlib import Path


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def ratio(first, second, rounds):
    """The time of one function over that of another, taken round by round, as the machine's speed drifts."""
    ratios = [seconds(first) / seconds(second) for _ in range(rounds)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def peak_megabytes():
    """From Linux's own record. `getrusage` would start from the peak of the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


class Stopwatch:
    """A contender's side of a race: it answers each epoch with a line of JSON, and waits for a line before the next."""

    peak = staticmethod(lambda: None)  # A contender on a GPU sets this to a function that gives its peak bytes.

    def __init__(self):
        self.began, self.first = time.perf_counter(), None

    def step_ended(self):
        self.first = self.first or time.perf_counter() - self.began

    def epoch_ended(self, loss):
        answer = {"seconds": time.perf_counter() - self.began, "first": self.first, "loss": float(loss)}
        print("\nresult", json.dumps(answer | {"peak": self.peak()}), flush=True)
        if not sys.stdin.readline():
            os._exit(0)  # Without freeing the iterators.
        self.began = time.perf_counter()
