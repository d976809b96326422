"""`GpuTotals`: the sums of GPU use from which `usage` reports."""

from dataclasses import dataclass
from typing import NamedTuple

from gpuyard.scheduler.policy import HOUR_S

NAMESPACE_PREFIX = "namespace:"
"""Pods outside the queue count under this and their namespace, in place of a user."""


@dataclass(slots=True)
class GpuTotals:
    """All times are in GPU-seconds."""

    first_at: float
    last_at: float
    held_s: float = 0
    """Only for pods outside the queue. What jobs hold is known from their attempts."""
    measured_s: float = 0
    busy_s: float = 0
    energy_j: float | None = None

    def add(self, other: "GpuTotals", part: float = 1) -> None:
        self.first_at, self.last_at = min(self.first_at, other.first_at), max(self.last_at, other.last_at)
        self.held_s += other.held_s * part
        self.measured_s += other.measured_s * part
        self.busy_s += other.busy_s * part
        if other.energy_j is not None:
            self.energy_j = (self.energy_j or 0) + other.energy_j * part

    def part_within(self, since: float, until: float) -> float:
        """How much of the sums falls into a period, if they grew evenly."""
        if since <= self.first_at and self.last_at <= until:
            return 1
        overlap_s = min(until, self.last_at) - max(since, self.first_at)
        return overlap_s / (self.last_at - self.first_at) if overlap_s > 0 else 0


class TotalsKey(NamedTuple):
    hour: int
    user: str
    project: str


class HourlyTotals(dict[TotalsKey, GpuTotals]):
    def count(self, user: str, project: str, totals: GpuTotals) -> None:
        """A span counts in the hour in which it ends."""
        key = TotalsKey(int(totals.last_at // HOUR_S), user, project)
        if key not in self:
            self[key] = GpuTotals(totals.first_at, totals.last_at)
        self[key].add(totals)
