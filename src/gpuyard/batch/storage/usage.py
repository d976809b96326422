"""`UsageTotals`: what each account has used, by the hour. The totals outlast the jobs' records."""

import math
from collections import defaultdict
from functools import cached_property, lru_cache

from gpuyard.batch.state.events import Usage
from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.encoding import decode_grants, decode_spec
from gpuyard.batch.storage.engine import Row
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.cluster import Account
from gpuyard.scheduler.policy import DAY_S, HOUR_S

_LONGEST, _SUMMED = "longest_attempt_s", "summed_until_day"
# Fair share forgets by the hour, which matters little for what is older than this.
_DAYS_BY_THE_HOUR = 7
_ADD = (
    "INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT ({unit}, owner, project, queue)"
    " DO UPDATE SET tasks = {table}.tasks + excluded.tasks, gpu_s = {table}.gpu_s + excluded.gpu_s,"
    " slot_s = {table}.slot_s + excluded.slot_s"
)
_SUMS = (
    "SELECT owner, project, queue, sum(tasks), sum(gpu_s), sum(slot_s) FROM {table}"
    " WHERE {unit} >= ? AND {unit} < ? GROUP BY owner, project, queue"
)
_HOURLY, _DAILY = {"table": "usage", "unit": "hour"}, {"table": "daily_usage", "unit": "day"}
_ADD_HOURLY, _ADD_DAILY = _ADD.format(**_HOURLY), _ADD.format(**_DAILY)
_ATTEMPTS = "SELECT started_at, attempt.ended_at, cause, grants, owner, request, spec FROM attempt"


class UsageTotals:
    """Methods that write must be called inside a transaction."""

    def __init__(self, database: Database) -> None:
        self._database, self._execute = database, database.execute

    def charge(self, usage: Usage, started_at: float) -> None:
        self._add([(int(usage.time // HOUR_S), *usage.account, 1, usage.gpu_s, usage.slot_s)])
        if (ran_s := usage.time - started_at) > HOUR_S:
            self._database.raise_counter(_LONGEST, math.ceil(ran_s))

    def _add(self, rows: list[tuple[int, str, str, str, int, float, float]]) -> None:
        self._database.execute_many(_ADD_HOURLY, rows)
        if late := [(hour // 24, *rest) for hour, *rest in rows if hour // 24 < self._summed_until]:
            self._database.execute_many(_ADD_DAILY, late)

    @cached_property
    def _summed_until(self) -> int:
        """Kept in memory, since every end of a task asks."""
        return self._database.counter(_SUMMED)

    def since(self, since: float) -> list[Usage]:
        """By the day as far as days have been summed, and then by the hour."""
        days = self._execute("SELECT * FROM daily_usage WHERE day >= ? ORDER BY day", int(since // DAY_S))
        first_hour = int(max(since, self._database.counter(_SUMMED) * DAY_S) // HOUR_S)
        hours = self._execute("SELECT * FROM usage WHERE hour >= ? ORDER BY hour", first_hour)
        return [
            Usage(number * length_s + middle_s, Account(owner, project, queue), tasks, gpu_s, slot_s)
            for rows, length_s, middle_s in ((days, DAY_S, DAY_S / 2), (hours, HOUR_S, 0))
            for number, owner, project, queue, tasks, gpu_s, slot_s in rows
        ]

    def sum_days(self, now: float) -> None:
        first, last = self._database.counter(_SUMMED), int(now // DAY_S) - _DAYS_BY_THE_HOUR
        self._execute(
            "INSERT INTO daily_usage SELECT hour / 24, owner, project, queue, sum(tasks), sum(gpu_s),"
            " sum(slot_s) FROM usage WHERE hour >= ? AND hour < ? GROUP BY hour / 24, owner, project, queue",
            *(first * 24, last * 24),
        )
        self._database.raise_counter(_SUMMED, last)
        vars(self).pop("_summed_until", None)

    def between(self, since: float, until: float) -> list[Usage]:
        """Amounts that add up to what ended attempts used in the period. A task counts where it ended.

        The table `usage` charges a whole attempt to the hour of its end. So it gives the period's whole
        hours, and the attempts that cross the edges of those are put right one by one.
        """
        first, last = math.ceil(since / HOUR_S) * HOUR_S, until // HOUR_S * HOUR_S
        parts = [Usage(since, Account(*row[:3]), *row[3:]) for row in self._sums(first, last)]
        reach_s = max(HOUR_S, self._database.counter(_LONGEST))
        query = (
            f"{_ATTEMPTS} INDEXED BY attempt_by_end CROSS JOIN job ON id = attempt.job"
            " WHERE attempt.ended_at >= ?1 AND attempt.ended_at < ?2 AND started_at < ?3"
            " AND (started_at < ?4 OR attempt.ended_at < ?5)"
        )
        last_edge = max(since, last)
        for start, end, cause, grants_text, *spec in (
            *self._execute(query, since, min(since + reach_s + 1, last_edge), until, since, first),
            *self._execute(query, last_edge, until + reach_s + 1, until, until, until),
        ):
            tasks, seconds = int(end < until), min(end, until) - max(start, since)
            if first <= end < last:
                tasks, seconds = 0, seconds - (end - start)
            gpus, slots = _amounts(grants_text, cause)
            parts.append(Usage(since, decode_spec(*spec).account, tasks, gpus * seconds, slots * seconds))
        return parts

    def _sums(self, since: float, until: float) -> list[Row]:
        """Of whole hours. The days among them that have been summed come from `daily_usage`."""
        first, last = int(since // HOUR_S), int(until // HOUR_S)
        first_day, last_day = math.ceil(first / 24), min(last // 24, self._database.counter(_SUMMED))
        ranges = [(_HOURLY, first, last)]
        if first_day < last_day:
            ranges = [
                (_HOURLY, first, first_day * 24),
                (_DAILY, first_day, last_day),
                (_HOURLY, last_day * 24, last),
            ]
        return [row for names, *limits in ranges for row in self._execute(_SUMS.format(**names), *limits)]

    def spread(self, where: str, *values: object) -> None:
        """Charge these attempts to the hours in which they ran, before their records are deleted."""
        changes = defaultdict[tuple[int, Account], list[float]](lambda: [0, 0])
        query = f"{_ATTEMPTS} JOIN job ON id = attempt.job WHERE {where}"
        for start, end, cause, grants_text, *spec in self._execute(query, *values):
            last = int(end // HOUR_S)
            for hour in range(int(start // HOUR_S), last):
                account, seconds = decode_spec(*spec).account, (hour + 1) * HOUR_S - max(start, hour * HOUR_S)
                for column, amount in enumerate(_amounts(grants_text, cause)):
                    changes[hour, account][column] += amount * seconds
                    changes[last, account][column] -= amount * seconds
        self._add(
            [(hour, *account, 0, gpu_s, slot_s) for (hour, account), (gpu_s, slot_s) in changes.items()]
        )


@lru_cache(maxsize=4096)
def _amounts(grants_text: str, cause: str | None) -> tuple[float, int]:
    """The GPUs and the slots for which an attempt is charged."""
    if cause == "hardware":
        return 0, 0
    grants = decode_grants(grants_text)
    return sum(len(each.cards) * each.share for each in grants) / WHOLE, sum(each.slots for each in grants)
