"""Data that would be read as something other than what the user meant."""

from collections.abc import Iterable, Sequence

from trainer.backend.workers import Team
from trainer.data import Page, Stream
from trainer.data.stream import checksum
from trainer.messages import warn


def check_columns(frames: list[list[str]], known: list[list[str]], name: str, training: bool) -> None:
    """A DataFrame becomes one matrix, so only its labels tell whether the columns are those of training."""
    for labels in frames:
        if labels in known:
            continue
        for trained in known:
            if sorted(labels) == sorted(trained):
                raise ValueError(
                    f"{name} has a DataFrame whose columns are in another order than in training, and the model takes "
                    f"them by position. Select them in that order: frame[{trained}]."
                )
        as_wide = [trained for trained in known if len(trained) == len(labels) and _are_names(trained)]
        if as_wide and _are_names(labels) and not training:
            new = [label for label in labels if label not in as_wide[0]]
            warn(
                f"{name} has a DataFrame with columns that training lacked, {new[:5]}, and the model takes columns by "
                "position. Rename them, or use frame.reindex(columns=..., fill_value=0) with the columns of training."
            )


def _are_names(labels: list[str]) -> bool:
    return labels != [str(index) for index in range(len(labels))]


def check_batch_size(batch_size: int | None, streams: Sequence[Stream]) -> None:
    if batch_size and not any(stream.uses_batch_size for stream in streams):
        warn("batch_size has no effect, as a dataset brings its own batches. Leave it out, or return arrays.")


def check_read_alike(training: Stream, validation: Iterable[Stream]) -> None:
    """Under `overfit_batches`, warns if a second read of the training data gives different batches."""
    if any(checksum(stream.peek()) != checksum(training.peek()) for stream in validation):
        warn(
            "data('train') gave other batches when it was read again, so overfit_batches validates on batches that it "
            "does not train on. Make any generator inside data(), and give random numbers a seed."
        )


def check_agreement(stream: Stream, page: Page, team: Team) -> None:
    """Raises if the workers are about to run different global batches. `Sharded` data is exempt."""
    if team.strategy is None or stream.state_is_local:
        return
    summaries = team.gather([page.count, page.ends_pass, stream.batch_checksum()], "the check of a page")
    counts = {(count, ends_pass) for count, ends_pass, _ in summaries}
    checksums = {checksum for _, _, checksum in summaries}
    if len(counts) > 1 or (None not in checksums and len(checksums) > 1):
        odd = next(name for name, summary in zip(team.names, summaries, strict=True) if summary != summaries[0])
        raise ValueError(
            f"The workers read different batches ({odd} and {team.names[0]}), so examples would be dropped and "
            "repeated. Each must return all of the data, unsharded and in one order: make it inside data(), where "
            "seeds are set, or give it a seed. To have each read its own part, return trainer.Sharded."
        )
