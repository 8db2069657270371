"""Seeds PyTorch's RNGs, where the user's program has imported it, so that its shuffles and transforms resume."""

import contextlib
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from trainer.backend import seeds
from trainer.data import hugging_face


class TorchRng:
    """The state of PyTorch's global RNG for one split."""

    def __init__(self) -> None:
        self._generator = getattr(sys.modules.get("torch"), "default_generator", None)
        self._state: Any = None

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        if self._generator is None:
            yield
            return
        displaced = self._generator.get_state()
        if self._state is not None:
            self._generator.set_state(self._state)
        try:
            yield
        finally:
            self._state = self._generator.get_state()
            self._generator.set_state(displaced)

    def reseed(self, keys: tuple[int, ...]) -> None:
        """Call it inside `swapped_in`."""
        if self._generator is not None:
            self._generator.manual_seed(seeds.derived(*keys))

    def fingerprint(self) -> Hashable:
        """A fingerprint of PyTorch's, NumPy's and Python's RNG state, which changes with every draw."""
        return seeds.fingerprint(), self._generator and self._generator.get_state().numpy().tobytes()


@contextlib.contextmanager
def seeded_by(seed: int) -> Iterator[None]:
    """Seeds PyTorch's RNG around `module.data`, so that `random_split` gives the same split in every call."""
    rng = TorchRng()
    with rng.swapped_in():
        rng.reseed((seed,))
        yield


def is_loader(data: Any) -> bool:
    return hasattr(data, "batch_sampler") and hasattr(data, "collate_fn")


class LoaderEpochs:
    """Makes a `DataLoader`'s randomness depend only on the pass number, not on earlier passes."""

    def __init__(self, loader: Any) -> None:
        samplers: list[Any] = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
        self._with_epochs = [each for each in (*samplers, loader.dataset) if hugging_face.takes_epochs(each)]
        generators: list[Any] = [getattr(each, "generator", None) for each in (loader, *samplers)]
        self._seeds = {each: each.initial_seed() for each in generators if hasattr(each, "initial_seed")}

    def begin(self, number: int) -> None:
        for each in self._with_epochs:
            each.set_epoch(number)
        for generator, seed in self._seeds.items():
            generator.manual_seed(seeds.derived(seed, number) if number else seed)

    def close(self) -> None:
        for generator, seed in self._seeds.items():
            generator.manual_seed(seed)
