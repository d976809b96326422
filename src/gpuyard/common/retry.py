"""The loop that tries something again, or polls for it, with growing pauses and a time limit."""

from __future__ import annotations

from time import monotonic, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


def pauses(first_s: float = 0.1, longest_s: float = 5.0) -> Iterator[float]:
    """Yield pauses that double up to the longest, without end. Asynchronous loops sleep for these."""
    pause_s = first_s
    while True:
        yield pause_s
        pause_s = min(2 * pause_s, longest_s)


class Retrier:
    """Repeats a step until it succeeds or `limit_s` has passed. The step always runs at least once."""

    def __init__(self, limit_s: float, first_pause_s: float = 0.25, longest_pause_s: float = 15) -> None:
        self.limit_s = limit_s
        self._first_pause_s = min(first_pause_s, longest_pause_s)
        self._longest_pause_s = longest_pause_s

    def __iter__(self) -> Iterator[float]:
        """Yield the seconds elapsed before each try: at once, after each pause, and last at the limit."""
        start = monotonic()
        yield 0
        for pause_s in pauses(self._first_pause_s, self._longest_pause_s):
            left_s = start + self.limit_s - monotonic()
            if left_s <= 0:
                return
            sleep(min(pause_s, left_s))
            yield monotonic() - start

    def until(self, condition: Callable[[], object]) -> bool:
        """Poll the condition, and return whether it came true in time."""
        return any(condition() for _ in self)
