"""Evaluation on a CPU runs two batches at once."""

import pytest
import tensorflow as tf
from helpers import Net, fit, regression, trainer
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction


@pytest.fixture
def called_nodes(monkeypatch):
    """The nodes of each traced function that the host calls from here on."""
    nodes, call = [], ConcreteFunction._call_flat

    def record_and_call(function, *arguments, **options):
        if tf.executing_eagerly():
            graph = function.graph.as_graph_def()
            nodes.extend([*graph.node, *(node for inner in graph.library.function for node in inner.node_def)])
        return call(function, *arguments, **options)

    monkeypatch.setattr(ConcreteFunction, "_call_flat", record_and_call)
    return nodes


def test_evaluate_runs_two_batches_side_by_side(called_nodes):
    fit(module := Net(val=regression), max_steps=1)
    called_nodes.clear()
    trainer(batch_size=2).evaluate(module)
    assert {node.attr["parallel_iterations"].i for node in called_nodes if node.op == "While"} == {2}
