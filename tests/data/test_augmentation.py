"""All that a `tf.data` pipeline draws follows from the run's seed, the pass and the position."""

import gc
import random
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Mean, assert_same_run, crash, fit, trainer
from streams import drawn, read

from trainer import TrainerWarning
from trainer.backend import seeds

Dataset = tf.data.Dataset
IMAGE = np.arange(64, dtype="float32").reshape(8, 8, 1)


def uniform(*_):
    return tf.random.uniform([])


def ids(count=6):
    return Dataset.range(count, output_type=tf.float32)


def with_image_ops(_):
    image = tf.image.random_crop(tf.image.random_flip_left_right(IMAGE), [4, 4, 1])
    begin, _, _ = tf.image.sample_distorted_bounding_box([99, 99, 1], tf.zeros([1, 0, 4]), 0, 0.1, None, None, 9, True)
    return tf.reduce_sum(tf.image.random_brightness(image, 0.5)) + tf.cast(begin[0], tf.float32)


def with_other_ops(_):
    counts = [tf.random.poisson([], 9.0), tf.random.gamma([], 2.0), tf.random.truncated_normal([])]
    picks = [tf.random.categorical([[0.0] * 9], 1, tf.int32)[0, 0], tf.random.shuffle(tf.range(9))[0]]
    return tf.add_n(counts) + tf.random.normal([]) + tf.cast(tf.add_n(picks), tf.float32)


def with_layers():
    model = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomTranslation(0.2, 0.2)])
    model(IMAGE)
    return ids().map(lambda _: tf.reduce_sum(model(IMAGE, training=True) * IMAGE), 2)


def with_generators():
    generator = tf.random.Generator.from_non_deterministic_state()
    return ids().map(lambda _: generator.normal([]) + keras.random.normal([]), 2)


def in_python(call):
    return lambda x: tf.reshape(call(lambda _: np.float32(np.random.random() + random.random()), [x], tf.float32), [])


def in_a_loop(_):
    first, second = tf.unstack(tf.map_fn(lambda x: tf.cond(x >= 0, uniform, lambda: x), tf.zeros(2)))
    return first - second


def from_records():
    for number in range(3):
        with tf.io.TFRecordWriter(f"{number}.records") as writer:
            writer.write(str(number))
    records = tf.data.TFRecordDataset(Dataset.list_files("*.records"), num_parallel_reads=2).prefetch(tf.data.AUTOTUNE)
    return records.map(lambda record: tf.strings.to_number(record) + uniform()).repeat()


RANDOM = {
    "files": from_records,
    "a plain map": lambda: ids().map(uniform),
    "tf.image": lambda: ids().shuffle(6).map(with_image_ops, tf.data.AUTOTUNE),
    "other ops": lambda: ids().map(with_other_ops, 2),
    "layers": with_layers,
    "generators": with_generators,
    "a branch in a loop": lambda: ids().map(in_a_loop, 2),
    "a tf.function": lambda: ids().map(tf.function(lambda x: uniform() - uniform()), 2),
    "before a repeat": lambda: ids(3).map(uniform, 2).shuffle(9).repeat(),
    "after a repeat": lambda: ids(3).shuffle(3).repeat().map(uniform, 2).prefetch(3),
    "a cache, repeated": lambda: ids(3).cache().map(uniform, 2).repeat(),
    "interleave": lambda: ids(2).interleave(lambda _: ids(1).map(uniform).repeat(3).shuffle(3), num_parallel_calls=2),
    "flat_map": lambda: ids(2).flat_map(lambda _: Dataset.from_tensor_slices(tf.random.normal([3]))).repeat(),
    "filter": lambda: ids(9).filter(lambda _: uniform() < 0.8).map(uniform).repeat(2),
    "scan": lambda: ids().scan(0.0, lambda total, _: (total + uniform(),) * 2),
    "Dataset.random": lambda: Dataset.random().take(6).map(lambda x: tf.cast(x, tf.float32)),
    "numpy_function": lambda: ids().map(in_python(tf.numpy_function), 2).repeat(),
    "py_function": lambda: ids().map(in_python(tf.py_function), 2),
}


def unseeded(make):
    """As a script makes it before `fit`, with no seed set."""
    with seeds.preserved():
        tf.random.set_seed(None)
        random.seed()
        np.random.seed()
        return make()


def values(batches):
    return [value for batch in batches for value in batch if value != "end"]


