"""Forecasting start times, by running the scheduler ahead on the present queue."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from statistics import fmean
from typing import NamedTuple

from gpuyard.jobs.types import TaskId
from gpuyard.scheduler.backlog import WaitingTasks
from gpuyard.scheduler.cluster import Allocation, Cluster, SchedulingClass
from gpuyard.scheduler.cycle import Carryover, Cycle
from gpuyard.scheduler.placement import Hosts, fits
from gpuyard.scheduler.policy import Ledger, Policy
from gpuyard.scheduler.quotas import QuotaCharge
from gpuyard.scheduler.run_times import RunTimes
from gpuyard.scheduler.schedule import schedule

# The server waits for the answer, so the classes and starts of all cycles together are limited to this.
_EFFORT = 2000
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class QueueState(NamedTuple):
    """The arguments of a cycle."""

    waiting: WaitingTasks
    cluster: Cluster
    policy: Policy
    ledger: Ledger
    now: float
    carryover: Carryover | None = None


class _Outlook(NamedTuple):
    starts: list[Allocation]
    unreached: dict[SchedulingClass, deque[TaskId]]
    """The tasks that were still waiting when the effort was spent."""

    def by_job(self) -> dict[int, float]:
        starts: dict[int, float] = {}
        for each in self.starts:
            starts.setdefault(each.task.job, each.start)
        return starts


def expected_starts(state: QueueState) -> dict[int, float]:
    """Return when each job starts if every task runs to its limit, unless that is unknown or too far off."""
    ledger = state.ledger.draft()
    ledger.run_times = RunTimes()
    state = state._replace(ledger=ledger, policy=replace(state.policy, guess_margin=math.inf))
    if len(state.waiting) < _EFFORT:
        return _run_ahead(state, lambda allocation: allocation.end).by_job()
    cycle = Cycle(*state)
    cycle.run()
    return {each.task.job: each.start for each in cycle.place_reservations() if math.isfinite(each.start)}


def estimated_starts(state: QueueState) -> dict[int, float]:
    """Return when each job starts if the tasks without a likely limit run for as long as they usually do.

    It is empty if there is no such task, because `expected_starts` then has the answer.
    """
    run_times, now, running = state.ledger.run_times, state.now, state.cluster.by_end
    if not running or len(state.waiting) >= _EFFORT:
        return {}
    if all(map(run_times.has_likely_limit, (*state.waiting, *(each.scheduling_class for each in running)))):
        return {}
    # Before any task has ended, those that run are all there is to go by.
    age_s = fmean(now - each.start for each in running)

    def run_time_s(scheduling_class: SchedulingClass) -> float:
        limit_s = scheduling_class.request.runtime_s
        if limit_s and run_times.has_likely_limit(scheduling_class):
            return limit_s
        return run_times.guess(scheduling_class, limit_s, fewest_tasks=1) or 2 * age_s

    # Of many tasks, some end soon and some late. These ranks spread evenly, and a lone task gets the median.
    ranks = count(0.5, _GOLDEN_RATIO)

    def end_of(allocation: Allocation) -> float:
        if allocation.start < now:
            return run_times.possible_end(allocation, now, next(ranks) % 1)
        return min(allocation.end, allocation.start + run_time_s(allocation.scheduling_class))

    outlook = _run_ahead(state._replace(ledger=state.ledger.draft()), end_of)
    return _extended(outlook, state, run_time_s)


def _run_ahead(state: QueueState, end_of: Callable[[Allocation], float]) -> _Outlook:
    """It charges the state's ledger."""
    waiting, cluster, policy, ledger, now, carryover = state
    queues = {each: deque(islice(tasks, _EFFORT)) for each, tasks in waiting.items()}
    cluster, effort = cluster.copy(), 0
    endings = sorted((end_of(each), each.task) for each in cluster.by_end)
    starts: list[Allocation] = []
    while queues and effort < _EFFORT:
        decision = schedule(queues, cluster, policy, ledger, now, carryover)
        carryover, effort = decision.carryover, effort + len(queues) + len(decision.starts)
        starts += decision.starts
        for start in decision.starts:
            cluster.add(start)
            heapq.heappush(endings, (end_of(start), start.task))
            # A displaced task may be further back in its class than was read.
            with suppress(ValueError):
                queues[start.scheduling_class].remove(start.task)
            if not queues[start.scheduling_class]:
                del queues[start.scheduling_class]
        if decision.evictions:
            endings = sorted((now if task in decision.evictions else end, task) for end, task in endings)
        if math.isinf(later := min(endings[0][0] if endings else math.inf, cluster.next_window_end(now))):
            return _Outlook(starts, {})
        now = max(now, later)
        while endings and endings[0][0] <= now:
            ended = cluster.remove(heapq.heappop(endings)[1])
            ran_s = now - ended.start
            ledger.charge(ended.scheduling_class.account, ended.gpus * ran_s, ended.slots * ran_s, now)
    return _Outlook(starts, queues)


def _extended(
    outlook: _Outlook, state: QueueState, run_time_s: Callable[[SchedulingClass], float]
) -> dict[int, float]:
    """Add the jobs that the outlook did not reach, as if work went on starting at the same rate."""

    def work(each: SchedulingClass) -> float:
        charge = QuotaCharge.least(each.request)
        return (charge.gpus + charge.slots * state.policy.slot_weight) * run_time_s(each)

    starts, cluster = outlook.by_job(), state.cluster
    started = Counter(each.scheduling_class for each in outlook.starts)
    if not outlook.unreached or not (done := sum(work(each) * tasks for each, tasks in started.items())):
        return starts
    time = outlook.starts[-1].start
    pace, tasks = (time - state.now) / done, []
    for each, queue in outlook.unreached.items():
        if fits(each.request, cluster.available, cluster.allowed(Hosts.of(each.request), each.account.queue)):
            cost_s = pace * work(each)
            tasks += [(-each.priority, task, cost_s) for task in queue]
            # Only the class's first tasks were read, so nothing is known of what follows them.
            if len(queue) + started[each] >= _EFFORT:
                tasks[-1] = (*tasks[-1][:2], math.inf)
    for _, task, cost_s in sorted(tasks):
        if math.isinf(time):
            break
        starts.setdefault(task.job, time)
        time += cost_s
    return starts
