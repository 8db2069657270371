"""Runs the named cases on a pod of two hosts with two TPU cores each, and writes CASE.json, or CASE.error."""

import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import Mean, fit
from stand_ins import cases, pod, tpu

hosts = pod.connect(2)
strategy = tpu.StandIn(pytest.MonkeyPatch()).strategy(2, hosts)
for case in getattr(cases, sys.argv[1]):
    try:
        found = case({"strategy": strategy, "accelerator": "auto", "run_dir": case.__name__})
        Path(f"{case.__name__}.json").write_text(json.dumps(found))
    except Exception:
        Path(f"{case.__name__}.error").write_text(traceback.format_exc())
try:
    generated = tf.data.Dataset.from_generator(lambda: [[1.0] * 4], output_signature=tf.TensorSpec([4]))
    fit(Mean(generated), strategy=strategy, accelerator="auto")
except ValueError as error:
    Path("generator.txt").write_text(str(error))
os._exit(0)
