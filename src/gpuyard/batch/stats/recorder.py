"""`Recorder`: keeps the records of the attempts that are being sampled, and stores them now and then."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.events import Effects
from gpuyard.batch.stats.record import (
    AttemptRecord,
    GpuRecord,
    HostRecord,
    gpu_curves,
    host_curves,
    longest_span_s,
)
from gpuyard.batch.stats.totals import NAMESPACE_PREFIX, GpuTotals, HourlyTotals
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.sample_times import SAMPLES_IN_A_REPORT
from gpuyard.hardware.sampling.samples import GpuUse, HolderSample
from gpuyard.jobs.types import WHOLE, AttemptId
from gpuyard.scheduler.nodes import Card, Grant

# A record is due to be stored once this part of it is new, or this much time.
_UNSAVED_PART, _MOST_UNSAVED_S = 0.05, 900
_MOST_SAVED_AT_ONCE = 100
_OUTSIDE_UNSAVED_S = 60
_SHORTEST_S = 1


@dataclass(slots=True, eq=False)
class LiveRecord:
    """A record that can still grow."""

    attempt: Attempt
    record: AttemptRecord
    unsaved: HourlyTotals = field(default_factory=HourlyTotals)
    """It is stored together with the record, so that a restart counts no sample twice."""
    saved_at: float = 0
    ended_at: float | None = None
    idle_warning: str | None = None

    def current_host(self, node: str, now: float) -> HostRecord | None:
        host = self.record.hosts.get(node)
        if not host or self.ended_at:
            return None
        age_s = now - self.attempt.allocation.start - host.until_s
        return (
            host if age_s <= SAMPLES_IN_A_REPORT * host.interval_s + longest_span_s(host.interval_s) else None
        )

    def idle_s(self, now: float) -> float:
        """For how long the attempt is known to have used none of its GPUs, up to now."""
        hosts = [self.current_host(each.node, now) for each in self.attempt.host_grants if each.cards]
        return min((host.idle_s if host else 0 for host in hosts), default=0)


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.live: dict[AttemptId, LiveRecord] = {}
        self.late_s = 0.0
        """For how long after an attempt's end its last samples may arrive."""
        self.held_outside: dict[str, float] = {}
        """The GPUs that pods outside the queue hold now, by the name that stands for their user."""
        self._ended: deque[tuple[float, Attempt]] = deque()
        self._ended_on: dict[str, dict[Attempt, float]] = {}
        self._due: dict[AttemptId, LiveRecord] = {}
        self._outside, self._outside_saved_at = HourlyTotals(), time.time()

    def follow(self, effects: Iterable[Effects]) -> None:
        for each in effects:
            if each.ended:
                self._attempt_ended(each.ended.attempt, each.ended.usage.time)
            elif each.withdrawn:
                self.live.pop(each.withdrawn.id, None)
                self._due.pop(each.withdrawn.id, None)

    def _attempt_ended(self, attempt: Attempt, ended_at: float) -> None:
        if live := self.live.get(attempt.id):
            live.ended_at = ended_at
        elif not self.late_s or ended_at < attempt.allocation.start + _SHORTEST_S:
            return
        self._ended.append((time.time(), attempt))
        for grant in attempt.host_grants:
            self._ended_on.setdefault(grant.node, {})[attempt] = ended_at

    def ended_on(self, node: str) -> Mapping[Attempt, float]:
        """The attempts that may still get samples from the node, each with its end."""
        return self._ended_on.get(node, {})

    def add(
        self,
        attempt: Attempt,
        grant: Grant,
        cards: Iterable[Card],
        samples: Sequence[HolderSample],
        interval_s: float,
        idle_below: float,
    ) -> LiveRecord:
        """Take samples from one host, oldest first. `cards` are that host's."""
        if not (live := self.live.get(attempt.id)):
            live = self.live[attempt.id] = LiveRecord(attempt, self.record(attempt.id))
            live.ended_at = self.ended_on(grant.node).get(attempt)
        live.attempt, start, totals = attempt, attempt.allocation.start, GpuTotals(math.inf, 0)
        if not (host := live.record.hosts.get(grant.node)):
            host = live.record.hosts[grant.node] = HostRecord(interval_s, curves=host_curves(interval_s))
        for sample in samples:
            if sample.time - start > host.until_s:
                for use in sample.gpus:
                    if use.id not in host.gpus:
                        host.gpus[use.id] = _new_gpu(use, host, grant, cards)
                host.add(sample, start, interval_s, idle_below, totals)
        if totals.last_at and host.gpus:
            account = attempt.allocation.scheduling_class.account
            live.unsaved.count(account.user, account.project, totals)
        if totals.last_at - live.saved_at >= min(host.until_s * _UNSAVED_PART, _MOST_UNSAVED_S):
            self.save_soon(live)
        return live

    def save_soon(self, live: LiveRecord) -> None:
        self._due[live.attempt.id] = live

    def hold_outside(self, gpus: Mapping[str, float], since: float, until: float) -> None:
        """Count the GPUs that pods which are not the queue's have held, by namespace."""
        self.held_outside = {NAMESPACE_PREFIX + namespace: count for namespace, count in gpus.items()}
        for namespace, count in gpus.items():
            self.count_outside(namespace, GpuTotals(since, until, count * (until - since)))

    def count_outside(self, namespace: str, totals: GpuTotals) -> None:
        self._outside.count(NAMESPACE_PREFIX + namespace, "", totals)

    def save(self, everything: bool = False) -> None:
        """Store what is due. If that fails, it stays due."""
        now = time.time()
        while self._ended and self._ended[0][0] + self.late_s <= now:
            self._finish(self._ended.popleft()[1])
        for live in self.live.values() if everything else ():
            self._extend(live)
            self.save_soon(live)
        has_outside = bool(self._outside) and (
            everything or now > self._outside_saved_at + _OUTSIDE_UNSAVED_S
        )
        if not (self._due or has_outside):
            return
        # The others keep their place in line.
        saved = dict(islice(self._due.items(), None if everything else _MOST_SAVED_AT_ONCE))
        saved |= {key: live for key, live in self._due.items() if live.ended_at}
        more = HourlyTotals()
        for user, project, totals in self._unsaved(saved.values()):
            more.count(user, project, totals)
        with self._store.transaction():
            self._store.stats.save({key: live.record for key, live in saved.items()}, more)
        for key, live in saved.items():
            live.unsaved, live.saved_at = HourlyTotals(), now
            del self._due[key]
            if live.ended_at and live.attempt not in self.ended_on(live.attempt.host_grants[0].node):
                del self.live[key]
        self._outside, self._outside_saved_at = HourlyTotals(), now

    def _finish(self, attempt: Attempt) -> None:
        for grant in attempt.host_grants:
            del self._ended_on[grant.node][attempt]
            if not self._ended_on[grant.node]:
                del self._ended_on[grant.node]
        if live := self.live.get(attempt.id):
            self._extend(live)
            self.save_soon(live)

    def _extend(self, live: LiveRecord) -> None:
        allocation = live.attempt.allocation
        account = allocation.scheduling_class.account
        for host in live.record.hosts.values():
            if live.ended_at and host.gpus:
                live.unsaved.count(
                    account.user, account.project, host.extend_to(allocation.start, live.ended_at)
                )

    def _unsaved(self, records: Iterable[LiveRecord]) -> Iterator[tuple[str, str, GpuTotals]]:
        for hourly in (self._outside, *(live.unsaved for live in records)):
            yield from ((key.user, key.project, totals) for key, totals in hourly.items())

    def record(self, attempt: AttemptId) -> AttemptRecord:
        """It is empty if the attempt has had no sample."""
        if not (live := self.live.get(attempt)):
            return self._store.stats.record(attempt) or AttemptRecord()
        if live.ended_at:
            # Its last samples may yet come, so the record itself stays open.
            self._extend(live := LiveRecord(live.attempt, deepcopy(live.record), ended_at=live.ended_at))
        return live.record

    def totals(self, since: float, until: float) -> dict[tuple[str, str], GpuTotals]:
        """What was used in a period, by project and user."""
        sums: dict[tuple[str, str], GpuTotals] = {}
        stored = self._store.stats.totals_near(since, until)
        for user, project, totals in (*stored, *self._unsaved(self.live.values())):
            if part := totals.part_within(since, until):
                sums.setdefault((project, user), GpuTotals(since, until)).add(totals, part)
        return sums

    def idle_warning(self, attempt: Attempt) -> str | None:
        live = self.live.get(attempt.id) if self.live else None
        return live.idle_warning if live and live.idle_warning and live.idle_s(time.time()) else None

    def last_uses(self, attempt: Attempt, node: str) -> dict[str, GpuUse]:
        """What the attempt did with each of its cards at its last sample, if that is recent."""
        live = self.live.get(attempt.id)
        host = live.current_host(node, time.time()) if live else None
        return {gpu.card: gpu.last for gpu in host.gpus.values() if gpu.last} if host else {}


def _new_gpu(use: GpuUse, host: HostRecord, grant: Grant, cards: Iterable[Card]) -> GpuRecord:
    # A device plugin's cards are alike, so any of the grant's describes the GPU that the kubelet has picked.
    taken = {gpu.card for gpu in host.gpus.values()}
    name = use.id if use.id in grant.cards else next((each for each in grant.cards if each not in taken), "")
    card = next((each for each in cards if each.id == name), None) or Card(name, "", "")
    gpu = GpuRecord(
        use.id, name, grant.share / WHOLE, card.model or None, card.pci_ids, card.mig, card.memory_mib
    )
    gpu.curves = gpu_curves(host.interval_s)
    return gpu
