"""Deleting the records of jobs that ended long ago. What they used stays in the totals."""

from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.launches import Launches
from gpuyard.batch.storage.usage import UsageTotals

_TASKS_AT_A_TIME = 1000


class Retention:
    def __init__(self, database: Database, launches: Launches, usage: UsageTotals) -> None:
        self._database, self._launches, self._usage = database, launches, usage

    def expired(self, before: float, after: tuple[float, int], limit: int) -> list[tuple[float, int]]:
        """A page of the ends and ids of the jobs that ended before that time."""
        rows = self._database.execute(
            "SELECT ended_at, id FROM job INDEXED BY job_by_end WHERE ended_at >= ?1 AND ended_at < ?3"
            " AND (ended_at > ?1 OR id > ?2) ORDER BY ended_at, id LIMIT ?4",
            *(*after, before, limit),
        )
        return [(ended_at, job) for ended_at, job in rows]

    def delete_some(self, jobs: list[int]) -> bool:
        """Do one short transaction's part, since an array can be huge. Return whether the jobs are gone."""
        execute = self._database.execute
        with self._database.transaction():
            query = "SELECT job, number FROM task WHERE job = ANY(?) ORDER BY job, number LIMIT ?"
            if tasks := execute(query, jobs, _TASKS_AT_A_TIME):
                last_job, last_task = tasks[-1]
                whole = [job for job in jobs if job < last_job]
                self._usage.spread("attempt.job = ANY(?)", whole)
                self._usage.spread("attempt.job = ? AND task <= ?", last_job, last_task)
                execute("DELETE FROM task WHERE job = ANY(?)", whole)
                execute("DELETE FROM task WHERE job = ? AND number <= ?", last_job, last_task)
            if is_done := len(tasks) < _TASKS_AT_A_TIME:
                self._launches.delete(jobs)
                execute("DELETE FROM job WHERE id = ANY(?)", jobs)
        return is_done