@pytest.mark.parametrize("kind", RANDOM)
def test_randomness_resumes_and_is_new_for_each_element_and_pass(opened, kind):
    stream = opened(lambda: unseeded(RANDOM[kind]).batch(2))
    assert stream.caveats() == []
    first = read(stream, 4)
    stream.commit()
    state, rest = stream.get_state(), read(stream, 5)
    resumed = opened(lambda: unseeded(RANDOM[kind]).batch(2))
    resumed.set_state(state)
    assert read(resumed, 5) == rest
    assert len(set(values(first + rest))) == len(values(first + rest))


def test_the_numbers_have_the_ops_distribution_and_follow_the_seed(opened):
    def data():
        return ids(2000).map(lambda _: tf.random.normal([], 3.0) + 10 * uniform(), 2).batch(2000)

    drawn = values(read(opened(data), 1))
    assert (np.mean(drawn), np.var(drawn)) == (pytest.approx(8, abs=0.3), pytest.approx(1 + 100 / 12, rel=0.1))
    assert values(read(opened(data, seed=1), 1)) != drawn


def two_maps(first, second):
    return Dataset.zip(ids().map(first), ids().map(second)).map(tf.subtract)


def two_layers(seed):
    first, second = (keras.layers.RandomTranslation(0.2, 0.2, seed=seed) for _ in range(2))
    return ids().map(lambda _: tf.reduce_sum(tf.abs(first(IMAGE) - second(IMAGE))), 2)


PAIRS = {
    "ops": lambda seed: ids().map(lambda _: tf.random.normal([], seed=seed) - tf.random.normal([], seed=seed), 2),
    "maps": lambda seed: two_maps(*[lambda _: tf.random.normal([], seed=seed)] * 2),
    "layers": two_layers,
}


@pytest.mark.parametrize("kind", PAIRS)
def test_two_draws_are_alike_only_if_given_one_seed_as_an_image_and_its_mask_are(opened, kind):
    assert not any(values(read(opened(lambda: PAIRS[kind](0).batch(6)), 2)))
    assert all(values(read(opened(lambda: PAIRS[kind](None).batch(6)), 2)))


SHUFFLED = {
    "a shuffle": lambda: ids(7).shuffle(4, seed=1).batch(7),
    "repeated": lambda: ids(7).shuffle(4, seed=1).repeat(2).shuffle(3, seed=2).batch(14),
    "zipped with itself": lambda: Dataset.zip(*[ids(7).shuffle(7, seed=1)] * 2).map(lambda a, b: 10 * a + b).batch(7),
    "many stages": lambda: (
        ids(9)
        .shuffle(9, seed=1)
        .enumerate()
        .window(2, drop_remainder=True)
        .flat_map(lambda _, window: window.batch(2))
        .take_while(lambda x: x[0] >= 0)
        .ragged_batch(2)
        .map(lambda rows: rows.to_tensor())
        .unbatch()
        .bucket_by_sequence_length(lambda x: tf.shape(x)[0], [5], [2, 2])
        .rebatch(1)
        .ignore_errors()
        .unbatch()
        .padded_batch(2, [3])
        .concatenate(Dataset.from_tensors(tf.ones((1, 3))))
        .with_options(tf.data.Options())
        .unbatch()
        .unbatch()
        .batch(99, num_parallel_calls=2)
    ),
    "a mix": lambda: Dataset.sample_from_datasets([ids(4).shuffle(4, seed=1), ids(3)], seed=2).batch(7),
}


@pytest.mark.parametrize("kind", SHUFFLED)
def test_seeded_shuffles_have_tensorflows_orders_whoever_else_reads_them(opened, kind):
    plain, shared = unseeded(SHUFFLED[kind]), unseeded(SHUFFLED[kind])
    stream = opened(lambda: shared)
    for _ in range(3):
        assert values(read(stream, 1)) == next(iter(plain)).numpy().tolist()
        list(shared)


def test_a_run_with_another_seed_goes_on_to_the_next_orders(opened):
    plain, shared = unseeded(SHUFFLED["a shuffle"]), unseeded(SHUFFLED["a shuffle"])
    first, second = (next(iter(plain)).numpy().tolist() for _ in range(2))
    assert [values(read(opened(lambda: shared, seed=seed), 1)) for seed in (0, 1, 0)] == [first, second, first]


@pytest.mark.parametrize("frozen", ["a fixed shuffle", "a cache"])
def test_a_split_of_one_shuffle_stays_the_users(opened, frozen):
    def make():
        return ids(20).shuffle(20, 1).cache() if frozen == "a cache" else ids(20).shuffle(20, None, False)

    rows = unseeded(make)
    train, val = opened(lambda: rows.take(15).shuffle(15).batch(15)), opened(lambda: rows.skip(15).batch(5), "val")
    held_out = values(read(val, 1))
    assert sorted(values(read(train, 1)) + held_out) == list(range(20))
    assert held_out == [float(x) for x in rows.skip(15)]
    assert ["seed=" in caveat for caveat in train.caveats()] == [True] * (frozen != "a cache")


