"""Attempts' records of what they used, and the sums of GPU use."""

from collections.abc import Mapping
from dataclasses import astuple

from gpuyard.batch.stats.record import AttemptRecord
from gpuyard.batch.stats.totals import GpuTotals, HourlyTotals
from gpuyard.batch.storage.database import Database
from gpuyard.jobs.types import AttemptId
from gpuyard.scheduler.policy import HOUR_S

_COLUMNS = "first_at, last_at, held_s, measured_s, busy_s, energy_j"
_DAY = 24


class Stats:
    def __init__(self, database: Database) -> None:
        self._execute, self._execute_many = database.execute, database.execute_many

    def record(self, attempt: AttemptId) -> AttemptRecord | None:
        rows = self._execute(
            "SELECT record FROM attempt_stats WHERE job = ? AND task = ? AND number = ?", *attempt
        )
        return AttemptRecord.decode(rows[0][0]) if rows else None

    def save(self, records: Mapping[AttemptId, AttemptRecord], more: HourlyTotals) -> None:
        """For use inside a transaction."""
        # An ended job may have been deleted meanwhile.
        self._execute_many(
            "INSERT INTO attempt_stats (job, task, number, record) SELECT job, task, number, ? FROM attempt"
            " WHERE job = ? AND task = ? AND number = ?"
            " ON CONFLICT (job, task, number) DO UPDATE SET record = excluded.record",
            [(record.encode(), *each) for each, record in records.items()],
        )
        self._execute_many(
            f"INSERT INTO gpu_use (hours, hour, owner, project, {_COLUMNS})"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (hours, hour, owner, project) DO UPDATE SET"
            " first_at = CASE WHEN excluded.first_at < gpu_use.first_at"
            "  THEN excluded.first_at ELSE gpu_use.first_at END,"
            " last_at = CASE WHEN excluded.last_at > gpu_use.last_at"
            "  THEN excluded.last_at ELSE gpu_use.last_at END,"
            " held_s = gpu_use.held_s + excluded.held_s,"
            " measured_s = gpu_use.measured_s + excluded.measured_s,"
            " busy_s = gpu_use.busy_s + excluded.busy_s,"
            " energy_j = coalesce(gpu_use.energy_j + excluded.energy_j, gpu_use.energy_j, excluded.energy_j)",
            [
                (hours, key.hour // hours * hours, key.user, key.project, *astuple(totals))
                for key, totals in more.items()
                for hours in (1, _DAY)
            ],
        )

    def totals_near(self, since: float, until: float) -> list[tuple[str, str, GpuTotals]]:
        """Users, projects and sums. The hours at the period's edges come singly, and may lie outside."""
        # A sum counts in the hour in which it ends, so it may begin in the one before.
        first, end = int(since // HOUR_S), int(until // HOUR_S) + 2
        days_from = min(end, -(-(first + 2) // _DAY) * _DAY)
        days_to = max(days_from, (end - 2) // _DAY * _DAY)
        rows = self._execute(
            "SELECT owner, project, min(first_at), max(last_at), sum(held_s), sum(measured_s),"
            " sum(busy_s), sum(energy_j) FROM gpu_use WHERE hours = ? AND hour >= ? AND hour < ?"
            " GROUP BY owner, project",
            *(_DAY, days_from, days_to),
        )
        for edge in ((first, days_from), (days_to, end)):
            query = (
                f"SELECT owner, project, {_COLUMNS} FROM gpu_use WHERE hours = 1 AND hour >= ? AND hour < ?"
            )
            rows = [*rows, *self._execute(query, *edge)]
        return [(owner, project, GpuTotals(*sums)) for owner, project, *sums in map(tuple, rows)]
