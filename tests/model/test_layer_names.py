import keras
from helpers import Net, trainer


def test_layers_that_the_user_numbered_from_one_keep_their_numbers():
    class Stage(keras.layers.Dense):
        pass

    report = trainer(compile="eager").check(Net(middle=lambda: [Stage(2, name=f"stage_{n}") for n in (1, 2)]))
    assert [layer.name for layer in report.layers] == ["dense", "stage_1", "stage_2", "dense_1"]
