"""Tells user code and overrides from stock Keras."""

from typing import Any


def is_stock(value: Any) -> bool:
    """Whether Keras defines this function, or this object's class."""
    return (getattr(value, "__module__", None) or "").startswith("keras.")


def overrides(instance: Any, method: str, base: type) -> bool:
    """Whether a subclass, or the instance itself, has replaced the method of `base`."""
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method, None)