def test_a_split_by_a_cached_draw_has_each_example_once(opened):
    rows = unseeded(lambda: ids(60).map(lambda x: (x, tf.random.uniform([]) < 0.5)).cache())

    def part(side):
        chosen = rows.filter(lambda x, drawn: drawn == side)
        return chosen.map(lambda x, drawn: x).batch(60)

    train, val = opened(lambda: part(True)), opened(lambda: part(False), "val")
    assert sorted(values(read(train, 1) + read(val, 1))) == list(range(60))
    assert not opened(lambda: ids().map(uniform).cache().filter(lambda _: True).batch(2)).caveats()


def test_a_split_by_enumerate_and_filter_of_a_changing_shuffle_is_warned_of(opened):
    def held_out(rows):
        return rows.enumerate().filter(lambda index, x: index % 4 == 0).batch(2)

    opened(lambda: held_out(ids().shuffle(6, reshuffle_each_iteration=False)), "val")
    with pytest.warns(UserWarning, match="leaks"):
        opened(lambda: held_out(ids().shuffle(6)), "val")


def test_predictions_line_up_with_the_users_own_pass_over_a_one_time_shuffle():
    class Copies(Ids):
        def build(self):
            return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])

    rows = tf.data.Dataset.from_tensor_slices(np.arange(20, dtype="float32")[:, None])
    (runner := trainer()).fit(module := Copies(np.zeros((1, 1))))
    for dataset in unseeded(lambda: [rows.shuffle(20).cache().batch(8), rows.shuffle(20, None, False).batch(8)]):
        np.testing.assert_array_equal(runner.predict(module, dataset), np.concatenate(list(dataset)))


def test_workers_shard_one_order_of_an_unseeded_shuffle(opened):
    shards = [opened(lambda i=i: unseeded(lambda: ids(20).shuffle(20)).shard(2, i).batch(10), seed=i) for i in (0, 1)]
    assert sorted(values(read(shards[0], 1) + read(shards[1], 1))) == list(range(20))


def test_an_empty_dataset_that_is_shuffled_and_repeated_is_refused():
    with pytest.raises(ValueError, match="is empty"):
        fit(Ids(ids().filter(lambda _: False).shuffle(2).repeat().batch(1)), max_steps=1)


def test_a_repeat_of_unknown_length_never_ends(opened):
    stream = opened(lambda: ids(2).filter(lambda _: True).shuffle(2).repeat().batch(200))
    assert sum(read(stream, 1)[0]) == 100


class Folder(Mean):
    def loss(self, batch, training):
        images, labels = batch
        return super().loss(tf.reduce_mean(images * IMAGE, [1, 2, 3]) / 1e4 + tf.cast(labels, tf.float32), training)


def test_an_image_folder_that_is_augmented_ends_with_the_same_bits_after_a_kill():
    for index in range(10):
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 1), "uint8")
        tf.io.write_file(f"images/{index % 2}/{index}.png", tf.io.encode_png(pixels))

    def images():
        folder = keras.utils.image_dataset_from_directory("images", "inferred", "int", None, "grayscale", 2, (8, 8))
        flip, zoom = keras.layers.RandomFlip(), keras.layers.RandomZoom(0.2)
        return folder.map(lambda x, y: (zoom(flip(x)), y), tf.data.AUTOTUNE).prefetch(2)

    options = {"max_epochs": 3, "devices": 2}
    first = unseeded(images)
    expected = fit(whole := Folder(first), **options)
    crash(Folder(first), 8, run_dir="run", checkpoint_every=7, **options)
    assert_same_run(resumed := Folder(unseeded(images)), fit(resumed, run_dir="run", **options), whole, expected)


def test_files_that_follow_their_labels_resume_in_the_order_that_they_had():
    for index in range(6):
        tf.io.write_file(f"{index}.txt", str(index))

    def files(order):
        listed = Dataset.from_tensor_slices((["cat"] * 6, [f"{index}.txt" for index in order]))
        return Ids(listed.map(lambda label, path: tf.strings.to_number(tf.io.read_file(path))).batch(1))

    crash(files([3, 1, 4, 0, 5, 2]), 3, run_dir="run", checkpoint_every=2, validate_every=1)
    history = fit(files(range(6)), run_dir="run", checkpoint_every=2, validate_every=1)
    assert history.history["id"] == [3, 1, 4, 0, 5, 2]


