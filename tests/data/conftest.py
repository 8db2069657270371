import pytest

from trainer.backend import seeds
from trainer.backend.hardware import Hardware
from trainer.data import open_stream, pytorch


@pytest.fixture
def opened():
    """Opens what a function returns, as a run does."""
    streams = []

    def open_(make, split="train", **options):
        def data():
            with seeds.for_data(0), pytorch.seeded_by(0):
                return make()

        options = {"batch_size": 2, "seed": 0, "training": split == "train", "shuffle": split == "train", **options}
        streams.append(open_stream(data(), f"data({split!r})", Hardware("cpu"), reopen=data, **options))
        return streams[-1]

    with seeds.preserved():
        yield open_
        for stream in streams:
            stream.close()
