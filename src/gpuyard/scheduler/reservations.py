"""Reservations keep room for tasks that must wait, so that later tasks can start without delaying them."""

import heapq
import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from gpuyard.jobs.types import ResourceRequest, TaskId
from gpuyard.scheduler.cluster import Allocation, Cluster, Holding, SchedulingClass
from gpuyard.scheduler.mix import Need
from gpuyard.scheduler.nodes import GLOBAL, SLOTS, Amounts, Capacity, FreeResources, Grant
from gpuyard.scheduler.packing import packing_key
from gpuyard.scheduler.placement import Allowed, card_counts, free_cards, place, rooms
from gpuyard.scheduler.run_times import RunTimes
from gpuyard.scheduler.shares import Turn

_start = attrgetter("start")


def could_delay(end: float, start: float) -> bool:
    """Return whether a task that runs until `end` could delay one that is to begin at `start`."""
    # If the start is unknown, even a short task could delay it.
    return end > start or math.isinf(start)


class Applicant(NamedTuple):
    """What decides whether a task that would start now may use reserved resources."""

    end: float
    """The latest time at which it ends."""
    guess_s: float
    """A generous guess of its run time. It is infinite if there is none."""
    priority: int


@dataclass
class Reservation:
    allocation: Allocation
    """Its start is infinite if it waits for a task that has no likely limit."""
    turn: Turn
    spare: dict[str, FreeResources]
    """What else each of its nodes will have free at that start."""
    keeps_idle: bool
    """Whether resources that are free now are kept idle for it."""
    lends_for_s: float
    """If its start is unknown, how much longer it is likely to wait for tasks that ran before it was made.

    Later tasks don't count, so that lending ends when those have ended, whatever the guesses were worth.
    """

    def keeps_from(self, applicant: Applicant) -> bool:
        if math.isfinite(self.allocation.start):
            return applicant.end > self.allocation.start
        # A guess can be wrong, so it never lets a task delay one of higher priority.
        is_outranked = applicant.priority < self.allocation.scheduling_class.priority
        return is_outranked or applicant.guess_s >= self.lends_for_s


