"""A mean with weights of its own, and sums of such means."""

from typing import Any, NamedTuple

import attrs


class Term(NamedTuple):
    factors: tuple[Any, ...]
    """Scalar multipliers, not yet multiplied together, as their dtypes may differ."""
    value: Any
    """A `Weighted`, a tensor or a number."""


class _Arithmetic:
    __array_ufunc__ = None  # Makes NumPy defer to `__rmul__` in `np.float32(2) * weighted`.

    def __add__(self, other: Any) -> "SumOfMeans":
        return SumOfMeans(terms_of(self) + terms_of(other))

    def __radd__(self, other: Any) -> "SumOfMeans":
        if isinstance(other, int) and other == 0:  # Where Python's `sum` starts.
            return SumOfMeans(terms_of(self))
        return self + other

    def __mul__(self, factor: Any) -> "SumOfMeans":
        if isinstance(factor, _Arithmetic):
            raise TypeError("A Weighted can be multiplied by a number or a scalar tensor, but not by another Weighted.")
        return SumOfMeans(tuple(Term((*term.factors, factor), term.value) for term in terms_of(self)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "SumOfMeans":
        return self * (1 / divisor)

    def __neg__(self) -> "SumOfMeans":
        return self * -1

    def __sub__(self, other: Any) -> "SumOfMeans":
        return self + -SumOfMeans(terms_of(other))

    def __rsub__(self, other: Any) -> "SumOfMeans":
        return -self + other


@attrs.frozen(eq=False)
class Weighted(_Arithmetic):
    """A value whose mean is sum(values * weights) / sum(weights), over the whole batch.

    Weights with fewer axes than the values line up with the first axes, so [batch] weighs whole rows. It can be scaled
    by a scalar and added to other values, and each term keeps its own weights.

    Example: `Weighted(token_losses, tokens != 0) + 0.3 * Weighted(row_losses, has_label)`
    """

    values: Any
    weights: Any


@attrs.frozen(eq=False)
class SumOfMeans(_Arithmetic):
    terms: tuple[Term, ...]


def terms_of(value: Any) -> tuple[Term, ...]:
    """Any value that `loss` may return, as terms."""
    if isinstance(value, SumOfMeans):
        return value.terms
    return (Term((), value),)
