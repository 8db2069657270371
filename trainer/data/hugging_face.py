"""The traps of a Hugging Face `IterableDataset`."""

from typing import Any


def is_stream(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "state_dict")


def has_shuffle_buffer(data: Any) -> bool:
    """Its state leaves that buffer out, so loading it would drop those examples. No public name tells of one."""

    def search(stage: Any) -> bool:
        inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
        return "BufferShuffled" in type(stage).__name__ or any(search(each) for each in inner if each is not None)

    return search(getattr(data, "_ex_iterable", None))
