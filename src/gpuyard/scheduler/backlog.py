"""The jobs that have a task ready to start, indexed so that a cycle can skip many of them at once."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, NamedTuple

from gpuyard.jobs.types import ResourceRequest, TaskId
from gpuyard.scheduler.cluster import SchedulingClass
from gpuyard.scheduler.packing import changed

# A request that does not fit, does not fit with more of any of these either. The run time comes last.
_SIZE_FIELDS = ("slots", "memory_mib", "slot_memory_mib", "gpu_memory_mib", "runtime_s")
_amounts_of = attrgetter(*_SIZE_FIELDS[:-1])

Size = tuple[Any, ...]
"""A value for each of the size fields. No run time counts as an infinite one."""
WaitingTasks = Mapping[SchedulingClass, Iterable[TaskId]]
"""The tasks of each class that could start, oldest first."""


@lru_cache(maxsize=1 << 12)
def _resized(request: ResourceRequest, size: Size) -> ResourceRequest:
    return changed(request, max_slots=None, **dict(zip(_SIZE_FIELDS, size, strict=True)))


@lru_cache(maxsize=1 << 12)
def group_key(scheduling_class: SchedulingClass) -> SchedulingClass:
    request = _resized(scheduling_class.request, (0,) * len(_SIZE_FIELDS))
    return scheduling_class._replace(request=request, rerunnable=False)


class Group:
    """The classes of one account and priority whose requests differ only in size."""

    def __init__(self, key: SchedulingClass) -> None:
        self.key = key
        self.jobs: list[int] = []
        """The oldest job of each class, in order."""
        self._blocks: dict[tuple[int, int], tuple[int, tuple[Size, Size]]] = {}
        """Blocks' first jobs and bounds, by how many low bits their job ids differ in, and the other bits."""

    def add(self, job: int, request: ResourceRequest) -> None:
        insort(self.jobs, job)
        self._forget_blocks_with(job)
        size = (*_amounts_of(request), request.runtime_s or math.inf)
        self._blocks[0, job] = job, (size, size)

    def remove(self, job: int) -> None:
        self._forget_blocks_with(job)
        del self.jobs[bisect_left(self.jobs, job)]

    def _forget_blocks_with(self, job: int) -> None:
        for bits in range(self.jobs[-1].bit_length() + 1):
            self._blocks.pop((bits, job >> bits), None)

    def middle(self, first: int, last: int) -> int:
        """Return the place in `jobs` at which the second half of a block begins."""
        bits = (first ^ last).bit_length() - 1
        return bisect_left(self.jobs, last >> bits << bits)

    def bounds(self, first: int, last: int) -> tuple[Size, Size]:
        bits = (first ^ last).bit_length()
        if (known := self._blocks.get(key := (bits, first >> bits))) and known[0] == first:
            return known[1]
        middle = self.middle(first, last)
        one, other = self.bounds(first, self.jobs[middle - 1]), self.bounds(self.jobs[middle], last)
        bounds = tuple(map(min, one[0], other[0])), tuple(map(max, one[1], other[1]))
        self._blocks[key] = first, bounds
        return bounds

    def request(self, size: Size) -> ResourceRequest:
        return _resized(self.key.request, size)


class Block(NamedTuple):
    """The classes of a group whose oldest jobs are from `first` to `last`.

    Blocks are halved by the bits of the job ids, so a job that comes or goes leaves most of them unchanged.
    """

    group: Group
    first: int
    last: int

    def halves(self) -> tuple["Block", "Block"]:
        group, middle = self.group, self.group.middle(self.first, self.last)
        return Block(group, self.first, group.jobs[middle - 1]), Block(group, group.jobs[middle], self.last)

    def without_first(self) -> "Block":
        jobs = self.group.jobs
        return Block(self.group, jobs[bisect_left(jobs, self.first) + 1], self.last)

    def after(self, job: int) -> list["Block"]:
        """Return the parts of the block that are younger than the job."""
        if self.last <= job:
            return []
        if self.first > job:
            return [self]
        return [part for half in self.halves() for part in half.after(job)]

    def bounds(self) -> tuple[Size, Size]:
        """Return the least and the most that any class in the block asks for, field by field."""
        return self.group.bounds(self.first, self.last)


