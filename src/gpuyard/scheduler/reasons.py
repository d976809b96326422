"""Finding out why a task must wait, and putting that into words. This happens after a cycle, on request."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from gpuyard.common.text import counted
from gpuyard.scheduler.availability import Unavailability
from gpuyard.scheduler.cluster import SchedulingClass
from gpuyard.scheduler.cycle import Cycle
from gpuyard.scheduler.feasibility import describe_gpus, infeasible_reason
from gpuyard.scheduler.mix import Need
from gpuyard.scheduler.nodes import GLOBAL, MEMORY, SLOTS, FreeResources, Shape
from gpuyard.scheduler.placement import Hosts, fits, free_cards, per_vendor, room
from gpuyard.scheduler.quotas import QuotaCharge, QuotaExcess
from gpuyard.scheduler.reservations import Reservation

_MOST_NAMED_CAUSES = 3


class PendingReason(NamedTuple):
    """Why the next task of a scheduling class does not start."""

    code: Literal["infeasible", "node_unavailable", "gpu_unavailable", "quota", "reserved", "resources"]
    job: int | None = None
    """The earlier job for which the resources or the quota are kept."""
    quota: QuotaExcess | None = None
    unavailable: tuple[Unavailability, ...] = ()
    """What keeps the task off nodes or GPUs that would suit it."""


class _Counts(NamedTuple):
    """What the open nodes have for one kind of GPU request."""

    free_gpus: int
    gpus: int
    states: list[tuple[FreeResources, int]]
    """The states of the nodes that have enough free GPUs, and how many nodes are in each."""
    most_memory: int
    """The most that one of those nodes has free."""
    tallies: dict[int, str]
    """How many slots and how much memory those nodes have free, as phrases."""
    is_every_node: bool
    unavailable: dict[Shape, list[Unavailability]]


class PendingReasons:
    """The reasons after one cycle. Classes share the counts, so that a long list of jobs is quick."""

    def __init__(self, cycle: Cycle) -> None:
        self._cycle, self._cluster, self._present = cycle, cycle.cluster, cycle.timeline.present
        self._counts: dict[object, _Counts] = {}

    def find(self, pending: SchedulingClass) -> PendingReason:
        cycle, request, account = self._cycle, pending.request, pending.account
        allowed, least = cycle.allowed(pending), Need.least(request)
        counts = self._count(pending)
        causes: tuple[Unavailability, ...] = ()
        for shape, unavailable in counts.unavailable.items():
            if room(shape.idle, request) >= least.slots:
                causes += tuple(unavailable)
        if not fits(request, self._cluster.available, allowed):
            if not self._cluster.place_when_idle(request):
                return PendingReason("infeasible")
            if causes:
                is_open = fits(request, self._cluster.idle, allowed)
                return PendingReason("gpu_unavailable" if is_open else "node_unavailable", unavailable=causes)
        if excess := cycle.quota_excesses.get(pending) or cycle.quotas.excess(
            account, QuotaCharge.least(request), cycle.end_of(request), cycle.turn_of(pending)
        ):
            return PendingReason("quota", excess.job, excess)
        could_fit = counts.states and counts.most_memory >= least.memory_mib
        job = self._blocking_job(pending) if could_fit else None
        return PendingReason("resources" if job is None else "reserved", job, unavailable=causes)

    def describe(self, pending: SchedulingClass, reason: PendingReason) -> str:
        if reason.code == "infeasible":
            return infeasible_reason(pending.request, self._cluster)
        if reason.quota:
            return str(reason.quota)
        if reason.code == "node_unavailable":
            return _describe_causes(reason.unavailable)
        text = self._shortage(pending, reason.job)
        if reason.job is not None:
            text += f", but job {reason.job} came first"
        # An autoscaler may never add a node for a task that the present ones can run.
        causes = tuple(each for each in reason.unavailable if each.kind != "planned")
        return f"{text} ({_describe_causes(causes)})" if causes else text

    def _blocking_job(self, pending: SchedulingClass) -> int | None:
        """If the task would fit but for the reservations, return the job of the first that is in its way."""
        cycle, request = self._cycle, pending.request
        turn, allowed = cycle.turn_of(pending), cycle.allowed(pending)
        for reservation in cycle.timeline.in_the_way(cycle.applicant(pending)):
            if reservation.turn < turn and any(self._spare(pending, reservation)):
                return reservation.turn.job if fits(request, self._present, allowed) else None
        return None

    def _spare(self, pending: SchedulingClass, reservation: Reservation) -> Iterator[FreeResources]:
        """Yield what a reservation leaves of the nodes and cluster-wide resources that suit a task."""
        request, least = pending.request, Need.least(pending.request)
        allowed = self._cycle.allowed(pending)
        for node, spare in reservation.spare.items():
            free = self._present.free[node]
            is_shared = node == GLOBAL and any(name in free.shape.counted for name, _ in request.counted)
            if is_shared or (room(free, request) >= least.slots and allowed(node)):
                yield spare.at_most(free)

    def _shortage(self, pending: SchedulingClass, blocking_job: int | None) -> str:
        """Name the resource that the task lacks, and say how much of it is free."""
        request, counts, least = pending.request, self._count(pending), Need.least(pending.request)
        blocking = (each for each in self._cycle.timeline.reservations if each.turn.job == blocking_job)
        spare = [free for each in blocking for free in self._spare(pending, each)]
        for name, count in request.counted:
            holders = [free for free in self._present.groups if name in free.shape.counted]
            idle = max((free.count_of(name) for free in holders), default=0)
            if idle < count or any(
                name in free.shape.counted and free.count_of(name) < count for free in spare
            ):
                total = max((free.shape.counted[name] for free in holders), default=0)
                return f"needs {count} of {name}; {max(0, idle)} of {total} free"
        if request.exclusive:
            states = self._present.count_states(self._cycle.allowed(pending))
            suitable = [
                (free, count) for free, count in states if room(free.shape.idle, request) >= least.slots
            ]
            empty = sum(count for free, count in suitable if room(free, request) >= least.slots)
            what = "its hosts" if request.multi_host else "a host"
            return f"needs {what} to itself; {empty} of {sum(count for _, count in suitable)} free"
        hosts = [free for free in spare if free.shape.slots]
        lacks_gpus = not counts.states or any(free_cards(free, request) < least.cards for free in hosts)
        memory = min((free.amounts[MEMORY] for free in hosts), default=counts.most_memory)
        if not lacks_gpus and max(0, memory) < least.memory_mib:
            return f"needs {least.memory_mib} MiB of memory; {counts.tallies[MEMORY]}"
        if (
            not hosts
            and len(per_vendor(request, self._present)) > 1
            and sum(room(free, request) * count for free, count in counts.states) >= request.slots
        ):
            return (
                f"needs {describe_gpus(request)} on each host, all of one vendor; too few of those are free"
            )
        if request.gpus and (lacks_gpus or (request.multi_host and not counts.is_every_node)):
            where = " on one host" if len(self._present.free) > 2 else ""
            where = " on each host" if request.multi_host else where
            return f"needs {describe_gpus(request)}{where}; {counts.free_gpus} of {counts.gpus} free"
        return f"needs {counted(request.slots, 'CPU slot')}; {counts.tallies[SLOTS]}"

    def _count(self, pending: SchedulingClass) -> _Counts:
        request, queue = pending.request, pending.account.queue
        suitable = tuple(free.shape.suitable(request) for free in self._cluster.idle.groups)
        key = (
            Hosts.of(request),
            queue,
            self._cycle.windows_against(pending),
            request.gpu_share,
            Need.least(request).cards,
            suitable,
        )
        if key not in self._counts:
            self._counts[key] = self._count_afresh(pending)
        return self._counts[key]

    def _count_afresh(self, pending: SchedulingClass) -> _Counts:
        request, states = pending.request, self._present.count_states(self._cycle.allowed(pending))
        cards, needed = Counter[bool](), Need.least(request).cards
        for free, count in states:
            for group in free.shape.suitable(request):
                for at in group:
                    cards[free.amounts[at] >= request.gpu_share] += count
        with_gpus = [(free, count) for free, count in states if free_cards(free, request) >= needed]
        tallies = {}
        for at in (SLOTS, MEMORY):
            idle = sum(max(0, free.amounts[at]) * count for free, count in with_gpus)
            total = sum(free.shape.idle.amounts[at] * count for free, count in with_gpus)
            tallies[at] = f"{idle} of {total} free"
        most_memory = max((max(0, free.amounts[MEMORY]) for free, _ in with_gpus), default=0)
        is_every_node, unavailable = len(with_gpus) == len(states), self._unavailable(pending)
        return _Counts(
            cards[True], cards.total(), with_gpus, most_memory, tallies, is_every_node, unavailable
        )

    def _unavailable(self, pending: SchedulingClass) -> dict[Shape, list[Unavailability]]:
        """Return what closes the hosts that the request may use, or withholds the cards that suit it."""
        found: dict[Shape, list[Unavailability]] = {}
        request, kept = pending.request, self._kept_nodes(pending)
        for node in self._cluster.nodes.values():
            if not (node.unavailable or node.name in kept) or not Hosts.of(request).match(node.name):
                continue
            causes = found.setdefault(node.shape, [])
            if closure := node.closure(pending.account.queue) or kept.get(node.name):
                causes.append(closure)
            elif request.gpus:
                suitable = [node.shape.cards[at].id for group in node.shape.suitable(request) for at in group]
                causes += [
                    node.withheld[gpu]._replace(gpus=(gpu,)) for gpu in suitable if gpu in node.withheld
                ]
        return found

    def _kept_nodes(self, pending: SchedulingClass) -> dict[str, Unavailability]:
        """Return the nodes on which the task would run into a window, each with the earliest."""
        kept: dict[str, Unavailability] = {}
        for window in sorted(self._cycle.windows_against(pending), key=lambda each: -each.start):
            text = f"it would run into {window}; only a job whose time limit ends before that can start there"
            kept |= {node: Unavailability(node, "window", window.manager, text) for node in window.nodes}
        return kept


@lru_cache(maxsize=256)
def _describe_causes(causes: tuple[Unavailability, ...]) -> str:
    """Name the first few closed nodes and unavailable GPUs. Each cause stands for one node or one GPU."""
    counts = Counter((bool(each.gpus), str(each)) for each in causes)
    phrases = [f"{count} {text}" if is_gpu else text for (is_gpu, text), count in counts.items()]
    if len(phrases) > _MOST_NAMED_CAUSES:
        phrases[_MOST_NAMED_CAUSES:] = [f"and {len(phrases) - _MOST_NAMED_CAUSES} more"]
    return "; ".join(phrases)
