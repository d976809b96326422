"""`Curve`: one figure over an attempt's time, in a bounded number of points."""

import base64
import math
from array import array

from gpuyard.common.json_types import Json

MOST_POINTS = 240


class Curve:
    """Each point covers one step. When the points run out, neighbours merge and the step doubles."""

    __slots__ = ("_last_s", "_points", "is_peak", "step_s")

    def __init__(self, step_s: float, is_peak: bool = False) -> None:
        """A point is the mean over its step or, with `is_peak`, the highest value in it."""
        self.step_s, self.is_peak = step_s, is_peak
        self._points = array("f")
        """A step without a reading has NaN."""
        self._last_s = 0.0
        """How much of the last step has readings."""

    def add(self, begin_s: float, end_s: float, value: float) -> None:
        """Take a value for a span, which is counted from the attempt's start and follows the last span."""
        while end_s > self.step_s * MOST_POINTS:
            self._double_step()
        points, step_s, seconds = self._points, self.step_s, end_s - begin_s
        # A short span counts in the step that has its middle, and a long one in each that it covers.
        count = int((end_s - (seconds / 2 if seconds < step_s + step_s else step_s)) / step_s) + 1
        if count <= len(points):
            last, last_s = points[-1], self._last_s
            self._last_s += seconds
            points[-1] = (
                max(last, value) if self.is_peak else (last * last_s + value * seconds) / self._last_s
            )
            return
        self._last_s = seconds if seconds < step_s else step_s
        if count > len(points) + 1:
            points.extend([math.nan] * (int(begin_s / step_s) - len(points)))
            points.extend([value] * (count - 1 - len(points)))
        points.append(value)

    def _merged(self, first: float, first_s: float, second: float, second_s: float) -> float:
        if math.isnan(first) or math.isnan(second):
            return second if math.isnan(first) else first
        if self.is_peak:
            return max(first, second)
        return (first * first_s + second * second_s) / (first_s + second_s)

    def _double_step(self) -> None:
        old, step_s = self._points, self.step_s
        self._points = array("f")
        for index in range(0, len(old) - 1, 2):
            is_last = index + 2 == len(old)
            second_s = self._last_s if is_last else step_s
            self._points.append(self._merged(old[index], step_s, old[index + 1], second_s))
            self._last_s += step_s if is_last and not math.isnan(old[index]) else 0
        if len(old) % 2:
            self._points.append(old[-1])
        self.step_s *= 2

    def to_json(self) -> Json:
        values = [
            None if math.isnan(each) else round(each, 2 if each < 100 else None) for each in self._points
        ]
        return {"step_s": self.step_s, "values": values}

    def encode(self) -> list[float | str]:
        """The points are little-endian 32-bit floats in base64, which is far quicker to write than text."""
        return [self.step_s, self._last_s, base64.b64encode(self._points).decode()]

    def restore(self, stored: tuple[float, float, str]) -> None:
        self.step_s, self._last_s, points = stored
        self._points = array("f", base64.b64decode(points))
