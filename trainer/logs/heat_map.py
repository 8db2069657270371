"""Draws a matrix as a picture, with NumPy alone."""

import numpy as np

_SIDE = 768  # The largest width or height of the grid of cells, in pixels.
_CARD = 175  # Pixels. TensorBoard shrinks a taller grid, which blurs the digits.
_DOT = 2  # Pixels for each dot of a glyph.
_WIDTH, _HEIGHT = 4 * _DOT, 5 * _DOT  # Of a glyph, with the space after it.
_WHITE, _BLACK, _BLUE, _RED, _GREY = np.array([[255] * 3, [0] * 3, [10, 60, 140], [170, 20, 30], [160] * 3])
# Each octal digit is a line of three dots, from the top down.
_GLYPHS = {
    **{"0": "75557", "1": "26227", "2": "71747", "3": "71717", "4": "55711", "5": "74717", "6": "74757"},
    **{"7": "71111", "8": "75757", "9": "75717", ".": "00002", "-": "00700", "+": "02720", "e": "25743"},
}


def draw(array: np.ndarray) -> np.ndarray:
    """RGB pixels: white for 0, blue above, red below, and grey for NaN. Indices and values are written where they fit.

    The axes before the last are stacked as rows.
    """
    matrix = np.atleast_2d(np.asarray(array, np.float64))
    matrix = matrix.reshape(-1, matrix.shape[-1])
    is_finite = np.isfinite(matrix)
    values = np.where(is_finite, matrix, 0)
    shade = values / (np.abs(values).max() or 1)

    room = [_SIDE // count for count in matrix.shape]
    has_room = room[0] >= 2 * _HEIGHT and room[1] >= 3 * _WIDTH
    texts = {place: _number(matrix[place]) for place in zip(*np.nonzero(is_finite), strict=True)} if has_room else {}
    width = max(1, min(room[1], max([3, *map(len, texts.values())]) * _WIDTH + 2 * _DOT))
    height = max(1, min(room[0], width, max(_CARD // len(matrix), _HEIGHT + _DOT)))

    highest, lowest, known = _shrunk(shade), -_shrunk(-shade), ~_shrunk(~is_finite)
    shown = np.where(highest >= -lowest, highest, lowest)
    colours = _WHITE + np.abs(shown)[..., None] * (np.where(shown[..., None] < 0, _RED, _BLUE) - _WHITE)
    cells = np.where(known[..., None], colours, _GREY).astype(np.uint8).repeat(height, 0).repeat(width, 1)
    top, left = 2 * _HEIGHT, (len(str(len(matrix))) + 1) * _WIDTH
    picture = np.pad(cells, [(top, _HEIGHT), (left, 3 * _WIDTH), (0, 0)], constant_values=255)

    down, across = (pixels / count for pixels, count in zip(cells.shape, matrix.shape, strict=False))
    for row in _ticks(len(matrix), down, _HEIGHT + _DOT):
        _write(picture, str(row), top + (row + 0.5) * down, left / 2, _BLACK)
    for column in _ticks(matrix.shape[1], across, (len(str(matrix.shape[1])) + 1) * _WIDTH):
        _write(picture, str(column), top / 2, left + (column + 0.5) * across, _BLACK)
    if all(len(text) * _WIDTH < width for text in texts.values()):
        for (row, column), text in texts.items():
            ink = _WHITE if abs(shade[row, column]) > 0.55 else _BLACK
            _write(picture, text, top + (row + 0.5) * height, left + (column + 0.5) * width, ink)
    return picture


def _shrunk(matrix: np.ndarray) -> np.ndarray:
    """Max-pools a matrix that has more cells than there are pixels."""
    for axis, count in enumerate(matrix.shape):
        matrix = np.maximum.reduceat(matrix, range(0, count, -(-count // _SIDE)), axis)
    return matrix


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _ticks(count: int, pixels_each: float, pixels_needed: int) -> range:
    strides = (first * 10**power for power in range(10) for first in (1, 2, 5))
    return range(0, count, next(stride for stride in strides if stride * pixels_each >= pixels_needed))


def _write(picture: np.ndarray, text: str, y: float, x: float, ink: np.ndarray) -> None:
    """Centres the text on (y, x)."""
    dots = [[int(_GLYPHS[letter][line]) & bit for letter in text for bit in (4, 2, 1, 0)] for line in range(5)]
    mask = np.array(dots, bool).repeat(_DOT, 0).repeat(_DOT, 1)
    top, left = int(y - _HEIGHT / 2), int(x - mask.shape[1] / 2) + 1
    picture[top : top + _HEIGHT, left : left + mask.shape[1]][mask] = ink
