"""Times training against Keras's `fit` and other peers, and prints Markdown tables.

Each contender has a process of its own, and they train an epoch each in turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import header, row
from works import DEEP, EPOCHS, WORKS

START_UPS = 3
TUNINGS = [{"steps_per_execution": steps, "jit_compile": xla} for steps, xla in ((1, True), (32, True), (32, False))]


class Contender:
    def __init__(self, script, work, python=sys.executable, environment=(), **options):
        self.folder = tempfile.TemporaryDirectory()
        self.process = subprocess.Popen(
            [python, Path(__file__).resolve().with_name(f"{script}.py"), work, json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder.name,
            env=os.environ | dict(environment),
        )
        self.options, self.steps = options, (WORKS | DEEP)[work].steps
        self.times, self.losses = [], []

    def answer(self):
        for line in self.process.stdout:
            if line.startswith("Training"):
                self.options["jit_compile"] = "compile=xla" in line
            if line.startswith("result"):
                answer = json.loads(line.removeprefix("result"))
                self.losses.append(answer["loss"])
                return answer
        raise RuntimeError(f"{self.process.args} ended early")

    def round(self):
        print(file=self.process.stdin, flush=True)
        self.times.append(1000 * self.answer()["seconds"] / self.steps)

    def over(self, other):
        """The ratio of times, taken round by round, as the machine's speed drifts."""
        return statistics.median(mine / theirs for mine, theirs in zip(self.times, other.times, strict=True))

    def close(self):
        self.process.communicate()
        self.folder.cleanup()


def race(teams, rounds):
    """A team is one trainer at several settings. After the first round, those far behind their team's best drop out."""
    everyone = list(dict.fromkeys(contender for team in teams for contender in team))
    try:
        for contender in everyone:
            contender.answer()  # The first epoch compiles, and is not timed.
        for contender in everyone:
            contender.round()
        for team in teams:
            bar = 1.5 * min(contender.times[0] for contender in team)
            team[:] = [contender for contender in team if contender.times[0] < bar]
        running = list(dict.fromkeys(contender for team in teams for contender in team))
        for _ in range(rounds - 1):
            for contender in running:
                contender.round()
    finally:
        for contender in everyone:
            contender.close()


def check_losses(work, contenders):
    """Those of the first timed epoch. Later a model knows its data by heart, and its loss jumps about."""
    losses = [contender.losses[1] for contender in contenders]
    if max(losses) - min(losses) > 0.05 + 0.25 * min(losses):
        print(f"The contenders did not do the same work on {work}: their losses are {losses}.", file=sys.stderr)
        return False
    return True


def teams_for(name, peers, baseline):
    work = WORKS[name]
    plain = Contender("keras_fit", name)
    teams = {
        "ours": [Contender("ours", name)],
        "`fit`": [plain],
        "`fit` at its best": [plain, *(Contender("keras_fit", name, **tuning) for tuning in TUNINGS)],
    }
    if peers and work.form not in ("cached", "shuffled", "waiting"):  # Those time tf.data.
        on_jax = {"python": peers, "environment": {"KERAS_BACKEND": "jax"}}
        teams["`fit` on JAX"] = [Contender("keras_fit", name, **on_jax, steps_per_execution=n) for n in (1, 32)]
        teams["Lightning"] = [Contender("lightning_fit", name, **on_jax)]
    if baseline and not work.lazy:
        teams["the baseline"] = [Contender("ours", name, environment={"PYTHONPATH": baseline})]
    return teams


def compare(names, rounds, peers, baseline):
    """Whether all contenders did the same work."""
    rivals = ["`fit`", "`fit` at its best"]
    if peers:
        rivals += ["`fit` on JAX", "Lightning"]
    if baseline:
        rivals += ["the baseline"]
    header("Work", "ours, ms a step", *(f"speed over {rival}" for rival in rivals))
    agreed = []
    for name in names:
        teams = teams_for(name, peers, baseline)
        race(list(teams.values()), rounds)
        (ours,) = teams["ours"]
        speeds = {rival: f"{min(each.over(ours) for each in team):.2f}" for rival, team in teams.items()}
        row(WORKS[name].title, f"{statistics.median(ours.times):.3g}", *(speeds.get(rival, "") for rival in rivals))
        for rival, team in teams.items():
            for each in team:
                print(f"{rival} {each.options}: {np.round(each.times, 2)} ms", file=sys.stderr)
        agreed.append(check_losses(name, [team[0] for team in teams.values()]))
    return all(agreed)


def start_up():
    def first_step(contender):
        answer = contender.answer()
        contender.close()
        return answer["first"]

    header("Work", "mode", "seconds to the first step", "under `fit`", "ratio")
    for name, mode in (("transformer", "xla"), ("resnet", "graph"), *((name, "graph") for name in DEEP)):
        pairs = []
        for _ in range(1 if name == "deep-500" else START_UPS):  # That one takes minutes.
            ours = first_step(Contender("ours", name, compile=mode))
            pairs.append((ours, first_step(Contender("keras_fit", name, jit_compile=mode == "xla"))))
        ours, theirs = np.median(pairs, axis=0)
        row((WORKS | DEEP)[name].title, mode, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    choices = [*WORKS, "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=choices, help=", ".join(choices))
    parser.add_argument("--rounds", type=int, default=9, choices=range(1, EPOCHS), metavar="N")
    parser.add_argument("--peers", type=os.path.abspath, help="a Python that has Keras, JAX, PyTorch and Lightning")
    parser.add_argument("--baseline", type=os.path.abspath, help="a checkout of another version of tf-trainer")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(choices):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(choices)}")
    chosen = [name for name in arguments.works if name in WORKS]
    agreed = not chosen or compare(chosen, arguments.rounds, arguments.peers, arguments.baseline)
    if "start-up" in arguments.works:
        start_up()
    sys.exit(0 if agreed else 1)
