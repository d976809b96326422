"""How long tasks have run, from which the scheduler guesses how long others will."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass

from gpuyard.scheduler.cluster import Allocation, SchedulingClass

_FEWEST_TASKS = 10
# Past this many tasks, older ones count for less, so that a mean follows a change of work.
_MOST_TASKS = 1000
_MOST_SAMPLES = 200
# A limit says little if such tasks use less than this part of theirs.
_LEAST_USED_PART = 0.2

_Kind = tuple[object, ...]


@dataclass(slots=True)
class _Mean:
    value: float = 0
    tasks: int = 0


def _kinds(scheduling_class: SchedulingClass, has_limit: bool) -> tuple[_Kind, _Kind, _Kind]:
    """Return the kinds that a task is of, from the widest to the narrowest."""
    widest = has_limit, bool(scheduling_class.request.gpus)
    return widest, (*widest, scheduling_class.account.user), (*widest, *scheduling_class.kind)


class RunTimes:
    """For tasks without a limit it keeps mean run times, and for others the mean part of the limit used."""

    def __init__(self) -> None:
        self._means: dict[_Kind, _Mean] = {}
        self._samples = defaultdict[_Kind, deque[float]](lambda: deque(maxlen=_MOST_SAMPLES))
        self._sorted_samples: dict[_Kind, list[float]] = {}
        self._blends: dict[_Kind, _Mean] = {}

    def learn(self, scheduling_class: SchedulingClass, ran_s: float) -> None:
        """Note a task that has ended, and not because the scheduler ended it."""
        limit_s = scheduling_class.request.runtime_s
        value = min(1, ran_s / limit_s) if limit_s else ran_s
        kinds = _kinds(scheduling_class, bool(limit_s))
        self._samples[kinds[-1]].append(value)
        self._sorted_samples.pop(kinds[-1], None)
        for kind in kinds:
            mean = self._means.get(kind) or self._means.setdefault(kind, _Mean())
            mean.tasks = min(mean.tasks + 1, _MOST_TASKS)
            mean.value += (value - mean.value) / mean.tasks
        self._blends.clear()

    def guess(
        self, scheduling_class: SchedulingClass, limit_s: float | None, fewest_tasks: int = _FEWEST_TASKS
    ) -> float | None:
        """Return the usual run time of such a task with this limit, or None if too few have ended."""
        blend = self._blend(scheduling_class, bool(limit_s))
        return blend.value * (limit_s or 1) if blend.tasks >= fewest_tasks else None

    def has_likely_limit(self, scheduling_class: SchedulingClass) -> bool:
        """Return whether the task has a limit that is not far too long for tasks of its kind."""
        if not scheduling_class.request.runtime_s:
            return False
        part = self._blend(scheduling_class, True)
        return part.tasks < _FEWEST_TASKS or part.value >= _LEAST_USED_PART

    def likely_end(self, allocation: Allocation) -> float:
        """Return the end that can be planned with, which is infinite without a likely limit."""
        if allocation.end == math.inf or allocation.is_leaving:
            return allocation.end
        return allocation.end if self.has_likely_limit(allocation.scheduling_class) else math.inf

    def remaining_s(self, allocation: Allocation, now: float) -> float:
        """Guess how much longer a task will run. The longer it has run, the longer it tends to go on."""
        left_s, each = max(0, allocation.end - now), allocation.scheduling_class
        if self.likely_end(allocation) < math.inf:
            return left_s
        usual_s = self.guess(each, each.request.runtime_s) or 0
        return min(left_s, usual_s + now - allocation.start)

    def possible_end(self, allocation: Allocation, now: float, rank: float) -> float:
        """Return when a task ends if it is like an earlier one of its kind that ran for longer than it has.

        `rank` chooses among those, from 0 for the shortest to below 1 for the longest.
        """
        if self.likely_end(allocation) < math.inf:
            return allocation.end
        limit_s, age_s = allocation.scheduling_class.request.runtime_s, now - allocation.start
        kind = _kinds(allocation.scheduling_class, bool(limit_s))[-1]
        if kind not in self._sorted_samples:
            self._sorted_samples[kind] = sorted(self._samples.get(kind, ()))
        samples = self._sorted_samples[kind]
        if (first := bisect_right(samples, age_s / (limit_s or 1))) == len(samples):
            return now + self.remaining_s(allocation, now)
        return allocation.start + samples[first + int(rank * (len(samples) - first))] * (limit_s or 1)

    def _blend(self, scheduling_class: SchedulingClass, has_limit: bool) -> _Mean:
        """Return the narrowest kind's mean, in which the wider kinds together count as one more task."""
        key = scheduling_class.kind, has_limit
        if not (blend := self._blends.get(key)):
            widest, *narrower = [
                self._means.get(kind) or _Mean() for kind in _kinds(scheduling_class, has_limit)
            ]
            blend = self._blends[key] = _Mean(widest.value, widest.tasks)
            for mean in narrower:
                blend.value += (mean.value - blend.value) * mean.tasks / (mean.tasks + 1)
        return blend