class FirstClasses(NamedTuple):
    """The first `length` classes of an order."""

    order: list[SchedulingClass]
    length: int


class Backlog(WaitingTasks):
    """A mapping from each scheduling class to its tasks, oldest first."""

    def __init__(self, ready_tasks: Callable[[int], Iterable[TaskId]]) -> None:
        """`ready_tasks` gives the tasks of one job that could start now."""
        self.groups: dict[SchedulingClass, Group] = {}
        self.by_oldest_job: dict[int, SchedulingClass] = {}
        self._group_of: dict[int, Group] = {}
        self._ready_tasks = ready_tasks
        self._jobs: dict[SchedulingClass, list[int]] = {}
        self._totalled_order: list[SchedulingClass] | None = None
        self._totals: list[int] = []

    @classmethod
    def of(cls, waiting: WaitingTasks) -> "Backlog":
        """Index any other mapping, for one cycle. Each class's first job stands for all of its tasks."""
        if isinstance(waiting, Backlog):
            return waiting
        by_first_job: dict[int, Iterable[TaskId]] = {}
        backlog = cls(by_first_job.__getitem__)
        for scheduling_class, tasks in waiting.items():
            if first := next(others := iter(tasks), None):
                by_first_job[first.job] = chain([first], others)
                backlog.add(scheduling_class, first.job)
        return backlog

    def add(self, scheduling_class: SchedulingClass, job: int) -> None:
        jobs, self._totalled_order = self._jobs.setdefault(scheduling_class, []), None
        insort(jobs, job)
        if jobs[0] == job:
            self._index(scheduling_class, job)
            if len(jobs) > 1:
                self._unindex(jobs[1])

    def remove(self, scheduling_class: SchedulingClass, job: int) -> None:
        jobs, self._totalled_order = self._jobs[scheduling_class], None
        del jobs[bisect_left(jobs, job)]
        if not jobs:
            del self._jobs[scheduling_class]
        if job in self.by_oldest_job:
            if jobs:
                self._index(scheduling_class, jobs[0])
            self._unindex(job)

    def _index(self, scheduling_class: SchedulingClass, job: int) -> None:
        self.by_oldest_job[job], key = scheduling_class, group_key(scheduling_class)
        group = self._group_of[job] = self.groups.get(key) or self.groups.setdefault(key, Group(key))
        group.add(job, scheduling_class.request)

    def _unindex(self, job: int) -> None:
        del self.by_oldest_job[job]
        group = self._group_of.pop(job)
        group.remove(job)
        if not group.jobs:
            del self.groups[group.key]

    def oldest_job(self, scheduling_class: SchedulingClass) -> int:
        return self._jobs[scheduling_class][0]

    def jobs_of(self, scheduling_class: SchedulingClass) -> Sequence[int]:
        return self._jobs.get(scheduling_class, ())

    def jobs_ahead(self, scheduling_class: SchedulingClass, job: int, earlier: FirstClasses) -> int:
        """Count the older jobs of the class, and all jobs of the earlier classes."""
        # A listing asks this for every job, so the running totals are kept.
        if self._totalled_order is not earlier.order:
            sizes = (len(self._jobs.get(each, ())) for each in earlier.order)
            self._totalled_order, self._totals = earlier.order, [0, *accumulate(sizes)]
        return self._totals[earlier.length] + bisect_left(self._jobs.get(scheduling_class, ()), job)

    def __getitem__(self, scheduling_class: SchedulingClass) -> Iterator[TaskId]:
        return chain.from_iterable(map(self._ready_tasks, self._jobs[scheduling_class]))

    def __iter__(self) -> Iterator[SchedulingClass]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)
