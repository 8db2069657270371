"""One process that gets SIGTERM: `signalled_job.py CASE`. It prints "went on" if `fit` returns."""

import multiprocessing
import os
import signal
import sys
import threading
import time

from helpers import Rate, fit

from callbacks import Lambda

case = sys.argv[1]


def terminate(run=None):
    os.kill(os.getpid(), signal.SIGTERM)


def child_codes(count=8):
    """Each child is terminated at once, so that some get the signal before they have run a line."""
    codes = set()
    for _ in range(count):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        child.terminate()
        child.join()
        codes.add(child.exitcode)
    return codes


def fork(run):
    print("in a hook", child_codes())
    thread = threading.Thread(target=lambda: print("in a thread", child_codes()))  # Where data code runs.
    thread.start()
    thread.join()
    terminate()


class Building(Rate):
    def build(self):
        terminate()
        return super().build()


if case == "own handler":
    signal.signal(signal.SIGTERM, lambda number, frame: print("handled, with", *os.listdir("run/checkpoints")))
hook = Lambda(on_step=fork if case == "children" else terminate, every=3)
fit((Building if case == "building" else Rate)(9), run_dir="run", batch_size=1, callbacks=[hook])
print("went on")
