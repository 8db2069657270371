"""Each private name in trainer/backend still does what the package counts on."""

from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf
from helpers import Rate, fit

from trainer.backend import compatibility, graphs, internals, optimizer_internals, tape_internals, variables


def test_layers_losses_and_masks():
    attention = keras.layers.MultiHeadAttention(1, 2, activity_regularizer="l2", kernel_regularizer="l2")
    x = keras.layers.Embedding(2, 2, mask_zero=True)(ids := keras.Input((2,)))
    model = keras.Model(ids, attention(x, x))
    assert internals.mask_of(model(tf.constant([[1, 0]]))).numpy().tolist() == [[True, False]]
    assert internals.mask_of(tf.ones(1)) is None
    layers = internals.all_layers(model)
    assert attention.query_dense in layers
    assert len(model.losses) == len(internals.added_losses(layers)) + 4  # The four kernels'.
    internals.clear_losses(model)
    assert not internals.added_losses(layers)
    with internals.losses_by_thread(layers):
        model(tf.ones((1, 2)))
        assert internals.added_losses(layers)
        assert not ThreadPoolExecutor().submit(internals.added_losses, layers).result()


def test_the_global_seed_generator():
    previous = internals.global_seed_generator(ours := keras.random.SeedGenerator(1))
    keras.random.normal([1])
    assert internals.global_seed_generator(previous) is ours
    assert ours.state.numpy().tolist() != [1, 0]


def test_losses_and_gradients_on_replicas():
    fit(module := Rate(), devices=2)
    strategy, local = module.model.w.value.distribute_strategy, optimizer_internals.local_class(keras.optimizers.SGD)
    with strategy.scope(), variables.made_locally(everything=True):
        w, optimizer = keras.Variable(0.0), local(1.0, use_ema=True, weight_decay=0.5)
        optimizer.build([w])
        with internals.undivided_losses():
            assert keras.losses.MeanAbsoluteError()(tf.ones((1, 1)), tf.zeros((1, 1))) == 1
    assert internals.whole_variable(w.value.values[1]) is w.value

    def in_a_branch():
        tf.cond(w.value == 0, lambda: optimizer.apply([tf.constant(1.0)], [w]) is None, lambda: True)

    tf.function(lambda: strategy.run(in_a_branch), autograph=False)()
    ((weight, average),) = optimizer_internals.moving_averages(optimizer)
    assert weight is w and average.numpy() == -1
    assert [copy.numpy() for copy in w.value.values] == [-1, -1]


def test_optimizer_settings():
    schedule = keras.optimizers.schedules.LearningRateSchedule()
    source, target = keras.optimizers.AdamW(schedule), keras.optimizers.AdamW()
    assert optimizer_internals.config_without_rate(source)["beta_1"] == 0.9
    assert optimizer_internals.own_rate(source) is schedule
    source.exclude_from_weight_decay(var_names=["bias"])
    optimizer_internals.copy_decay_exclusions(source, target)
    target.apply([tf.zeros(())], [bias := keras.Variable(1.0, name="bias")])
    assert bias.numpy() == 1
    choose = keras.optimizers.OptimizerMap(target)
    assert optimizer_internals.optimizer_map(keras.optimizers.MultiOptimizer(choose))(bias) is target


def test_xla_kernels():
    assert internals.has_xla_kernel("MatMul") and not internals.has_xla_kernel("AsString")

    def in_a_loop():
        return tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, internals.is_tracing_for_xla()), (0, False))[1]

    assert [tf.function(in_a_loop, jit_compile=xla, autograph=False)().numpy() for xla in (True, False)] == [1, 0]


@pytest.mark.parametrize(
    "nest",
    [
        lambda code: code(),
        lambda code: tf.function(code)(),
        lambda code: tf.cond(tf.random.uniform([]) > 0, code, lambda: 0.0),
        lambda code: tf.while_loop(lambda x: x < 1, lambda x: [x + code()], [0.0]),
    ],
)
def test_a_graph_tells_which_variables_it_writes(nest):
    only_read, written = tf.Variable(1.0), tf.Variable(1.0)
    traced = tf.function(lambda: nest(lambda: written.assign_add(only_read) + 0), autograph=False)
    graph = traced.get_concrete_function().graph
    assert len(graphs.variables(graph)) == 2
    assert list(map(id, graphs.written_variables(graph))) == [id(written)]


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (internals.keras_loss, "reduce_values", lambda: None, "losses are divided"),
        (optimizer_internals.TFOptimizer, "assign", lambda self: self.all_reduce(), "sum gradients"),
        (keras.Optimizer, "exclude_from_weight_decay", lambda self, var_names: None, "exclude_from_weight_decay"),
        (internals, "added_losses", lambda layers: [1], "add_loss terms"),
        (tape_internals, "_CALL_STATE", ("current_call_ctx",), "recomputed layer"),
        (tf, "add_n", lambda terms: terms[0], "how sums are traced"),
        (internals, "mask_of", lambda tensor: None, "masks"),
        (internals, "global_seed_generator", lambda generator: None, "global seed generator"),
    ],
)
def test_a_keras_that_has_moved_a_name_is_refused(owner, name, value, message, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    compatibility.check.cache_clear()
    with pytest.raises(RuntimeError, match=message):
        fit(Rate())
