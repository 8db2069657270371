"""The set-up that all verbs share: it seeds, builds, loads the model's state, and only then calls `data`."""

import contextlib
import inspect
import itertools
import zlib
from collections.abc import Callable
from typing import Any, Self

from trainer.backend import allocator, compatibility, seeds
from trainer.backend.hardware import Hardware
from trainer.checks import inputs
from trainer.checks.training import Checks
from trainer.data import Stream, drawn_rows, open_stream, pytorch, tf_data
from trainer.messages import warn
from trainer.model import adapted, built
from trainer.model.loading import Loader
from trainer.module import Module
from trainer.resuming.state import Checkpoint
from trainer.settings import Settings
from trainer.traced import first_trace, float64
from trainer.traced.objective import Objective


class Setup(contextlib.ExitStack):
    """A context manager. On exit it closes the streams and restores the caller's global RNG state."""

    def __init__(
        self,
        settings: Settings,
        module: Module,
        hardware: Hardware,
        seed: int,
        checkpoint: Checkpoint | None = None,
        *,
        trains: bool = False,
        waiting: Callable[[], None] | None = None,
    ) -> None:
        """With `trains`, loads the checkpoint's training weights. Otherwise loads their averages, if it has any.

        `waiting` is called now and then while a stream waits for input.
        """
        super().__init__()
        self.settings, self._module, self._hardware, self.seed = settings, module, hardware, seed
        self._checkpoint, self._trains, self._waiting = checkpoint, trains, waiting
        self.needs_order = False
        """Whether outputs will be matched to inputs by position, as after `predict`."""
        self._opened: list[Stream] = []
        self._seeded = contextlib.ExitStack()
        self._loader: Loader | None = None  # Set while a checkpoint is partly loaded and may still be rejected.

    def __enter__(self) -> Self:
        compatibility.check()
        if self._hardware.kind == "cpu":
            allocator.keep_freed_memory()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._seeded)
            self._seeded.enter_context(seeds.preserved())
            with seeds.lock:
                self._build()
            stack.callback(self._take_back_what_was_loaded)
            self._load()
            self.push(stack.pop_all())
        return self

    def _build(self) -> None:
        settings, module = self.settings, self._module
        existing = built.of(module)
        if existing is None or self._trains:
            seeds.seed_all(self.seed)
        if existing is None:
            precision = settings.precision
            if precision is None and self._checkpoint and not self._trains:
                precision = self._checkpoint.saved.circumstances["precision"]
            self.built = built.build(module, self._hardware, precision, self.seed, adopt=not self._trains)
        else:
            self.built = existing
            self._check_same_devices()
        if self.built.traits.runs_eagerly and settings.compile == "auto":
            self.settings = settings.changed(compile="eager")
        per_model, adds_penalties = settings.has_optimizer_for_each_model, not self.built.traits.loss_has_penalties
        self.objective = Objective(self.built.loss, self.built.models, per_model, adds_penalties)
        self.losses = list(settings.optimizer) if settings.has_optimizer_for_each_model else ["loss"]
        self.checks = Checks(self.built, self.objective, self.losses, settings.validate_on)

    def _check_same_devices(self) -> None:
        hardware, policy, precision = self.built.hardware, self.built.policy.name, self.settings.precision
        if self._trains and (hardware != self._hardware or precision not in (None, policy)):
            raise ValueError(
                f"This module was built for {hardware} in {policy}, and its variables cannot move. "
                "Keep the devices and precision, or make a new module and load the weights with Trainer.restore."
            )
        if precision not in (None, policy):
            warn(f"precision={precision!r} has no effect on a module that was built in {policy}.")

    def _load(self) -> None:
        if self._checkpoint is None:
            return
        self._loader = Loader(self.built, self._checkpoint.saved, self._checkpoint.path, averaged=not self._trains)
        self._loader.load_what_fits()
        if not self._trains and adapted.awaits_adapt(self._module, self._checkpoint.saved.variables):
            with seeds.for_data(self.seed):  # Format 1 kept no input shapes.
                self._module.data("train")
            self._loader.load_what_fits()
        self.built.past.first_rows = self._checkpoint.saved.first_rows
        self._checkpoint = None  # It holds a copy of every variable.

    def finish_resuming(self, variables: dict[str, Any]) -> None:
        """Completes the load for `fit`, once the optimizers' variables exist too."""
        assert self._loader is not None
        self._loader.assign(variables)
        self.built.past.trained = True
        self._loader = None

    def _take_back_what_was_loaded(self) -> None:
        if self._loader is not None:
            self._loader.take_back()

    def finish_loading(self, build_layers: Callable[[], object]) -> None:
        """Completes the load for the read-only verbs. `build_layers` is called if the model is still unbuilt."""
        if self._loader is None:
            return
        self._loader.load_tables()
        if self._loader.lacks_weights():
            build_layers()
        if self._loader.lacks_weights():
            self.trace(self.stream("train", training=True), training=True)
        self._loader.load_all()
        self._loader = None

    def give_back_seeds(self) -> None:
        """Restores the caller's global RNG state early, before the caller's code runs inside this context."""
        self._seeded.close()

    def stream_or_none(self, split: str, training: bool = False, limit: int | None = None) -> Stream | None:
        """Opens a split under the run's seed, or under a derived seed if that would repeat the random training rows."""
        stream, drew = self._split(split, self.seed, training, limit)
        if stream is None or not drew:
            return stream
        past, rows = self.built.past, stream.describe().first_rows()
        if split == "train":
            past.first_rows = drawn_rows.digests(rows)
        elif repeated := drawn_rows.repeated(past.first_rows, rows):
            own, _ = self._split(split, seeds.derived(self.seed, zlib.crc32(split.encode())), training, limit)
            redrawn = own.describe().first_rows() if own else rows
            # Values that repeat under any seed, such as a column of times, are not random.
            if drawn := repeated - drawn_rows.repeated(past.first_rows, redrawn):
                if not drawn_rows.may_be_picked(past.first_rows, rows, redrawn, drawn):
                    return own
                warn(
                    f"A part of data({split!r}) holds the same random draws as data('train'), as each call starts from "
                    "the run's seed. Draw that part from a np.random.default_rng with a seed for each split."
                )
        return stream

    def _split(self, split: str, seed: int, training: bool, limit: int | None) -> tuple[Stream | None, bool]:
        """Opens a split under `seed`. Also returns whether `data` drew from the global RNGs."""
        settings, traits = self.settings, self.built.traits

        def make() -> tuple[Any, seeds.Draws]:
            with seeds.for_data(seed) as draws, pytorch.seeded_by(seed):
                data = self._module.data(split)
                if inspect.isgeneratorfunction(self._module.data):  # Its body must also start under this seed.
                    first = list(itertools.islice(data, 1))
                    data = itertools.chain(first, data) if first else None
                return data, draws

        with self.checks.around_data(self._trains and bool(settings.callbacks)):
            data, draws = make()
        if self._loader:
            self._loader.load_tables()
        if data is None:
            return None, False
        reads_on = training and not settings.callbacks and not settings.max_steps  # Lets prefetch cross epochs.
        stream = self._open(
            data,
            f"data({split!r})",
            training=training,
            shuffle=training and settings.shuffle,
            keep_order=any(getattr(layer, "stateful", False) for layer in self.built.layers),
            reopen=lambda: make()[0],
            limit=limit,
            passes_without_hooks=(settings.max_epochs or 0) if reads_on else 0,
            batch_size=traits.batch_size_of(split) or settings.batch_size,
            seed=(self.seed + traits.order_offset) % 2**32 if training else self.seed,
            allow_nan=traits.allows_nan,
        )
        return stream, draws.happened

    def stream(self, split: str, training: bool = False, limit: int | None = None) -> Stream:
        stream = self.stream_or_none(split, training, limit)
        if stream is None:
            name = type(self._module).__name__
            raise ValueError(f"{name}.data({split!r}) returned None. Return arrays or a dataset for that split.")
        return stream

    def loaded_stream(self, split: str) -> Stream:
        """A split for `evaluate`, with the checkpoint loaded in full."""
        was_unbuilt = self._loader is not None and self._loader.lacks_weights()
        stream = self.stream(split)
        self.finish_loading(lambda: self.trace(stream, training=False))
        if was_unbuilt and adapted.normalizations(self._module):  # A `map` may have captured unloaded statistics.
            stream = self.stream(split)
        return stream

    def validation_streams(self) -> dict[str, Stream]:
        """A stream for each split in `validate_on`. Only "val" may be absent."""
        streams = {}
        for split in self.settings.validate_on:
            find = self.stream_or_none if split == "val" else self.stream
            stream = find(split, limit=self.settings.validation_steps)
            if stream is not None:
                streams[split] = stream
        return streams

    def open(self, inputs: Any, name: str, **options: Any) -> Stream:
        """Opens the inputs of `predict`. Each call gets a new seed, so that random augmentation varies."""
        seed = seeds.derived(self.seed, self.built.past.predictions)
        return self._open(inputs, name, batch_size=self.settings.batch_size, seed=seed, **options)

    def _open(self, data: Any, name: str, **options: Any) -> Stream:
        if self.needs_order and not options.get("training"):
            tf_data.warn_of_shuffled_inputs(data)
            options["keep_order"] = True
        stream = open_stream(
            data,
            name,
            self.built.hardware,
            float64=float64.is_asked_for(self.built.layers),
            while_waiting=self._waiting,
            **options,
        )
        self.callback(stream.close)
        self._opened.append(stream)
        inputs.check_columns(
            stream.dataframe_columns, self.built.past.dataframe_columns, name, options.get("training", False)
        )
        if options.get("training") and stream.dataframe_columns:
            self.built.past.dataframe_columns = stream.dataframe_columns
        return stream

    def warn_of_unused_batch_size(self) -> None:
        inputs.check_batch_size(self.settings.batch_size, self._opened)

    def trace(self, stream: Stream, training: bool, watched: bool = False) -> first_trace.Trace:
        self.checks.refuse_before_tracing()
        watcher = self.checks.watcher if watched else contextlib.nullcontext
        eager = self.settings.compile == "eager"
        return first_trace.of_loss(self.built, self.objective, stream, training, eager, watcher)
