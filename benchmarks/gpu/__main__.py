"""Times training on one GPU against other trainers, and prints Markdown tables.

It fails if all of a trainer's settings fail on a work, or if the losses disagree. A missed target is only shown.
"""

import argparse
import contextlib
import math
import os
import shutil
import sys
import time

import keras
import tensorflow as tf
from timing import header, row
from train import check_losses

from gpu.contender import Contender
from gpu.works import TINY, WORKS

OURS, DETERMINISTIC, FIT, BARE = "ours", "ours, op determinism", "`fit`", "bare XLA step"
JAX, LIGHTNING = "`fit` on JAX", "Lightning"
SPEED_OVER_BARE, MEMORY_OVER_BARE = 0.95, 1.1  # The targets on heavy works.


def entries(work, peers):
    """A trainer, its script and one of its settings. Heavy works are slow to compile, so they get fewer settings."""
    yield OURS, "on_tensorflow", {"loop": "trainer"}
    yield DETERMINISTIC, "on_tensorflow", {"loop": "trainer", "deterministic": True}
    yield FIT, "on_tensorflow", {"loop": "fit"}  # Takes XLA on a GPU, unless a layer uses cuDNN's RNN.
    yield FIT, "on_tensorflow", {"loop": "fit", "steps_per_execution": 32}
    if not work.is_heavy:
        yield FIT, "on_tensorflow", {"loop": "fit", "steps_per_execution": 32, "jit_compile": False}
    yield BARE, "on_tensorflow", {"loop": "bare"}
    if peers:
        yield JAX, "on_jax", {"python": peers}
        yield LIGHTNING, "on_torch", {"python": peers, "compile_mode": "default"}
        if not work.is_heavy:
            yield JAX, "on_jax", {"python": peers, "steps_per_execution": 32}
            yield LIGHTNING, "on_torch", {"python": peers}


def measure(name, work, tiny, peers):
    """Prints a row for each contender. Returns each trainer's fastest, or None where all its settings failed."""
    best = {}
    with contextlib.ExitStack() as stack:
        started = [
            (trainer, stack.enter_context(Contender(script, name, tiny, **options)))
            for trainer, script, options in entries(work, peers)
        ]
        for _, contender in started:
            contender.wait_for_imports()
        for trainer, contender in started:
            contender.train()
            show(work, trainer, contender)
            leader = best.setdefault(trainer, None)
            if not contender.error and (leader is None or contender.step_seconds < leader.step_seconds):
                best[trainer] = contender
    return best


def show(work, trainer, contender):
    options = contender.options | ({"compile": contender.mode} if contender.mode else {})
    settings = ", ".join(f"{key}={value}" for key, value in options.items() if key not in ("loop", "deterministic"))
    if contender.error:
        row(work.title, trainer, settings, "failed", "", "", "", "")
        print(f"{work.title}, {trainer} ({settings}): {contender.error}", file=sys.stderr)
        return
    speed = f"{work.batch / contender.step_seconds:,.0f}", f"{1000 * contender.step_seconds:.3g}"
    costs = f"{contender.peak_bytes / 1e9:.3f}", f"{contender.first_step_seconds:.1f}"
    row(work.title, trainer, settings, *speed, *costs, f"{contender.losses[1]:.3f}")


def is_sound(name, best):
    """Op determinism may refuse a model, which is a result. The bare step learns one batch, so its loss is its own."""
    if not all(contender for trainer, contender in best.items() if trainer != DETERMINISTIC):
        return False
    trained = [contender for trainer, contender in best.items() if contender and trainer != BARE]
    if not all(math.isfinite(loss) for contender in trained for loss in contender.losses):
        print(f"A loss on {name} is not finite.", file=sys.stderr)
        return False
    return check_losses(name, trained)


def ratio(figure, first, second, at_least=None, at_most=None):
    if not (first and second):
        return "failed"
    value = getattr(first, figure) / getattr(second, figure)
    if at_least:
        return f"{value:.2f} ({'meets' if value >= at_least else 'MISSES'} {at_least:g})"
    if at_most:
        return f"{value:.2f} ({'meets' if value <= at_most else 'MISSES'} {at_most:g})"
    return f"{value:.2f}"


def summarize(results, peers):
    """`results` pairs each work with its trainers' best."""
    rivals = [FIT, BARE, *([JAX, LIGHTNING] if peers else [])]
    header("Our throughput over that of", *rivals)
    for work, best in results:
        targets = {FIT: work.over_fit, BARE: SPEED_OVER_BARE if work.is_heavy else None, JAX: 1, LIGHTNING: 1}
        row(work.title, *(ratio("step_seconds", best[rival], best[OURS], targets[rival]) for rival in rivals))
    header("Our peak memory over that of", *rivals)
    for work, best in results:
        limits = {BARE: MEMORY_OVER_BARE if work.is_heavy else None}
        row(work.title, *(ratio("peak_bytes", best[OURS], best[rival], at_most=limits.get(rival)) for rival in rivals))
    header("Our time to the first step over that of", *rivals)
    for work, best in results:
        row(work.title, *(ratio("first_step_seconds", best[OURS], best[rival]) for rival in rivals))
    header("With op determinism, over without", "time of a step", "peak memory", "time to the first step")
    for work, best in results:
        figures = "step_seconds", "peak_bytes", "first_step_seconds"
        row(work.title, *(ratio(figure, best[DETERMINISTIC], best[OURS]) for figure in figures))


def main():
    parser = argparse.ArgumentParser(prog="python -m gpu", description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--peers", help="a Python that has Keras, attrs, Lightning, and JAX and PyTorch for CUDA")
    parser.add_argument("--tiny", action="store_true", help="small sizes on the CPU, to try the benchmark itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(WORKS):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(WORKS)}")
    if arguments.peers and not shutil.which(arguments.peers):
        parser.error(f"--peers {arguments.peers} is not a program. Give the path of an environment's python.")
    peers = arguments.peers and os.path.abspath(shutil.which(arguments.peers))
    gpus = tf.config.list_physical_devices("GPU")
    if arguments.tiny:
        print("Tiny sizes on a CPU, with the memory of the whole process. These figures say nothing of a GPU.")
    elif gpus:
        print(tf.config.experimental.get_device_details(gpus[0]).get("device_name", gpus[0].name))
    else:
        parser.error('TensorFlow sees no GPU. Check the driver and "tensorflow[and-cuda]", or pass --tiny.')
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}")

    began, works = time.monotonic(), TINY if arguments.tiny else WORKS
    header("Work", "trainer", "settings", "examples a second", "ms a step", "peak GB", "s to the first step", "loss")
    results = {name: measure(name, works[name], arguments.tiny, peers) for name in dict.fromkeys(arguments.works)}
    summarize([(works[name], best) for name, best in results.items()], peers)
    print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.")
    unsound = [name for name, best in results.items() if not is_sound(name, best)]
    if unsound:
        sys.exit(f"Do not rely on the figures for {', '.join(unsound)}: see the errors above.")


if __name__ == "__main__":
    main()
