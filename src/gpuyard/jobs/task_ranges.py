"""The task numbers of an array job, and sets of its tasks that stay small for any length."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise

from gpuyard.common.errors import RefusedError

MAX_TASKS = 10_000_000
MAX_LISTED = 100_000
"""The most numbers and ranges in an array's list."""
_MAX_SCATTERED = 10_000
_RANGE = r"([0-9]{1,18})(?:[-:]([0-9]{1,18})(?::([0-9]{1,18}))?)?"


class TaskNumbers:
    """A job's task numbers in rising order. A task's position is its index here."""

    __slots__ = ("_offsets", "_starts", "ranges")

    def __init__(self, ranges: Iterable[range]) -> None:
        """Each range must end before the next begins."""
        self.ranges = tuple(_merged(ranges))
        self._starts = [each.start for each in self.ranges]
        self._offsets = [0, *accumulate(map(len, self.ranges))]

    @property
    def step(self) -> int:
        """The step of a single range. A list has the step 1."""
        return self.ranges[0].step if len(self.ranges) == 1 else 1

    def __len__(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __getitem__(self, position: int) -> int:
        position += len(self) if position < 0 else 0
        at = bisect_right(self._offsets, position) - 1
        return self.ranges[at][position - self._offsets[at]]

    def __contains__(self, number: int) -> bool:
        return number in self.ranges[bisect_right(self._starts, number) - 1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskNumbers) and self.ranges == other.ranges

    def __hash__(self) -> int:
        return hash(self.ranges)

    def __str__(self) -> str:
        return format_range(self.ranges[0]) if len(self.ranges) == 1 else _listing(self.ranges)

    def index(self, number: int) -> int:
        at = bisect_right(self._starts, number) - 1
        return self._offsets[at] + self.ranges[at].index(number)

    def between(self, start: int, stop: int) -> Iterator[range]:
        """The numbers from one position up to another."""
        for at in range(bisect_right(self._offsets, start) - 1, len(self.ranges)):
            if (offset := self._offsets[at]) >= stop:
                return
            yield self.ranges[at][max(0, start - offset) : stop - offset]

    def spans_of(self, wanted: range) -> Iterator[tuple[int, int]]:
        """The positions of the numbers that are also in `wanted`."""
        first = max(0, bisect_right(self._starts, wanted.start) - 1)
        for at in range(first, bisect_right(self._starts, wanted.stop)):
            offset = self._offsets[at]
            yield from ((offset + start, offset + stop) for start, stop in _spans(self.ranges[at], wanted))

    def own_id(self, job: int, number: int) -> int:
        """A task's id where each has one, as in Slurm. The last task has that of the array."""
        return job + (self.index(number) + 1) % len(self)

    def number_of(self, job: int, own_id: int) -> int:
        return self[own_id - job - 1]


def _merged(ranges: Iterable[range]) -> list[range]:
    """Join neighbours that form one range, such as 1, 3 and 5."""
    merged: list[range] = []
    for piece in ranges:
        if merged:
            last = merged[-1]
            step = last.step if len(last) > 1 else piece.start - last.start
            if piece.start == last[-1] + step and (len(piece) == 1 or piece.step == step):
                merged[-1] = range(last.start, piece.stop, step)
                continue
        merged.append(piece)
    return merged


def _spans(tasks: range, wanted: range) -> list[tuple[int, int]]:
    start = max(0, -((tasks.start - wanted.start) // tasks.step))
    stop = min(len(tasks), -((tasks.start - wanted.stop) // tasks.step))
    if start >= stop:
        return []
    if tasks.step % wanted.step == 0:
        return [(start, stop)] if tasks[start] in wanted else []
    numbers = min(tasks[start:stop], wanted, key=len)
    if len(numbers) > _MAX_SCATTERED:
        raise RefusedError(f"a range with a step may name up to {_MAX_SCATTERED} tasks; name fewer")
    positions = (tasks.index(number) for number in numbers if number in tasks and number in wanted)
    return [(position, position + 1) for position in positions]


def _pieces(text: str, form: str) -> list[range]:
    if text.count(",") >= MAX_LISTED:
        raise RefusedError(f"an array may list up to {MAX_LISTED} numbers and ranges; submit several")
    ranges = []
    for piece in text.split(","):
        found = re.fullmatch(_RANGE, piece.strip())
        if not found or int(found[3] or 1) == 0:
            raise RefusedError(f'"{text[:200]}" is not a range of tasks; write it as {form}')
        first, last = sorted((int(found[1]), int(found[2] or found[1])))
        ranges.append(range(first, last + 1, int(found[3] or 1)))
    return ranges


def parse_range(text: str) -> range:
    """Read one range of tasks, such as `1-10:2`, `1:10`, `10-1` or `1,3,5`."""
    pieces = _pieces(text, "first-last:step, such as 1-10:1")
    if any(one[-1] >= other.start for one, other in pairwise(pieces)) or len(whole := _merged(pieces)) > 1:
        raise RefusedError("-t option only allows one range specification")
    return whole[0]


def parse_tasks(text: str) -> TaskNumbers:
    """Read numbers and ranges in any order, such as `0,17,3-9:2`. A number that is repeated counts once."""
    pieces = sorted(_pieces(text, "numbers and ranges, such as 0-9, 1-10:2 or 3,17,140"), key=_first)
    if any(one[-1] >= other.start for one, other in pairwise(pieces)):
        if sum(map(len, pieces)) > MAX_LISTED:
            raise RefusedError(f"ranges that overlap may hold up to {MAX_LISTED} tasks; name each task once")
        pieces = [range(number, number + 1) for number in sorted(set(chain(*pieces)))]
    if sum(map(len, pieces)) >= 2**62:
        raise RefusedError(f"an array may have up to {MAX_TASKS} tasks; submit several")
    return TaskNumbers(pieces)


def _first(piece: range) -> int:
    return piece.start


def parse_array(text: str) -> tuple[TaskNumbers, int | None]:
    """Read tasks that may be followed by how many of them run at once, such as `0-199%4`."""
    tasks, has_limit, limit = text.partition("%")
    if has_limit and not re.fullmatch("[0-9]{1,7}", limit.strip()):
        raise RefusedError(f'"%{limit[:40]}" is not a number of tasks to run at once; write it as 0-199%4')
    return parse_tasks(tasks), int(limit) if has_limit else None


def _listing(ranges: Iterable[range]) -> str:
    return ",".join(
        f"{piece[0]}-{piece[-1]}:{piece.step}" if len(piece) > 2 else ",".join(map(str, piece))
        for piece in ranges
    )


def format_range(tasks: range) -> str:
    return f"{tasks.start}-{tasks.stop - 1}:{tasks.step}"


class TaskSet:
    """An immutable set of tasks, kept as the sorted spans [start, stop) of their positions."""

    __slots__ = ("spans",)

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        self.spans = tuple(spans)

    @classmethod
    def of(cls, positions: Iterable[int]) -> "TaskSet":
        return _joined((position, position + 1) for position in positions)

    @classmethod
    def within(cls, tasks: TaskNumbers, wanted: Iterable[range]) -> "TaskSet":
        """Return the positions in `tasks` of the task numbers that are also in `wanted`."""
        return _joined(span for piece in wanted for span in tasks.spans_of(piece))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __len__(self) -> int:
        count = 0
        for start, stop in self.spans:
            count += stop - start
        return count

    def __iter__(self) -> Iterator[int]:
        for start, stop in self.spans:
            yield from range(start, stop)

    def __contains__(self, position: int) -> bool:
        at = bisect_left(self.spans, (position + 1,))
        return at > 0 and position < self.spans[at - 1][1]

    def __or__(self, other: "TaskSet") -> "TaskSet":
        if len(other.spans) > len(self.spans):
            return other | self
        if not other.spans:
            return self
        first, last = self._overlap(other)
        # The next span may begin just where `other` ends.
        return self._with(first, last + 1, _joined(self.spans[first : last + 1] + other.spans).spans)

    def __and__(self, other: "TaskSet") -> "TaskSet":
        if not other.spans or other.spans == self.spans:
            return other
        small, large = (self, other) if len(self.spans) <= len(other.spans) else (other, self)
        if not small.spans:
            return small
        near = TaskSet(large.spans[slice(*large._overlap(small))])
        return small - (small - near)

    def __sub__(self, other: "TaskSet") -> "TaskSet":
        if not (self.spans and other.spans):
            return self
        if other.spans == self.spans:
            return NO_TASKS
        first, last = self._overlap(other)
        left, cuts, at = [], other.spans, other._overlap(self)[0]
        for start, stop in self.spans[first:last]:
            while at < len(cuts) and cuts[at][0] < stop:
                if cuts[at][0] > start:
                    left.append((start, cuts[at][0]))
                start = max(start, cuts[at][1])
                if start > stop:
                    break
                at += 1
            if start < stop:
                left.append((start, stop))
        return self._with(first, last, tuple(left))

    def _with(self, first: int, last: int, spans: tuple[tuple[int, int], ...]) -> "TaskSet":
        return TaskSet(self.spans[:first] + spans + self.spans[last:])

    def _overlap(self, other: "TaskSet") -> tuple[int, int]:
        """Bounds on the spans that `other` can touch. A set may have thousands, and change in one."""
        first = max(0, bisect_right(self.spans, other.spans[0]) - 1)
        return first, bisect_right(self.spans, (other.spans[-1][1], -1))

    def numbers(self, tasks: TaskNumbers) -> Iterator[range]:
        for start, stop in self.spans:
            yield from tasks.between(start, stop)

    def format(self, tasks: TaskNumbers) -> str:
        """Write the set's task numbers as qstat does, such as `3,4,7-10:1`."""
        return _listing(self.numbers(tasks))


NO_TASKS = TaskSet()


def _joined(spans: Iterable[tuple[int, int]]) -> TaskSet:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((start, stop))
    return TaskSet(joined)


def numbers_in(listing: str) -> Iterator[int]:
    """Yield the task numbers of a text that `TaskSet.format` wrote."""
    for piece in listing.split(","):
        yield from parse_range(piece)
