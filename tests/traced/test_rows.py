"""Tables that are updated by row, against Keras's optimizers run eagerly on dense gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Mean, fit, weights

from trainer import Weighted
from trainer.model import optimizer_templates, tables
from trainer.traced import rows
from trainer.traced.blocks import Blocks

IDS = np.array([[0, 0, 3], [3, 1, 0], [5, 5, 5], [2, -1, 2], [0, 1, 1], [6, 6, 3], [1, 2, 3]])
SIZE = 4


@pytest.fixture(autouse=True)
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(tables, "_LARGE", 0)
    monkeypatch.setattr(tables, "_SLOW", 0)


@pytest.fixture
def row_updates(monkeypatch):
    """Whether each traced update of a table had only some of its rows."""
    seen, real = [], rows.only_rows_move
    monkeypatch.setattr(rows, "only_rows_move", lambda *a: seen.append(a[1] is not None) or real(*a))
    return seen


class Table(Mean):
    def __init__(self, tied=False):
        super().__init__(IDS)
        self.tied = tied

    def build(self):
        start = keras.initializers.RandomNormal(stddev=1, seed=1)
        return keras.Sequential([keras.Input((None,), dtype="int64"), keras.layers.Embedding(9, 2, start)])

    def loss(self, batch, training):
        vectors = self.model(batch)
        if self.tied:
            vectors @= tf.transpose(self.model.layers[0].embeddings)
        return (vectors - 1) ** 2 if self.tied else Weighted(vectors**2, batch != 1) + tf.sin(vectors)


def by_hand(make_optimizer, lazy, tied=False, clip=None):
    table, optimizer = Table().build().weights[0], make_optimizer()
    optimizer.build([table])
    for batch in [IDS[:SIZE], IDS[SIZE:]] * 2:
        with tf.GradientTape() as tape:
            vectors = tf.one_hot(batch % 9, 9) @ table
            if tied:
                loss = tf.reduce_mean((vectors @ tf.transpose(table) - 1) ** 2)
            else:
                loss = tf.reduce_mean(vectors[batch != 1] ** 2) + tf.reduce_mean(tf.sin(vectors))
        gradient = tape.gradient(loss, table)
        state = [variable for variable in [table, *optimizer.variables] if variable.shape == table.shape]
        before = [variable.numpy() for variable in state]
        optimizer.apply([tf.clip_by_norm(gradient, clip) if clip else gradient])
        for variable, old in zip(state, before, strict=True):
            if lazy:
                variable.assign(np.where(np.isin(range(9), batch % 9)[:, None], variable.numpy(), old))
    return table.numpy().ravel()


def trained(make_optimizer, tied=False, **options):
    size = SIZE // options.get("accumulate", 1)
    fit(module := Table(tied), optimizer=make_optimizer, batch_size=size, shuffle=False, max_epochs=2, **options)
    return weights(module)


@pytest.mark.parametrize(
    "options", [{"compile": "xla"}, {"devices": 2, "accumulate": 2}, {"compile": "auto", "accumulate": 2}], ids=str
)
def test_adagrad_by_row_gives_the_dense_result(options, row_updates):
    def make():
        return keras.optimizers.Adagrad(0.5)

    np.testing.assert_allclose(trained(make, clip_norm=0.3, **options), by_hand(make, False, clip=0.3), atol=1e-6)
    assert set(row_updates) == {True}


@pytest.mark.parametrize("kind", optimizer_templates.ELEMENTWISE, ids=lambda kind: kind.__name__)
def test_lazy_optimizers_move_only_the_rows_that_were_read(kind, row_updates):
    def make():
        return kind(0.1, weight_decay=0.5, clipnorm=0.3)

    np.testing.assert_allclose(trained(make, lazy_embeddings=True, compile="eager"), by_hand(make, True), atol=1e-6)
    assert set(row_updates) == {True}


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 2, "compile": "xla"},
        {"accumulate": 2, "compile": "xla"},
        {"update": lambda step: step.apply(step.gradients())},
    ],
    ids=["replicas", "accumulate", "update"],
)
def test_lazy_adam_is_the_same_however_it_runs(options):
    def make():
        return keras.optimizers.Adam(0.1)

    np.testing.assert_allclose(trained(make, lazy_embeddings=True, **options), by_hand(make, True), atol=1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_table_that_is_also_read_densely_gets_the_dense_update(accumulate, row_updates):
    def make():
        return keras.optimizers.Adam(0.1)

    found = trained(make, True, lazy_embeddings=True, accumulate=accumulate)
    np.testing.assert_allclose(found, by_hand(make, False, True), atol=1e-6)
    assert not row_updates


@pytest.mark.parametrize("split", [{}, {"devices": 2}, {"devices": 2, "accumulate": 2}], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adam"])
def test_no_op_of_a_step_gives_a_whole_table(optimizer, split, monkeypatch):
    traces, trace = [], Blocks.function
    monkeypatch.setattr(Blocks, "function", lambda *arguments: traces.append(trace(*arguments)) or traces[-1])
    options = {"lazy_embeddings": optimizer == "adam", "clip_norm": 1.0, "compile": "graph", **split}
    fit(Table(), optimizer=optimizer, batch_size=2, max_steps=1, **options)

    graph = traces[-1].graph.as_graph_def(add_shapes=True)
    nodes = [node for function in graph.library.function for node in function.node_def]
    shapes = [(node.op, tf.TensorShape(shape)) for node in nodes for shape in node.attr["_output_shapes"].list.shape]
    assert any(op == "ResourceGather" for op, _ in shapes)
    assert [op for op, shape in shapes if shape == [9, 2]] == []


@pytest.mark.parametrize(("momentum", "lazy", "moved"), [(0.0, False, 0.2), (0.5, False, 0.3), (0.5, True, 0.2)])
def test_each_optimizer_of_a_shared_table_moves_the_rows_that_its_own_loss_read(momentum, lazy, moved):
    class Shared(Mean):
        def build(self):
            table = keras.layers.Embedding(5, 1, "zeros")
            return {key: keras.Sequential([keras.Input((), dtype="int64"), table]) for key in "ab"}

        def loss(self, batch, training):
            return {"a": -self.model["a"](batch[:, 0]), "b": self.model["b"](batch[:, 1])}

    optimizers = {"a": keras.optimizers.SGD(0.1), "b": keras.optimizers.SGD(0.2, momentum=momentum)}
    module = Shared(np.array([[1, 3], [2, 4]]))
    fit(module, optimizer=optimizers, batch_size=1, shuffle=False, lazy_embeddings=lazy)
    np.testing.assert_allclose(module.model["a"].get_weights()[0][:, 0], [0, 0.1, 0.1, -moved, -0.2], atol=1e-7)


def test_what_is_said_of_lazy_embeddings(capsys):
    fit(Table(), progress=True)
    assert capsys.readouterr().out.count("lazy_embeddings=True") == 1
    with pytest.raises(ValueError, match="Lamb may need them all"):
        fit(Table(), optimizer="lamb", lazy_embeddings=True)
