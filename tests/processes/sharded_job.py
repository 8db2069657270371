"""One of two workers. It reads its own rows in several ways, and writes what it saw."""

import json
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import Ids, Mean, Net, regression, sgd, trainer, weights
from streams import Items

from trainer import TrainerWarning
from trainer.backend import devices
from trainer.data import Sharded, open_stream

Dataset = tf.data.Dataset
hardware = devices.find("cpu", "auto", None)
seen = {}


def uneven(shard):
    """Worker 0 has 0 to 6, and worker 1 has 100 to 102."""
    return Dataset.range(100 * shard.index, 100 * shard.index + 7 - 4 * shard.index).batch(2)


def one_pass(data, batch_size=None):
    """For each batch, each worker's count and this worker's rows."""
    stream = open_stream(data, "data", hardware, batch_size=batch_size, seed=0)
    batches, has_ended = [], False
    try:
        while not has_ended:
            page = stream.take(3)
            has_ended = page.ends_pass
            for index in range(page.count):
                rows, counts, _ = page.form.to_divide(page.tensors, index)
                rows = rows[: counts[hardware.team.rank]]
                batches.append([counts.numpy().tolist(), rows.numpy().tolist()])
    except Exception as error:
        return [len(batches), type(error).__name__, str(error)]
    finally:
        stream.close()
    return batches


def failing(shard):
    yield from np.ones((2, 1))
    if shard.index == 1:
        raise KeyError("a bad record")
    yield from np.ones((9, 1))


def shuffled():
    return Sharded(lambda shard: uneven(shard).unbatch().shuffle(7).batch(2).map(lambda x: tf.cast(x, tf.float32)))


def endless():
    return Sharded(lambda shard: shuffled().function(shard).repeat())


seen["uneven"] = one_pass(Sharded(uneven))
seen["arrays"] = one_pass(np.arange(5), batch_size=4)
seen["shards of arrays"] = one_pass(Sharded(lambda shard: np.arange(3) + 10 * shard.index), batch_size=5)
seen["failing"] = one_pass(Sharded(failing))

module = Mean(shuffled, shuffled)
history = trainer(optimizer=sgd(0.5), accumulate=4, run_dir="mean").fit(module)
seen["mean"] = [module.w, history.history["val_loss"]]
seen["predicted"] = trainer().predict(module, Sharded(uneven), call=lambda x: x + 0).tolist()

# The padding of the empty shard is zeros, whose logarithm is not finite.
module = Mean(Sharded(lambda shard: Dataset.from_tensor_slices([1.0, np.e**2]).take(2 * shard.index).batch(2)))
module.loss = lambda batch, training: (module.model(batch) - tf.math.log(batch)) ** 2
trainer(optimizer=sgd(0.5), run_dir="empty").fit(module)
seen["empty"] = module.w

for data, stop in ((shuffled, 7), (endless, 3)):
    name, options = data.__name__, {"max_steps": 10, "validate_every": 1}
    unbroken = trainer(**options, run_dir=f"unbroken {name}").fit(Ids(data)).history["id"]
    trainer(**options | {"max_steps": stop}, run_dir=name).fit(Ids(data))
    seen[name] = [unbroken, trainer(**options, run_dir=name).fit(Ids(data)).history["id"]]

X, Y = regression(9)
loaded = []
pairs = Items(9, lambda index: loaded.append(index) or (X[index], Y[index]))
module = Net(pairs, (X, Y), lambda: [keras.layers.BatchNormalization(synchronized=True)])
history = trainer(batch_size=4, shuffle=False, max_epochs=2, optimizer=sgd(0.1), run_dir="indexed").fit(module)
seen["indexed"] = [sorted(set(loaded)), weights(module).tolist(), history.history["val_loss"]]
seen["predicted rows"] = trainer(batch_size=4).predict(module, X, call=lambda x: x[:, 0]).tolist()


def sharded_by_hand():
    rows = Dataset.from_tensor_slices(np.zeros(8, "float32")).shard(2, hardware.team.rank)
    return rows.map(lambda x: x + hardware.team.rank).batch(2)


warnings.simplefilter("ignore", TrainerWarning)
try:
    trainer(run_dir="by hand").fit(Mean(sharded_by_hand))
except ValueError as error:
    seen["by hand"] = str(error)
try:
    trainer(run_dir="infinite", batch_size=4, shuffle=False, max_bad_steps=0).fit(Mean(np.float32([1, 2, 3, np.inf])))
except FloatingPointError as error:
    seen["infinite"] = str(error)
Path(f"seen.{hardware.team.rank}.json").write_text(json.dumps(seen))
