"""The nodes and the tasks that run on them. The server or a simulation keeps this up to date."""

import math
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gpuyard.jobs.types import WHOLE, ResourceRequest, TaskId
from gpuyard.scheduler.nodes import GLOBAL, SLOTS, Amounts, Capacity, Grant, Node, Shape
from gpuyard.scheduler.packing import LearningPacker, Packer, changed
from gpuyard.scheduler.placement import Allowed, Hosts, fits, place
from gpuyard.scheduler.windows import Window

_MOST_REMEMBERED_REQUESTS = 10_000
_MOST_REMEMBERED_HOSTS = 64

Holding = list[tuple[str, Amounts]]
"""What a task holds on each of its nodes."""


class Account(NamedTuple):
    user: str
    project: str = ""
    queue: str = ""


class SchedulingClass(NamedTuple):
    """All that the scheduler knows about a task. The tasks of one class start in the order of their age."""

    request: ResourceRequest
    account: Account = Account("")
    priority: int = 0
    rerunnable: bool = False

    @property
    def kind(self) -> tuple[str, int, bool]:
        """Tasks of one kind are expected to run alike."""
        return self.account.user, self.request.gpus, self.request.multi_host


class Allocation(NamedTuple):
    """What a task holds, and for how long. Allocations sort by the latest time at which they end."""

    end: float
    start: float
    task: TaskId
    scheduling_class: SchedulingClass
    grants: tuple[Grant, ...]
    is_leaving: bool = False

    @classmethod
    def at(
        cls, start: float, task: TaskId, scheduling_class: SchedulingClass, grants: tuple[Grant, ...]
    ) -> "Allocation":
        end = start + (scheduling_class.request.runtime_s or math.inf)
        return cls(end, start, task, scheduling_class, grants)

    @property
    def kind(self) -> object:
        return None if self.is_leaving else self.scheduling_class.kind

    @property
    def slots(self) -> int:
        return sum(grant.slots for grant in self.grants)

    @property
    def gpu_shares(self) -> int:
        return sum(len(grant.cards) * grant.share for grant in self.grants)

    @property
    def gpus(self) -> float:
        return self.gpu_shares / WHOLE


@dataclass(slots=True)
class AccountUsage:
    """The sums over an account's running tasks that give their usage up to any time."""

    tasks: int = 0
    slots: int = 0
    gpu_shares: int = 0
    slot_starts: float = 0
    gpu_starts: float = 0
    booked_gpu_s: float = 0

    def count(self, allocation: Allocation, sign: int) -> None:
        slots, shares = sign * allocation.slots, sign * allocation.gpu_shares
        self.tasks += sign
        self.slots += slots
        self.gpu_shares += shares
        self.slot_starts += slots * allocation.start
        self.gpu_starts += shares / WHOLE * allocation.start
        self.booked_gpu_s += shares / WHOLE * (allocation.scheduling_class.request.runtime_s or 0)

    def used_by(self, time: float) -> tuple[float, float]:
        """Return the GPU-seconds and slot-seconds that the tasks will have used by then."""
        return self.gpu_shares / WHOLE * time - self.gpu_starts, self.slots * time - self.slot_starts


