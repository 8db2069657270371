"""The Trainer on a work. As a contender: `ours.py WORK OPTIONS`, with the options as JSON."""

import json
import sys
import threading

import tensorflow as tf
from keras_fit import dataset
from timing import Stopwatch
from works import DEEP, EPOCHS, WORKS, cross_entropy

from callbacks import Lambda
from trainer import Callback, Module, Trainer


class Classifier(Module):
    def __init__(self, work, data=None):
        self.work, self.examples = work, data

    def build(self):
        return self.work.model()

    def loss(self, batch, training):
        return cross_entropy(batch[1], self.model(batch[0], training=training))

    def data(self, split):
        if split == "val":
            return None
        return self.work.arrays() if self.examples is None else self.examples


def settings(work):
    chosen = {"optimizer": work.optimizer, "max_epochs": EPOCHS, "seed": 0}
    if work.form == "arrays":
        chosen["batch_size"] = work.batch
    if work.lazy:
        chosen["lazy_embeddings"] = True
    return chosen


class Training:
    """A `fit` in a thread of its own. Each call lets it run one epoch."""

    def __init__(self, module, folder, callbacks=(), **options):
        self.may_go, self.has_ended = threading.Semaphore(0), threading.Semaphore(0)
        callbacks = [*callbacks, Lambda(on_epoch_end=self._pause)]
        options = settings(module.work) | {"seed": None, "max_epochs": 20 * EPOCHS} | options
        trainer = Trainer(run_dir=folder, progress=False, callbacks=callbacks, **options)
        self.thread = threading.Thread(target=trainer.fit, args=[module], daemon=True)
        self.thread.start()
        self._wait()

    def _pause(self, run):
        self.has_ended.release()
        self.may_go.acquire()

    def _wait(self):
        while not self.has_ended.acquire(timeout=1):
            if not self.thread.is_alive():
                raise RuntimeError("The run ended early.")

    def __call__(self):
        self.may_go.release()
        self._wait()


def contend(work, **options):
    class First(Callback):
        every = 1

        def on_step(self, run):
            watch.step_ended()
            self.every = None

    module = Classifier(work, work.arrays() if work.form == "arrays" else dataset(work))
    tf.constant(0)  # The runtime starts before the clock does.
    watch = Stopwatch()
    callbacks = [First(), Lambda(on_epoch_end=lambda run: watch.epoch_ended(run.metrics["loss"]))]
    Trainer(callbacks=callbacks, **settings(work), **options).fit(module)


if __name__ == "__main__":
    contend((WORKS | DEEP)[sys.argv[1]], **json.loads(sys.argv[2]))
