"""A real PyTorch `DataLoader`. These run in an environment that has PyTorch, and are skipped in any other."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import Ids, Net, assert_same_run, crash, fit, regression, trainer
from pytest import approx

torch = pytest.importorskip("torch")
data = torch.utils.data

X, Y = regression(10)


def pairs():
    return data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))


class Rows(data.IterableDataset):
    def __iter__(self):
        return iter(pairs()[index] for index in range(10))

    def __len__(self):
        return 10


@pytest.mark.parametrize(
    ("make", "batch_size"), [(lambda: data.DataLoader(pairs(), 4), None), (pairs, 4), (Rows, 4)], ids=str
)
def test_same_run_and_predictions_as_with_arrays(make, batch_size):
    options = {"shuffle": False, "max_epochs": 2, "devices": 2}
    expected = fit(clean := Net((X, Y), (X, Y)), batch_size=4, **options)
    history = fit(module := Net(make, make), batch_size=batch_size, **options)
    assert_same_run(module, history, clean, expected, 1e-6)
    assert trainer(batch_size=batch_size, devices=2).predict(module, make()) == approx(
        module.model(X).numpy(), abs=1e-6
    )


class Augmented(data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index + torch.rand(()) / 2 + np.random.uniform() / 2


LOADERS = {
    "shuffled": lambda: data.DataLoader(Augmented(), shuffle=True),
    "in processes": lambda: data.DataLoader(Augmented(), shuffle=True, num_workers=1, persistent_workers=True),
    "with a generator": lambda: data.DataLoader(Augmented(), shuffle=True, generator=torch.Generator().manual_seed(1)),
    "no loader": Augmented,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_shuffles_and_transforms_resume_and_leave_the_callers_numbers(kind):
    options = {"max_epochs": 3, "validate_every": 1, "batch_size": 1 if kind == "no loader" else None}

    def module():
        return Ids(LOADERS[kind], LOADERS["no loader" if kind == "no loader" else "shuffled"])

    before = torch.get_rng_state()
    ids = fit(module(), **options).history["id"]
    assert torch.equal(torch.get_rng_state(), before)
    epochs = np.floor(ids).reshape(3, 5).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(5))] * 3 and epochs[0] != epochs[1]
    assert len(set(ids)) == 15
    crash(module(), 9, run_dir="run", checkpoint_every=7, **options)
    torch.rand(3)
    assert fit(module(), run_dir="run", **options).history["id"] == ids


def test_random_split_holds_out_the_same_rows_in_each_call():
    class Split(Ids):
        def data(self, split):
            return data.DataLoader(data.random_split(range(9), [8, 1])[split == "val"])

    history = fit(Split(), validate_every=1).history
    assert sorted([*history["id"], history["val_id"][0]]) == list(range(9))


def test_text_and_dicts_are_collated_and_a_batch_size_leaves_a_loader_alone():
    class Lengths(Ids):
        def loss(self, batch, training):
            words, numbers = batch
            return super().loss(tf.strings.length(words, unit="UTF8_CHAR") + tf.cast(numbers["n"], tf.int32), training)

    loader = data.DataLoader([("a", {"n": 10}), ("éé", {"n": 20})], 2)
    with pytest.warns(match="batch_size has no effect"):
        assert fit(Lengths(loader), batch_size=7).history["id"] == [16.5]
