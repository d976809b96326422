"""One scheduling cycle: it takes the waiting tasks in turn, and starts each or keeps room for it.

A scheduling class is left at its first task that can't start. A whole block of classes is skipped if even
the least that they ask for could neither start nor get a reservation. A reservation's place is worked out
only once a later task has room to start, and might take it.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from operator import le
from typing import NamedTuple

from gpuyard.jobs.types import ResourceRequest, TaskId
from gpuyard.scheduler.backlog import Backlog, Block, Size, WaitingTasks, group_key
from gpuyard.scheduler.cluster import Account, Allocation, Cluster, SchedulingClass
from gpuyard.scheduler.nodes import FreeResources, Grant
from gpuyard.scheduler.placement import Allowed, Hosts, fits, place, still_fits
from gpuyard.scheduler.policy import Ledger, Policy
from gpuyard.scheduler.preemption import choose_victims
from gpuyard.scheduler.quotas import QuotaCharge, QuotaExcess, QuotaUsage
from gpuyard.scheduler.reservations import Applicant, Timeline
from gpuyard.scheduler.shares import FairShare, Turn
from gpuyard.scheduler.windows import Window

_LEAST_PAUSE_S = 1
_ABOVE_ALL_PRIORITIES = 1 << 64


class Carryover(NamedTuple):
    """What one cycle hands to the next."""

    nominated_task: TaskId | None = None
    """The first waiting task, if resources have been kept idle for it. It keeps its place."""
    reserved_since: Mapping[TaskId, float] = {}
    """The tasks that have a reservation, each with the time at which it got one."""
    displaced: Mapping[TaskId, SchedulingClass] = {}
    """The waiting tasks that have lost their GPUs to a fault. They go before all others."""


class Cycle:
    """The state of a cycle. It outlives the cycle, so that reasons can be found later."""

    def __init__(
        self,
        waiting: WaitingTasks,
        cluster: Cluster,
        policy: Policy,
        ledger: Ledger,
        now: float,
        carryover: Carryover | None = None,
        idle_workers: Mapping[int, Iterable[tuple[Grant, ...]]] = {},
    ) -> None:
        self.backlog, self.cluster, self._now = Backlog.of(waiting), cluster, now
        self.timeline = Timeline(cluster, ledger.run_times, policy.patience_s, now)
        self.quotas = QuotaUsage(policy.quotas, cluster.loads, ledger, now)
        self.starts: list[Allocation] = []
        self.evictions: dict[TaskId, int] = {}
        self.tasks: dict[SchedulingClass, Iterator[TaskId]] = {}
        """The remaining tasks of each class that was not skipped."""
        self.pending: dict[SchedulingClass, Turn] = {}
        """The turn at which each of those classes had a task that could not start."""
        self.quota_excesses: dict[SchedulingClass, QuotaExcess] = {}
        self.reserved_since: dict[TaskId, float] = {}
        self.next_cycle_at = cluster.next_window_end(now) if self.backlog else math.inf
        """When a task may first get resources that it was refused now, if nothing else happens."""
        self._policy, self._run_times = policy, ledger.run_times
        self._nominated_task, self._earlier_reservations, self._displaced = carryover or Carryover()
        self._unplaced: deque[tuple[TaskId, SchedulingClass, Allowed, Turn]] = deque()
        self._idle_workers = {job: list(places) for job, places in idle_workers.items()}
        has_several_users = len({key.account[:2] for key in self.backlog.groups}) > 1
        self._fair_share = FairShare(cluster, policy, ledger, now) if has_several_users else None
        self._heap: list[tuple[Turn, int, SchedulingClass, TaskId | Block]] = []
        self._tiebreaker = count()
        self._too_large: dict[tuple[ResourceRequest, Allowed], list[Size]] = {}

    @property
    def carryover(self) -> Carryover:
        first, kept = next(iter(self.reserved_since), None), self.timeline.reservations
        is_nominated = first == self._nominated_task or (kept and kept[0].keeps_idle)
        started = {each.task for each in self.starts} if self._displaced else ()
        displaced = {task: each for task, each in self._displaced.items() if task not in started}
        return Carryover(first if is_nominated else None, self.reserved_since, displaced)

    def allowed(self, scheduling_class: SchedulingClass, start: float | None = None) -> Allowed:
        """Return the test of the nodes that a task may have if it starts then, which by default is now."""
        request, account = scheduling_class[:2]
        start = self._now if start is None else start
        return self._allowed_until(request, account, start, start + (request.runtime_s or math.inf))

    def _allowed_until(self, request: ResourceRequest, account: Account, start: float, end: float) -> Allowed:
        windows = self.cluster.windows_against(account, start, end) if self.cluster.windows else ()
        return self.cluster.allowed(Hosts.of(request), account.queue, windows)

    def windows_against(self, scheduling_class: SchedulingClass) -> tuple[Window, ...]:
        request, account = scheduling_class[:2]
        return self.cluster.windows_against(account, self._now, self.end_of(request))

    def turn(self, scheduling_class: SchedulingClass, job: int, is_nominated: bool = False) -> Turn:
        return Turn(-scheduling_class.priority, not is_nominated, self._rank(scheduling_class), job)

    def _rank(self, scheduling_class: SchedulingClass) -> tuple[float, float]:
        return self._fair_share.rank(scheduling_class.account) if self._fair_share else (0, 0)

    def turn_of(self, pending: SchedulingClass) -> Turn:
        return self.pending.get(pending) or self.turn(pending, self.backlog.oldest_job(pending))

    def run(self) -> None:
        for scheduling_class in dict.fromkeys(self._displaced.values()):
            if scheduling_class in self.backlog:
                first = [task for task, each in self._displaced.items() if each == scheduling_class]
                others = (task for task in self.backlog[scheduling_class] if task not in self._displaced)
                self.tasks[scheduling_class] = chain(first, others)
                self._push_next_task(scheduling_class)
        for group in self.backlog.groups.values():
            whole = Block(group, group.jobs[0], group.jobs[-1])
            if whole.first == whole.last and len(self.backlog.groups) <= self._policy.reservations:
                # It is either started or given a reservation, so there is nothing to skip.
                self._push_first_task(whole.first)
            else:
                self._push(group.key, whole)
            if self._policy.quotas:
                least, _ = whole.bounds()
                self.quotas.note_waiting(group.key.account, QuotaCharge.least(group.request(least)))
        if self._nominated_task and self._nominated_task.job in self.backlog.by_oldest_job:
            self._push_first_task(self._nominated_task.job)
        skipped: list[tuple[Turn, Block]] = []
        # Asking whether to stop is costly, so it is done once after each start.
        may_stop = True
        while self._heap:
            turn, _, scheduling_class, item = heapq.heappop(self._heap)
            # A rank only gets worse during a cycle, so it is enough to update it when its turn comes.
            if turn.rank != self._rank(scheduling_class):
                self._push(scheduling_class, item)
            elif not isinstance(item, Block):
                if self.consider(item, scheduling_class, turn):
                    self._push_next_task(scheduling_class)
                    self._take_back(skipped, turn)
                    may_stop = True
                elif may_stop and self.reserved_since and (may_stop := self._can_stop()):
                    self._stop()
            elif item.first < item.last and self._gets_room(self.backlog.by_oldest_job[item.first]):
                self._push_first_task(item.first)
                self._push(scheduling_class, item.without_first())
            elif self._can_skip(item):
                skipped.append((turn, item))
            elif item.first == item.last:
                self._push_first_task(item.first)
            else:
                for half in item.halves():
                    self._push(scheduling_class, half)

    def _gets_room(self, scheduling_class: SchedulingClass) -> bool:
        """Return whether it is sure to start or to get a reservation, so no block with it can be skipped."""
        if self._policy.quotas or not self._can_reserve:
            return False
        return self.cluster.could_run(scheduling_class.request, self.allowed(scheduling_class))

    def _can_stop(self) -> bool:
        """Return whether the rest of a long queue could only get reservations that hold nobody back."""
        policy = self._policy
        if policy.quotas or policy.preempt or len(self.backlog) <= policy.reservations:
            return False
        if not self._can_reserve:
            return False
        if not self.timeline.has_free_slots():
            return True
        for _, _, each, item in self._heap:
            if isinstance(item, Block):
                if not self._lacks_room(item):
                    return False
            elif self._has_room(each.request, self.allowed(each), self.applicant(each)):
                return False
        return True

    def _stop(self) -> None:
        for turn, _, scheduling_class, item in self._heap:
            if not isinstance(item, Block):
                self.pending[scheduling_class] = turn
        self._heap.clear()
        # Tasks that were not reached keep the reservations that they had.
        started = {each.task for each in self.starts}
        for task, since in self._earlier_reservations.items():
            if self._can_reserve and task.job in self.backlog.by_oldest_job and task not in started:
                self.reserved_since.setdefault(task, since)

    def _push(self, scheduling_class: SchedulingClass, item: TaskId | Block) -> None:
        job = item.first if isinstance(item, Block) else item.job
        turn = self.turn(scheduling_class, job, item == self._nominated_task)
        if self._displaced and isinstance(item, TaskId) and item in self._displaced:
            turn = turn._replace(negated_priority=turn.negated_priority - _ABOVE_ALL_PRIORITIES)
        heapq.heappush(self._heap, (turn, next(self._tiebreaker), scheduling_class, item))

    def _push_first_task(self, job: int) -> None:
        if (scheduling_class := self.backlog.by_oldest_job[job]) not in self.tasks:
            self.tasks[scheduling_class] = self.backlog[scheduling_class]
            self._push_next_task(scheduling_class)

    def _push_next_task(self, scheduling_class: SchedulingClass) -> None:
        if task := next(self.tasks[scheduling_class], None):
            self._push(scheduling_class, task)

    def _take_back(self, skipped: list[tuple[Turn, Block]], start: Turn) -> None:
        """Queue again the skipped classes whose turn is after a start, which may put them over a quota."""
        for turn, block in skipped if self._policy.quotas else ():
            if turn._replace(job=start.job) == start:
                for part in block.after(start.job):
                    self._push(block.group.key, part)
        skipped.clear()

    def _can_skip(self, block: Block) -> bool:
        """Return whether it would change nothing to consider the block's classes."""
        group, (least, most) = block.group, block.bounds()
        account, request = group.key.account, group.request((*least[:-1], None))
        allowed = self._allowed_until(request, account, self._now, self._now + least[-1])
        if self._policy.quotas:
            charge = QuotaCharge.least(group.request(least))
            if self.quotas.could_queue(account, charge, QuotaCharge.least(group.request(most))):
                return not self.cluster.could_run(request, allowed)
            if self.quotas.excess(account, charge, self._now + least[-1]):
                return True
        if self._can_reserve:
            return not self.cluster.could_run(request, allowed)
        return self._lacks_room(block)

    def _lacks_room(self, block: Block) -> bool:
        """Return whether none of the block's classes could start beside the reservations so far."""
        group, (least, most) = block.group, block.bounds()
        account, request = group.key.account, group.request((*least[:-1], None))
        allowed = self._allowed_until(request, account, self._now, end := self._now + least[-1])
        guess_s = self._guess_s(group.key, least[-1])
        if most[-1] == math.inf:
            # A task without a limit may be guessed to be shorter than those that have one.
            guess_s = min(guess_s, self._guess_s(group.key, math.inf))
        applicant, least = Applicant(end, guess_s, group.key.priority), (*least, guess_s, -group.key.priority)
        too_large = self._too_large.setdefault((group.key.request, allowed), [])
        if any(all(map(le, size, least)) for size in too_large):
            return True
        if self._has_room(request, allowed, applicant, group.key.request):
            return False
        too_large.append(least)
        return True

    @property
    def _can_reserve(self) -> bool:
        return len(self.reserved_since) < self._policy.reservations

    def end_of(self, request: ResourceRequest) -> float:
        return self._now + (request.runtime_s or math.inf)

    def applicant(self, scheduling_class: SchedulingClass) -> Applicant:
        request = scheduling_class.request
        guess_s = self._guess_s(scheduling_class, request.runtime_s or math.inf)
        return Applicant(self.end_of(request), guess_s, scheduling_class.priority)

    def _guess_s(self, scheduling_class: SchedulingClass, limit_s: float) -> float:
        """Return for how long a task with this limit would want to borrow reserved resources."""
        if math.isinf(margin := self._policy.guess_margin):
            return math.inf
        usual_s = self._run_times.guess(scheduling_class, limit_s if math.isfinite(limit_s) else None)
        return limit_s if usual_s is None else min(limit_s, margin * usual_s)

    def _has_room(
        self,
        request: ResourceRequest,
        allowed: Allowed,
        applicant: Applicant,
        smaller: ResourceRequest | None = None,
    ) -> bool:
        """Return whether a task could start now."""
        is_free = fits(request, self.timeline.present, allowed, smaller=smaller)
        return is_free and self._passes(request, allowed, applicant, smaller)

    def _passes(
        self,
        request: ResourceRequest,
        allowed: Allowed,
        applicant: Applicant,
        smaller: ResourceRequest | None,
    ) -> bool:
        """Return whether the reservations leave room for a task, and place as many as it takes to know."""
        timeline = self.timeline
        while not (limits := timeline.limits(applicant)) or fits(
            request, timeline.present, allowed, limits, smaller
        ):
            if not self._unplaced:
                return True
            self._place_reservation()
        for each in timeline.in_the_way(applicant):
            # A running task is expected to last a second longer with each second that it runs.
            if each.lends_for_s and applicant.priority == each.allocation.scheduling_class.priority:
                wait_s = applicant.guess_s - each.lends_for_s
                self.next_cycle_at = min(self.next_cycle_at, self._now + wait_s + _LEAST_PAUSE_S)
        return False

    def consider(self, task: TaskId, scheduling_class: SchedulingClass, turn: Turn) -> bool:
        """Start the task and return True, or else keep what it needs from later tasks."""
        request, account = scheduling_class.request, scheduling_class.account
        allowed, excess = self.allowed(scheduling_class), None
        if self._policy.quotas:
            excess = self.quotas.excess(account, QuotaCharge.least(request), self.end_of(request))
        outcome = excess or self._allocate(task, scheduling_class, allowed)
        if isinstance(outcome, Allocation):
            if self._policy.quotas:
                self.quotas.count(account, QuotaCharge.of(outcome))
            if self._fair_share:
                self._fair_share.count(outcome)
            self.starts.append(outcome)
            return True
        self.pending[scheduling_class] = turn
        if outcome:
            self.quota_excesses[scheduling_class] = outcome
        # Nobody knows when a drained node or a faulty GPU comes back, so nothing is kept for a task that
        # needs one.
        if self.cluster.could_run(request, allowed):
            if excess:
                self.quotas.queue_for(account, QuotaCharge.least(request), turn)
            elif not outcome and self._can_reserve:
                self._reserve(task, scheduling_class, allowed, turn)
        return False

    def _allocate(
        self, task: TaskId, scheduling_class: SchedulingClass, allowed: Allowed
    ) -> Allocation | QuotaExcess | None:
        """Take a place for the task now. With the hosts that it gets, it may exceed a quota after all."""
        request, account = scheduling_class.request, scheduling_class.account
        smaller = group_key(scheduling_class).request
        if not fits(request, self.timeline.present, allowed, smaller=smaller):
            return None
        if not self._passes(request, allowed, applicant := self.applicant(scheduling_class), smaller):
            return None
        limits, choices = self.timeline.limits(applicant), [request]
        if request.max_slots and self._policy.quotas:
            most = int(min(request.max_slots, self.quotas.spare_slots(account)))
            choices = [replace(request, max_slots=most), replace(request, max_slots=None)]
        for choice in choices:
            grants = self._idle_worker(task.job, allowed, limits)
            if not (grants := grants or place(choice, self.timeline.present, allowed, limits)):
                return None
            allocation = Allocation.at(self._now, task, scheduling_class, grants)
            excess = None
            if self._policy.quotas:
                excess = self.quotas.excess(account, QuotaCharge.of(allocation), allocation.end)
            if not excess:
                self.timeline.start(allocation, applicant)
                return allocation
        return excess

    def _idle_worker(
        self, job: int, allowed: Allowed, limits: Mapping[str, FreeResources]
    ) -> tuple[Grant, ...] | None:
        while self._idle_workers.get(job):
            if still_fits(grants := self._idle_workers[job].pop(), self.timeline.present, allowed, limits):
                return grants
        return None

    def _reserve(self, task: TaskId, scheduling_class: SchedulingClass, allowed: Allowed, turn: Turn) -> None:
        self.reserved_since[task] = self._earlier_reservations.get(task, self._now)
        self._unplaced.append((task, scheduling_class, allowed, turn))
        # Once it could no longer end before a window, the room that is kept for it there is free for others.
        for window in self.cluster.windows.values():
            if (spare_s := window.start - self.end_of(scheduling_class.request)) >= 0:
                self.next_cycle_at = min(self.next_cycle_at, self._now + spare_s + _LEAST_PAUSE_S)
        # Quotas, preemption and the choice of the nominated task depend on its place too.
        is_first = len(self.reserved_since) == 1 and task != self._nominated_task
        could_be_nominated = is_first and self.timeline.has_some_of(scheduling_class.request)
        if self._policy.quotas or self._policy.preempt or could_be_nominated:
            self._place_reservation()

    def place_reservations(self) -> list[Allocation]:
        """Work out the places that the cycle had no need to know. The cluster must not have changed."""
        while self._unplaced:
            self._place_reservation()
        return [each.allocation for each in self.timeline.reservations]

    def _place_reservation(self) -> None:
        task, scheduling_class, allowed, turn = self._unplaced.popleft()
        if scheduling_class.request.max_slots:
            smallest = replace(scheduling_class.request, max_slots=None)
            scheduling_class = scheduling_class._replace(request=smallest)
        timeline, account, since = self.timeline, scheduling_class.account, self.reserved_since[task]
        victims = []
        if self._policy.preempt:
            running = self.cluster.by_end
            victims = choose_victims(scheduling_class, allowed, timeline.planned(), running, self.evictions)
        allocation = timeline.reserve(
            task, scheduling_class, partial(self.allowed, scheduling_class), turn, since, victims
        )
        if allocation and (victims or self._policy.quotas):
            charge = QuotaCharge.of(allocation)
            # Its quota may turn out too small for as many hosts as it would get.
            if victims and not self.quotas.excess(account, charge, allocation.end):
                self.evictions |= {victim.task: task.job for victim in victims}
            self.quotas.promise(account, charge, turn, allocation.start)
