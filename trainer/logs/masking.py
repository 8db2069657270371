"""Moved to trainer.masking."""

from trainer.masking import MASK, masked

__all__ = ["MASK", "masked"]
