"""Reads data on a pod of two hosts with two TPU cores each, and writes what it saw."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, trainer
from stand_ins import pod, tpu
from streams import Items

from trainer import Sharded
from trainer.backend.hardware import Hardware
from trainer.data import open_stream

strategy = tpu.StandIn(pytest.MonkeyPatch()).strategy(2, pod.connect(2))
ROWS = np.arange(15, dtype="float32")
seen = {}


def shards(repeats=1):
    """The first host has 0 to 8, and the second 9 to 14. A single shard has them all."""

    def dataset(shard):
        rows = np.split(ROWS, [9] * (shard.count - 1))[shard.index]
        return tf.data.Dataset.from_tensor_slices(rows).repeat(repeats).batch(4 // shard.count)

    return Sharded(dataset)


def opened(data, hardware=None):
    return open_stream(
        data, "data", hardware or Hardware("tpu", strategy=strategy), batch_size=4, seed=0, training=True
    )


for name, data in {"shards": shards(), "arrays": ROWS, "by index": Items(15, np.float32)}.items():
    stream = opened(data)
    page = stream.take(1)
    parts = page.form.to_divide(page.tensors, page.start).parts
    seen[name] = {
        "hosts": [tf.DeviceSpec.from_string(tensor.device).task for tensor in page.tensors],
        "rows": [part.numpy().tolist() for part in parts],
    }
    stream.close()

on_one_host, on_the_pod = opened(shards(), Hardware("cpu")), opened(shards())
on_one_host.take(1)
on_the_pod.set_state(on_one_host.get_state())
seen["begun with one shard"] = on_the_pod.peek().numpy().tolist()

options = {"strategy": strategy, "accelerator": "auto", "validate_every": 1}
history = trainer(max_steps=4, run_dir="ending", **options).fit(Ids(shards))
history = trainer(max_steps=6, run_dir="ending", **options).fit(module := Ids(shards))
seen["ending"] = history.history["id"]
seen["predicted"] = trainer(**options).predict(module, shards(), call=lambda x: x + 0).tolist()
trainer(max_steps=4, run_dir="endless", **options).fit(Ids(lambda: shards(-1)))
seen["endless"] = trainer(max_steps=5, run_dir="endless", **options).fit(Ids(lambda: shards(-1))).history["id"]
Path("seen.json").write_text(json.dumps(seen))
os._exit(0)