def test_each_predict_on_an_augmented_dataset_draws_anew():
    fit(module := Mean([1.0]))
    noise = ids().map(uniform).batch(6)
    first, second = (trainer().predict(module, noise, call=lambda x: x) for _ in range(2))
    assert len({*first, *second}) == 12


class Foreign(Dataset):
    """A stage of another library, which cannot be made in a graph."""

    def __init__(self, input_dataset):
        assert tf.executing_eagerly()
        self._input_dataset = input_dataset
        super().__init__(tf.data.experimental.to_variant(input_dataset))

    def _inputs(self):
        return [self._input_dataset]

    @property
    def element_spec(self):
        return self._input_dataset.element_spec


def test_a_pipeline_that_cannot_be_copied_is_read_as_it_is_and_resumes_in_its_order():
    def module():
        return Ids(lambda: Foreign(ids().shuffle(6)).batch(1))

    options = {"max_epochs": 3, "validate_every": 1}
    crash(module(), 9, run_dir="run", checkpoint_every=8, **options)
    assert fit(module(), run_dir="run", **options).history == fit(module(), **options).history


def files():
    for name in "abc":
        Path(f"{name}.txt").write_text(name)
    return Dataset.list_files("*.txt")


def zipped(first, second):
    return Dataset.zip(first, second).map(lambda a, b: tf.cast(a + b, tf.float32)).batch(1)


def two_reads(paths):
    return zipped(paths.map(tf.strings.length), paths.map(lambda path: tf.strings.length(tf.io.read_file(path))))


def sampled(_):
    return tf.cast(tf.random.uniform_candidate_sampler([[0]], 1, 1, True, 9)[0][0], tf.float32)


MISTAKES = {
    "take, skip": (lambda: ids().shuffle(6).take(4).batch(1), lambda: ids().shuffle(6).skip(4).batch(1), "leaks"),
    "skip, take": (lambda: ids().shuffle(6).batch(1).skip(2), lambda: ids().shuffle(6).batch(1).take(2), "leaks"),
    "zip": (lambda: two_reads(files()), None, "pairs do not belong together"),
    "NumPy": (lambda: ids().map(lambda x: x + np.random.normal()).batch(1), None, "every element gets the same"),
    "a coin": (lambda: ids().map(lambda x: -x if random.random() < 0.5 else x).batch(1), None, "when it is traced"),
    "a foreign stage": (lambda: Foreign(ids().map(uniform)).batch(1), None, "a stage that the Trainer cannot seed"),
    "generators": (lambda: ids().interleave(lambda _: drawn(), 2, 1, 2).batch(1), None, "side by side"),
    "a sampler": (lambda: ids().map(sampled).batch(1), None, r"cannot seed them \(UniformCandidateSampler"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_randomness_that_does_not_do_what_it_seems_to_is_told(mistake):
    train, val, message = MISTAKES[mistake]
    with pytest.raises(TrainerWarning, match=message):
        fit(Ids(train, val))


@pytest.mark.parametrize(
    "data",
    [
        lambda: ids().shuffle(6).take(3).batch(1),
        lambda: ids().skip(2).shuffle(6).batch(1),
        lambda: ids().shuffle(6, reshuffle_each_iteration=False).skip(2).batch(1),
        lambda: two_reads(files().cache()),
        lambda: zipped(*[ids().shuffle(6).map(abs)] * 2),
        lambda: zipped(ids().shuffle(6).map(abs), ids().shuffle(6).map(abs)),
        lambda: ids().map(lambda x: tf.random.normal([], seed=np.random.randint(99))).batch(1),
    ],
)
def test_ordinary_pipelines_get_no_warning(opened, data):
    with warnings.catch_warnings(action="error", category=TrainerWarning):
        assert opened(data).caveats() == []


def test_predict_on_a_dataset_that_shuffles_is_told():
    fit(module := Mean([1.0]))
    with pytest.warns(TrainerWarning, match="predictions are in an order"):
        trainer().predict(module, ids().shuffle(6).batch(2))


@pytest.mark.parametrize("seed", [None, 0])
def test_branches_and_nested_functions_draw_apart_unless_given_one_seed(opened, seed):
    def draw():
        return tf.random.uniform([], seed=seed)

    def views(x):
        nested = tf.function(draw)
        return tf.stack([nested(), nested(), tf.cond(x >= 0, draw, lambda: x), tf.cond(x >= 0, draw, lambda: x)])

    def data():
        rows = ids().map(views).batch(3)
        gc.collect()  # Only the map's trace still holds the nested function.
        return rows

    (batch,) = read(opened(data), 1)
    assert [len(set(row)) for row in batch] == [4 if seed is None else 1] * 3
