"""Moved to `trainer.module`."""

from trainer.module import KerasModule

__all__ = ["KerasModule"]
