"""The jobs that have not ended, with the indexes that keep look-ups quick."""

import heapq
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import TypeVar

from gpuyard.batch.state.dependencies import counterparts
from gpuyard.batch.state.job import TASK_BY_TASK, Deferral, Job
from gpuyard.common.text import is_number
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet
from gpuyard.jobs.types import TaskId
from gpuyard.scheduler.backlog import Backlog
from gpuyard.scheduler.cluster import SchedulingClass

Key = TypeVar("Key")
_FIRST_DEFERRAL_S, LONGEST_DEFERRAL_S = 0.5, 15


def is_id(word: str) -> bool:
    return is_number(word, 18)


class ActiveJobs(dict[int, Job]):
    """Jobs by id, oldest first. Only `JobState` changes it."""

    def __init__(self, now: float) -> None:
        self.backlog = Backlog(self._startable_tasks)
        self.children: dict[int, set[int]] = {}
        self.followers: dict[int, set[int]] = {}
        """By job, the children that wait for more than its end, and so must hear of each of its changes."""
        self._now, self._newest_id = now, 0
        self._by_name: dict[tuple[str, str], set[int]] = {}
        self._singletons: dict[tuple[str, str], set[int]] = {}
        self._start_times: list[tuple[float, int]] = []
        self._in_backlog: set[int] = set()
        self._with_displaced: set[int] = set()

    def find(self, word: str, owner: str) -> list[Job]:
        """The jobs that a word names. An id names anyone's job; a name or a pattern, only the owner's."""
        if is_id(word):
            return [self[int(word)]] if int(word) in self else []
        ids = self._by_name.get((owner, word), set())
        if not ids and {"*", "?", "["} & set(word):
            names = (key for key in self._by_name if key[0] == owner and fnmatchcase(key[1], word))
            ids = {job for key in names for job in self._by_name[key]}
        return [self[job] for job in sorted(ids)]

    def blocked(self, job: Job) -> TaskSet:
        """The job's tasks that wait for other jobs."""
        if job.spec.options.singleton and self.earlier_namesake(job):
            return job.waiting
        blocked = NO_TASKS
        for kind, parents in job.parents.items():
            if kind not in TASK_BY_TASK:
                return job.waiting
            for parent in map(self.__getitem__, parents):
                blocked |= counterparts(parent.unfinished, parent, job)
        return blocked

    def earlier_namesake(self, job: Job) -> int | None:
        """The id of an earlier job that has the same owner and name."""
        return next((each for each in self._by_name[job.owner, job.name] if each < job.id), None)

    def ready(self, job: Job) -> TaskSet:
        """The job's tasks that wait only for resources."""
        if (job.spec.options.not_before or 0) > self._now or (
            job.deferral and job.deferral.until > self._now
        ):
            return NO_TASKS
        return job.waiting - job.held - job.errored - self.blocked(job)

    def is_in_backlog(self, job: Job) -> bool:
        return job.id in self._in_backlog

    @property
    def next_start_time(self) -> float | None:
        return self._start_times[0][0] if self._start_times else None

    def _startable_tasks(self, job_id: int) -> Iterator[TaskId]:
        job = self[job_id]
        ready = self.ready(job)
        positions = chain(ready & job.displaced, ready - job.displaced) if job.displaced else ready
        for position in islice(positions, _free_places(job)):
            yield TaskId(job_id, job.spec.tasks[position])

    def displaced_tasks(self) -> dict[TaskId, SchedulingClass]:
        """The tasks that are at the head of the queue, and wait only for resources."""
        return {
            TaskId(job.id, job.spec.tasks[position]): job.spec.scheduling_class
            for job in map(self.__getitem__, sorted(self._with_displaced))
            for position in islice(self.ready(job) & job.displaced, _free_places(job))
        }

    def index(self, job: Job) -> None:
        self._by_name.setdefault((job.owner, job.name), set()).add(job.id)
        if job.spec.options.singleton:
            self._singletons.setdefault((job.owner, job.name), set()).add(job.id)
        if job.id < self._newest_id:
            self._update_first_singleton(job)
        self._newest_id = max(job.id, self._newest_id)
        for kind, parents in job.parents.items():
            for parent, tasks in parents.items():
                self.children.setdefault(parent, set()).add(job.id)
                if tasks or kind in (*TASK_BY_TASK, "after_start"):
                    self.followers.setdefault(parent, set()).add(job.id)
        if job.spec.options.not_before:
            heapq.heappush(self._start_times, (job.spec.options.not_before, job.id))
        self.update_backlog(job)

    def defer(self, job: Job, reason: str, now: float) -> None:
        """Keep the job from starting for a pause that doubles each time."""
        if job.deferral and job.deferral.until > now:
            return
        pause_s = min(2 * job.deferral.pause_s, LONGEST_DEFERRAL_S) if job.deferral else _FIRST_DEFERRAL_S
        self.pause(job, Deferral(reason, now + pause_s, pause_s))

    def pause(self, job: Job, deferral: Deferral) -> None:
        job.deferral = deferral
        heapq.heappush(self._start_times, (deferral.until, job.id))

    def unindex(self, job: Job) -> None:
        _discard(self._by_name, (job.owner, job.name), job.id)
        _discard(self._singletons, (job.owner, job.name), job.id)
        self._update_first_singleton(job)
        for parent in job.parent_ids if job.parents else ():
            self.unlink(parent, job.id)
        self._leave_backlog(job)

    def unlink(self, parent: int, child: int) -> None:
        _discard(self.children, parent, child)
        _discard(self.followers, parent, child)

    def _update_first_singleton(self, namesake: Job) -> None:
        """A job has taken or left a name. Of the singletons that share it, only the first can be ready."""
        if self._singletons and (others := self._singletons.get((namesake.owner, namesake.name))):
            # The second was the first until an older job was given this name.
            for job in heapq.nsmallest(2, others):
                self.update_backlog(self[job])

    def update_backlog(self, job: Job) -> None:
        if _free_places(job) == 0 or not self.ready(job):
            self._leave_backlog(job)
            return
        if job.displaced:
            self._with_displaced.add(job.id)
        if job.id not in self._in_backlog:
            self._in_backlog.add(job.id)
            self.backlog.add(job.spec.scheduling_class, job.id)

    def _leave_backlog(self, job: Job) -> None:
        if job.id in self._in_backlog:
            self._in_backlog.remove(job.id)
            self._with_displaced.discard(job.id)
            self.backlog.remove(job.spec.scheduling_class, job.id)

    def advance_to(self, now: float) -> bool:
        """Returns whether any job's start time has come."""
        self._now, has_come = now, False
        while self._start_times and self._start_times[0][0] <= now:
            if job := self.get(heapq.heappop(self._start_times)[1]):
                self.update_backlog(job)
                has_come = True
        return has_come


def _discard(index: dict[Key, set[int]], key: Key, job: int) -> None:
    if jobs := index.get(key):
        jobs.discard(job)
        if not jobs:
            del index[key]


def _free_places(job: Job) -> int | None:
    """How many more of an array's tasks may run at once, or None if there is no limit."""
    most = job.spec.options.max_running
    return max(0, most - len(job.running) + job.vacated_count) if most else None
