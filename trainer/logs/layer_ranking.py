"""Names the layers whose statistics stand out. A chart of all layers hides them, as TensorBoard ignores outliers."""

import math
from collections.abc import Iterable, Mapping

_SHOWN = 3


def text(kinds: Iterable[str], point: Mapping[str, float]) -> str:
    """A Markdown code block, so that names stay text. `point` has a value for each "<kind>/<layer>"."""
    return "\n".join(f"    {line}" for kind in kinds for line in _extremes(kind, point))


def _extremes(kind: str, point: Mapping[str, float]) -> list[str]:
    values = {tag.partition("/")[2]: value for tag, value in point.items() if tag.startswith(f"{kind}/")}
    ranked = sorted(values, key=lambda layer: -math.inf if math.isnan(values[layer]) else -values[layer])
    rows = [(values[layer], layer) for layer in ranked]
    if len(rows) > 2 * _SHOWN + 1:
        rows[_SHOWN:-_SHOWN] = [(rows[len(rows) // 2][0], f"(the median of {len(rows)} layers)")]
    return [f"{kind}, highest first:", *(f"{value:10.3g}  {' '.join(name.split())}" for value, name in rows), ""]
