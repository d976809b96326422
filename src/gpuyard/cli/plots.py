"""Plots that fit into one line of a terminal."""

import math
import sys
from collections.abc import Sequence
from statistics import fmean

_WIDTH = 30
_NOISE = 0.02
_BLOCKS, _PLAIN = "▁▂▃▄▅▆▇█", "_.:-=+*#"


def sparkline(values: Sequence[float | None], steps: float, top: float) -> str:
    """Draw the first values of a span of `steps`. Zero is the lowest mark, and no reading is a space."""
    marks = _BLOCKS if (sys.stdout.encoding or "").lower().startswith("utf") else _PLAIN
    steps = max(steps, len(values))
    width, top = min(_WIDTH, math.ceil(steps)), max([top, *filter(None, values)]) or 1
    line = ""
    for column in range(width):
        first, last = int(column * steps / width), int((column + 1) * steps / width)
        known = [each for each in values[first : max(last, first + 1)] if each is not None]
        line += marks[math.ceil(max(0, fmean(known) / top - _NOISE) * (len(marks) - 1))] if known else " "
    return line