class Cluster:
    def __init__(
        self, nodes: Iterable[Node] = (), pools: Mapping[str, int] = {}, packer: Packer | None = None
    ) -> None:
        self._packer = packer or LearningPacker()
        self.nodes: dict[str, Node] = {}
        self.capacity = Capacity(self._packer)
        """What is free now."""
        self.available = Capacity(self._packer)
        """What would be free without any task. It lacks unavailable GPUs and what others hold."""
        self.idle = Capacity(self._packer)
        """All that the nodes have."""
        self.by_end: list[Allocation] = []
        self.limited: dict[object, list[Allocation]] = {}
        """Those of them that have an end, in the same order, by the kind of task whose limits are alike."""
        self.loads: dict[Account, AccountUsage] = {}
        self.windows: dict[int, Window] = {}
        self._idle_places: dict[ResourceRequest, tuple[Grant, ...] | None] = {}
        self._allowed: dict[tuple[Hosts, str, tuple[Window, ...]], Allowed] = {}
        self._holdings: dict[TaskId, Holding] = {}
        self._could_run: dict[tuple[ResourceRequest, Allowed], bool] = {}
        self._allocations: dict[TaskId, Allocation] = {}
        self._by_node: dict[str, dict[TaskId, Allocation]] = {}
        self._grants: dict[str, dict[TaskId, Grant]] = {}
        self.set_pools(pools)
        for node in nodes:
            self.set_node(node)

    @property
    def hosts(self) -> list[Node]:
        return [node for name, node in self.nodes.items() if name != GLOBAL and not node.is_planned]

    def copy(self) -> "Cluster":
        copy = Cluster(self.nodes.values())
        copy.windows = self.windows.copy()
        for allocation in self.by_end:
            copy.add(allocation)
        return copy

    def set_pools(self, pools: Mapping[str, int]) -> None:
        self.set_node(Node(GLOBAL, Shape(0, 0, counted=pools)))

    def set_node(self, node: Node) -> None:
        if self.idle.free.get(node.name) != node.shape.idle:
            self._idle_places.clear()
        self.nodes[node.name] = node
        self._forget_nodes()
        self.idle.put(node.name, node.shape.idle)
        others = node.others
        for task, grant in self.grants_on(node.name).items():
            # Slots that others give up must not let a second task onto the node.
            if self._allocations[task].scheduling_class.request.exclusive:
                others = others._replace(slots=max(others.slots, node.shape.slots - grant.slots))
        vacant = node.shape.idle.minus(node.shape.amounts(others))
        for capacity in (self.available, self.capacity):
            capacity.put(node.name, vacant._replace(vacant_slots=vacant.amounts[SLOTS]))
        for grant in self.grants_on(node.name).values():
            self.capacity.take(grant)

    def remove_node(self, name: str) -> None:
        del self.nodes[name]
        self._forget_nodes()
        self._idle_places.clear()
        for capacity in (self.idle, self.available, self.capacity):
            capacity.put(name, None)

    def windows_against(self, account: Account, start: float, end: float) -> tuple[Window, ...]:
        """Return the windows that keep the account's tasks off their nodes at some time in this span."""
        return tuple(
            each
            for each in self.windows.values()
            if each.overlaps(start, end) and not each.admits(account.user, account.project)
        )

    def current_windows(self, now: float) -> list[Window]:
        """Return the windows that have not ended, the earliest first."""
        return sorted((each for each in self.windows.values() if each.end > now), key=lambda each: each.start)

    def next_window_end(self, now: float) -> float:
        return min((each.end for each in self.windows.values() if each.end > now), default=math.inf)

    def allowed(self, hosts: Hosts, queue: str, windows: tuple[Window, ...] = ()) -> Allowed:
        """Return a test of whether a node matches, is open to the queue and is in no window. It remembers."""
        if not (test := self._allowed.get((hosts, queue, windows))):
            if len(self._allowed) > _MOST_REMEMBERED_HOSTS:
                self._allowed.clear()
            nodes = self.nodes
            kept = {node for each in windows for node in each.nodes}
            test = self._allowed[hosts, queue, windows] = cache(
                lambda name: (
                    name in nodes
                    and name not in kept
                    and not nodes[name].closure(queue)
                    and hosts.match(name)
                )
            )
        return test

    def place_when_idle(self, request: ResourceRequest) -> tuple[Grant, ...] | None:
        """Return the least that the request would get if the whole cluster were available and idle."""
        request = changed(request, runtime_s=None, max_slots=None)
        if request not in self._idle_places:
            if len(self._idle_places) > _MOST_REMEMBERED_REQUESTS:
                self._idle_places.clear()
            self._idle_places[request] = place(request, self.idle, Hosts.of(request).match)
        return self._idle_places[request]

    def could_run(self, request: ResourceRequest, allowed: Allowed) -> bool:
        """Return whether the request would fit once all tasks had ended. It remembers."""
        if (answer := self._could_run.get((request, allowed))) is None:
            if len(self._could_run) > _MOST_REMEMBERED_REQUESTS:
                self._could_run.clear()
            answer = self._could_run[request, allowed] = fits(request, self.available, allowed)
        return answer

    def _forget_nodes(self) -> None:
        for remembered in (self._allowed, self._holdings, self._could_run):
            remembered.clear()

    def allocations_on(self, node: str) -> Collection[Allocation]:
        return self._by_node.get(node, {}).values()

    def holding_of(self, grants: Iterable[Grant]) -> Holding:
        nodes = self.nodes
        return [(each.node, nodes[each.node].shape.amounts(each)) for each in grants if each.node in nodes]

    def holding(self, task: TaskId) -> Holding:
        """Return what a running task holds. It remembers."""
        if (holding := self._holdings.get(task)) is None:
            holding = self._holdings[task] = self.holding_of(self._allocations[task].grants)
        return holding

    def grants_on(self, node: str) -> Mapping[TaskId, Grant]:
        return self._grants.get(node, {})

    def add(self, allocation: Allocation) -> None:
        self._allocations[allocation.task] = allocation
        insort(self.by_end, allocation)
        if allocation.end < math.inf:
            insort(self.limited.setdefault(allocation.kind, []), allocation)
        self._packer.observe(allocation.scheduling_class.request, allocation.grants[0].slots, self.idle)
        if (account := allocation.scheduling_class.account) not in self.loads:
            self.loads[account] = AccountUsage()
        self.loads[account].count(allocation, 1)
        for grant in allocation.grants:
            self._grants.setdefault(grant.node, {})[allocation.task] = grant
            self._by_node.setdefault(grant.node, {})[allocation.task] = allocation
            self.capacity.take(grant)
        self._settle_exclusive(allocation)

    def remove(self, task: TaskId) -> Allocation:
        allocation = self._allocations.pop(task)
        self._holdings.pop(task, None)
        del self.by_end[bisect_left(self.by_end, allocation[:3])]
        if allocation.end < math.inf:
            alike = self.limited[allocation.kind]
            del alike[bisect_left(alike, allocation[:3])]
            if not alike:
                del self.limited[allocation.kind]
        load = self.loads[allocation.scheduling_class.account]
        load.count(allocation, -1)
        if not load.tasks:
            del self.loads[allocation.scheduling_class.account]
        for grant in allocation.grants:
            del self._grants[grant.node][task], self._by_node[grant.node][task]
            self.capacity.give_back(grant)
        self._settle_exclusive(allocation)
        return allocation

    def _settle_exclusive(self, allocation: Allocation) -> None:
        for grant in allocation.grants if allocation.scheduling_class.request.exclusive else ():
            if grant.node in self.nodes:
                self.set_node(self.nodes[grant.node])

    def change_class(self, task: TaskId, scheduling_class: SchedulingClass) -> Allocation:
        """Give a running task another class. Its end follows the new run time, unless it is leaving."""
        old = self.remove(task)
        new = Allocation.at(old.start, task, scheduling_class, old.grants)
        self.add(new := new._replace(end=old.end, is_leaving=True) if old.is_leaving else new)
        return new

    def mark_leaving(self, task: TaskId, now: float) -> None:
        """Note that a task has been told to end, so that its resources are expected back at once."""
        self.add(self.remove(task)._replace(end=now, is_leaving=True))