class Timeline:
    """What is free now, and what will be as tasks end."""

    def __init__(self, cluster: Cluster, run_times: RunTimes, patience_s: float, now: float) -> None:
        self.present = cluster.capacity.draft()
        self.reservations: list[Reservation] = []
        self._cluster, self._run_times, self._patience_s, self._now = cluster, run_times, patience_s, now
        self._planned: Capacity | None = None
        self._unplanned: list[tuple[float, Holding]] = []
        self._endings: list[tuple[float, Holding]] = []
        self._limits: dict[tuple[bool, ...], dict[str, FreeResources]] = {}

    def planned(self) -> Capacity:
        """Return what is left if each reservation holds from now until its end, which is on the safe side."""
        if not self._unplanned:
            return self._planned or self._cluster.capacity
        planned = self._planned = self._planned or self._cluster.capacity.draft()
        for ending in self._unplanned:
            insort(self._endings, ending, key=itemgetter(0))
            for node, amounts in ending[1]:
                planned.put(node, planned.free[node].minus(amounts))
        self._unplanned.clear()
        return planned

    def limits(self, applicant: Applicant) -> dict[str, FreeResources]:
        """Return what a task may take of the reserved nodes."""
        in_the_way = tuple([each.keeps_from(applicant) for each in self.reservations])
        if in_the_way not in self._limits:
            limits = self._limits[in_the_way] = {}
            for reservation in compress(self.reservations, in_the_way):
                for node, spare in reservation.spare.items():
                    limits[node] = spare.at_most(limits.get(node) or self.present.free[node])
        return self._limits[in_the_way]

    def in_the_way(self, applicant: Applicant) -> Iterator[Reservation]:
        return (each for each in self.reservations if each.keeps_from(applicant))

    def has_some_of(self, request: ResourceRequest) -> bool:
        """Return False if nothing is free that a reservation for the request could keep idle."""
        if request.counted or (
            not request.gpus and (request.memory_mib or request.slot_memory_mib or request.exclusive)
        ):
            return True
        if request.gpus:
            return any(free.most_of_a_card > 0 for free in self.present.groups)
        return self.has_free_slots()

    def has_free_slots(self) -> bool:
        return any(free.amounts[SLOTS] > 0 for free in self.present.groups)

    def start(self, allocation: Allocation, applicant: Applicant) -> None:
        holding = self._cluster.holding_of(allocation.grants)
        for node, amounts in holding:
            self.present.put(node, self.present.free[node].minus(amounts))
            for reservation in self.in_the_way(applicant):
                if node in reservation.spare:
                    reservation.spare[node] = reservation.spare[node].minus(amounts)
        self._plan(allocation, holding)

    def reserve(
        self,
        task: TaskId,
        scheduling_class: SchedulingClass,
        allowed_at: Callable[[float], Allowed],
        turn: Turn,
        since: float,
        victims: Iterable[Allocation],
    ) -> Allocation | None:
        """Reserve the earliest place, given that the victims end now. Return None if there is none.

        `since` is when the task first got a reservation.
        """
        planned, request, allowed = self.planned(), scheduling_class.request, allowed_at(self._now)
        room_on, least = rooms(request), Need.least(request).slots
        future: dict[str, FreeResources] = {}
        useful: dict[str, FreeResources] = {}
        # A task for one host can only go where something has ended, so the other nodes need no ranking.
        others = planned if request.multi_host or request.counted else Capacity(planned.ranking.pricer)
        # Placing is costly, so it waits until the hosts together have enough.
        slots = 0
        if request.multi_host:
            slots = sum(room_on[free] * len(nodes) for free, nodes in planned.groups.items())
        for time, holding in self._releases(request, allowed, since, victims):
            is_better = False
            for node, amounts in holding:
                before = future.get(node) or planned.free[node]
                free = future[node] = before.plus(amounts)
                if node == GLOBAL or (room_on[free] >= least and allowed(node)):
                    useful[node], is_better = free, True
                    slots += room_on[free] - room_on[before]
            if not is_better or (request.multi_host and slots < request.slots):
                continue
            start = max(time, self._now)
            if grants := place(request, others, allowed_at(start) if start < math.inf else allowed, useful):
                allocation = Allocation.at(start, task, scheduling_class, grants)
                self._keep(allocation, turn, since, future)
                return allocation
        return None

    def _releases(
        self, request: ResourceRequest, allowed: Allowed, since: float, victims: Iterable[Allocation]
    ) -> Iterator[tuple[float, Holding]]:
        """Yield all that is held, in the order in which a waiting task can count on it, with the times."""
        cluster, early = self._cluster, {each.task: self._cluster.holding(each.task) for each in victims}
        if early:
            yield self._now, [part for holding in early.values() for part in holding]
        planned = deque(self._endings)
        for each in self._timed():
            while planned and planned[0][0] < each.end:
                yield planned.popleft()
            if each.task not in early:
                yield each.end, cluster.holding(each.task)
        while planned and planned[0][0] < math.inf:
            yield planned.popleft()
        counted, likely_end = set(early), self._run_times.likely_end
        for node in self._nearest_to_free(request, allowed, since):
            holding: Holding = []
            for each in cluster.allocations_on(node):
                if each.task not in counted and likely_end(each) == math.inf:
                    counted.add(each.task)
                    holding += cluster.holding(each.task)
            yield math.inf, holding
        yield from planned

    def _timed(self) -> Iterator[Allocation]:
        """Return the running tasks whose end can be planned with, the earliest first."""
        likely_end, kinds = self._run_times.likely_end, self._cluster.limited.values()
        trusted = [tasks for tasks in kinds if likely_end(tasks[0]) < math.inf]
        if len(trusted) < len(kinds):
            return iter(heapq.merge(*trusted))
        return islice(self._cluster.by_end, sum(map(len, trusted)))

    def _nearest_to_free(self, request: ResourceRequest, allowed: Allowed, since: float) -> Iterator[str]:
        """Yield the nodes in the order in which to wait for tasks whose end is unknown.

        Those that have the most free come first. What is kept on them only grows, so they stay first.
        """
        groups, is_overdue = self.planned().groups, self._now - since >= self._patience_s
        cards, last = card_counts(request), []
        for free in sorted(groups, key=lambda free: (cards[free], free.amounts[SLOTS]), reverse=True):
            for node in groups[free]:
                is_stuck = is_overdue and any(
                    each.start <= since for each in self._cluster.allocations_on(node)
                )
                if is_stuck or not allowed(node):
                    last.append(node)
                else:
                    yield node
        # A task on a node that is not allowed may still hold a licence.
        yield from last

    def _keep(
        self, allocation: Allocation, turn: Turn, since: float, future: Mapping[str, FreeResources]
    ) -> None:
        key, is_unknown = packing_key(allocation.scheduling_class.request), math.isinf(allocation.start)
        planned, holding, spare, keeps_idle = self.planned(), [], {}, False
        for grant in allocation.grants:
            node = grant.node
            then = future.get(node) or planned.free[node]
            spare[node], kept, is_idle = _divide(key, self.present.free[node], then, grant, is_unknown)
            holding.append((node, kept))
            keeps_idle |= is_idle
        lends_for_s = self._wait_s(allocation, since) if is_unknown else 0
        self._plan(allocation, holding)
        self.reservations.append(Reservation(allocation, turn, spare, keeps_idle, lends_for_s))

    def _wait_s(self, reserved: Allocation, since: float) -> float:
        """Guess for how long the tasks that had started by `since` will keep a reservation from starting."""
        request, wait_s = reserved.scheduling_class.request, 0.0
        room_on, remaining_s = rooms(request), self._run_times.remaining_s
        for grant in reserved.grants:
            tasks = self._cluster.allocations_on(grant.node)
            if not tasks or min(map(_start, tasks)) > since:
                continue
            free, held = self.planned().free[grant.node], self._cluster.grants_on(grant.node)
            ends = sorted([(remaining_s(each, self._now), each.start, each.task) for each in tasks])
            if ends[-1][0] <= wait_s:
                continue
            for left_s, start, task in ends:
                if room_on[free] >= min(grant.slots, request.slots_per_host or request.slots):
                    break
                free = free.plus(free.shape.amounts(held[task]))
                if start <= since and left_s > wait_s:
                    wait_s = left_s
        return wait_s

    def _plan(self, allocation: Allocation, holding: Holding) -> None:
        self._limits.clear()
        self._unplanned.append((self._run_times.likely_end(allocation), holding))


@lru_cache(maxsize=4096)
def _divide(
    request: ResourceRequest, present: FreeResources, then: FreeResources, grant: Grant, is_unknown: bool
) -> tuple[FreeResources, Amounts, bool]:
    """Return what a reservation leaves of a node, what it keeps, and whether any of that is idle now."""
    needed = then.shape.amounts(grant)
    left = list(then.minus(needed).amounts)
    # If it lacks cards, only they count as lacking, since slots mostly come free along with them.
    short = [at for at in range(then.shape.first_card) if needed[at] > max(0, present.amounts[at])]
    if free_cards(present, request) < len(grant.cards):
        short = [at for group in then.shape.suitable(request) for at in group]
    if is_unknown:
        # Nobody knows which task will end first, so everything that it lacks is kept.
        for at in short:
            left[at] = min(0, left[at])
    keeps_idle = any(present.amounts[at] > 0 for at in short) or not short
    return then._replace(amounts=tuple(left)), then.minus(tuple(left)).amounts, keeps_idle
