"""What crosses to the devices, read from TensorFlow's partition graphs. Logical CPUs stand for the accelerators."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, fit
from tensorflow.python.eager import context

from trainer.backend import devices
from trainer.data import open_stream

ROWS = np.ones((60, 7), "float32")


def partition_graphs(run):
    context.enable_run_metadata()
    try:
        run()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    # TensorFlow may first hand over a graph that an earlier test left in its collector.
    *_, block = [each for each in functions if any(node.op == "Stage" for node in each.post_optimization_graph.node)]
    return block


def batches():
    return tf.data.Dataset.from_tensor_slices(ROWS).batch(6)


@pytest.mark.parametrize("data", [ROWS, batches], ids=["arrays", "dataset"])
def test_each_replica_is_sent_its_own_rows_once_and_a_step_ahead(data):
    batch_size = 6 if data is ROWS else None
    block = partition_graphs(lambda: fit(Mean(data), devices=[1, 2], batch_size=batch_size, max_steps=1))
    nodes = {node.name: node for graph in block.partition_graphs for node in graph.node}

    def sources(node):
        """The names of all that it waits for in one turn of the loop."""
        found, pending = set(), [node]
        while pending:
            names = {name.lstrip("^").partition(":")[0] for name in pending.pop().input} - found
            found |= names
            pending += [nodes[name] for name in names if nodes[name].op != "Switch"]
        return found

    sends = [node for node in nodes.values() if node.op == "_Send" and node.device.endswith("CPU:0")]
    pages = [node for node in nodes.values() if node.op == "_Arg" and node.attr["T"].type == tf.float32]
    assert {node.device[-5:] for node in pages} == {"CPU:0"}

    sent = []  # Floats that the host sends in each step.
    for send in sends:
        source = nodes[send.input[0].partition(":")[0]]
        if send.attr["T"].type == tf.float32 and source.name.startswith("while/body") and source.op != "Const":
            sent.append((send.attr["recv_device"].s.decode()[-5:], source.op))
            assert not any(nodes[name].op == "_Recv" for name in sources(send)), "It waits for the step."
    plan_lines = [("CPU:1", "GatherV2"), ("CPU:2", "GatherV2")]
    assert sorted(sent) == sorted([*plan_lines, ("CPU:1", "StridedSlice"), ("CPU:2", "StridedSlice")])


@pytest.mark.parametrize("data", [lambda: ROWS, batches], ids=["arrays", "dataset"])
def test_a_lone_accelerator_holds_its_pages(data):
    stream = open_stream(data(), "data", devices.find("cpu", (1,), None), batch_size=6, seed=0, training=True)
    assert {tensor.device[-5:] for tensor in stream.take(1).tensors} == {"CPU:1"}
    if data is batches:
        assert stream.peek().device.endswith("CPU:1")
    stream.close()
