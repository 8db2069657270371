"""What `Trainer.check` and `Trainer.verify` found."""

import attrs


@attrs.frozen
class Memory:
    """An estimate of the bytes that one replica needs for a training step."""

    weights: int
    slots: int
    """The optimizer's state."""
    gradients: int
    batch: int
    """The replica's share of one batch."""
    activations: int | None
    """What the forward and backward passes hold at their peak. None where `loss` could not be traced to tell."""
    rows: int | None
    """The examples in the replica's share. `batch` and `activations` grow with them."""

    @property
    def total(self) -> int:
        return self.weights + self.slots + self.gradients + self.batch + (self.activations or 0)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "optimizer slots": self.slots, "gradients": self.gradients}
        parts["the batch" if self.rows is None else f"a batch of {self.rows}"] = self.batch
        listed = ", ".join(f"{name} {_size(size)}" for name, size in parts.items())
        activations = "unknown" if self.activations is None else _size(self.activations)
        return f"about {_size(self.total)} on each replica: {listed}, activations {activations}"


def _size(count: int) -> str:
    unit, factor = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= pair[1])
    return f"{count / factor:,.1f} {unit}" if factor else f"{count} B"


@attrs.frozen
class LayerSize:
    name: str
    parameters: int
    trainable: int


@attrs.frozen
class Report:
    """Problems and notes about a module. Example: `print(Trainer(accelerator="tpu").check(module))`"""

    target: str
    problems: list[str]
    """What will fail, or be wrong."""
    notes: list[str] = attrs.Factory(list)
    """Not faults, but worth knowing, such as that a result depends on how a batch is split."""
    all_clear: str = "no blockers found. The step was traced here, and not run there."
    memory: Memory | None = None
    layers: list[LayerSize] = attrs.Factory(list)
    """The layers with weights of their own. Only `check` fills in `memory` and `layers`."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        if self.ok:
            lines = [f"{self.target}: {self.all_clear}"]
        else:
            lines = [f"{self.target}: {len(self.problems)} problem{'s' if len(self.problems) > 1 else ''} found."]
        lines += [f"- {problem}" for problem in self.problems]
        lines += [f"Note: {note}" for note in self.notes]
        if self.memory:
            lines.append(f"Memory: {self.memory}.")
        return "\n".join([*lines, *self._table_of_layers()])

    def _table_of_layers(self) -> list[str]:
        if not self.layers:
            return []
        total = "Total", sum(each.parameters for each in self.layers), sum(each.trainable for each in self.layers)
        rows = [
            (name, f"{count:,}", f"{trained:,}") for name, count, trained in [*map(attrs.astuple, self.layers), total]
        ]
        rows.insert(0, ("Layer", "Parameters", "Trainable"))
        width = max(len(name) for name, _, _ in rows)
        return [f"{name:<{width}} {count:>14} {trained:>14}" for name, count, trained in rows]
