"""Reading stored jobs and attempts, including those that have ended."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuyard.batch.state.active_jobs import is_id
from gpuyard.batch.state.events import NodeStateSet
from gpuyard.batch.state.job import CUT_SHORT, Job, JobSpec
from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.encoding import decode_grants, decode_job, decode_spec
from gpuyard.batch.storage.engine import Row
from gpuyard.common.json_types import Json
from gpuyard.jobs.task_ranges import TaskSet
from gpuyard.jobs.types import AttemptId, State
from gpuyard.scheduler.cluster import SchedulingClass
from gpuyard.scheduler.nodes import GLOBAL, Grant

_PLAIN = ("job", "task", "name", "owner", "submitted_at", "started_at", "ended_at", "exit_status", "signal")


class PastAttempt(NamedTuple):
    spec: JobSpec
    grants: tuple[Grant, ...]
    record: Json


class History:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def find(self, word: str, owner: str = "") -> Job | None:
        """The job that has this id, or else the owner's latest job of this name."""
        if is_id(word):
            return self.job(int(word))
        query = (
            "SELECT * FROM job INDEXED BY job_by_name WHERE owner = ? AND name = ? ORDER BY id DESC LIMIT 1"
        )
        return next(map(decode_job, self._execute(query, owner, word)), None)

    def job(self, job: int) -> Job | None:
        return next(map(decode_job, self._execute("SELECT * FROM job WHERE id = ?", job)), None)

    def job_at_or_before(self, job: int) -> Job | None:
        query = "SELECT * FROM job WHERE id <= ? ORDER BY id DESC LIMIT 1"
        return next(map(decode_job, self._execute(query, job)), None)

    def jobs(
        self,
        after: int,
        limit: int,
        ended_too: bool,
        owner: str | None,
        state: State | None,
        active: Mapping[int, Job],
    ) -> list[Job]:
        """Jobs in the order of their ids. Those in `active` are taken from there, and not decoded again."""
        filters = {"id > ?": after, "owner = ?": owner, "state = ?": state}
        filters = {clause: value for clause, value in filters.items() if value is not None}
        table = "job" if ended_too else "job INDEXED BY active_job"
        where = " AND ".join(filters if ended_too else [*filters, "ended_at IS NULL"])
        rows = self._execute(
            f"SELECT * FROM {table} WHERE {where} ORDER BY id LIMIT ?", *filters.values(), limit
        )
        return [active.get(row["id"]) or decode_job(row) for row in rows]

    def newest_jobs(self, highest_id: int, limit: int, active: Mapping[int, Job]) -> list[Job]:
        """The newest first. Those in `active` are taken from there."""
        rows = self._execute("SELECT * FROM job WHERE id <= ? ORDER BY id DESC LIMIT ?", highest_id, limit)
        return [active.get(row["id"]) or decode_job(row) for row in rows]

    def tasks_in(self, job: Job, state: State) -> TaskSet:
        """The tasks whose last attempt ended in this state."""
        query = "SELECT number FROM task WHERE job = ? AND state = ?"
        rows = self._execute(query, job.id, state) if job.outcomes.get(state) else ()
        return TaskSet.of(job.spec.tasks.index(row[0]) for row in rows)

    def unsuccessful_tasks(self, job: Job) -> TaskSet:
        """The tasks that have failed or been cancelled."""
        if not job.outcomes.get("cancelled"):
            return self.tasks_in(job, "failed")
        # A task that was cancelled while it waited has no row that says so.
        return job.spec.all_tasks - job.unfinished - self.tasks_in(job, "succeeded")

    def attempts_of(self, job: int, tasks: Sequence[int]) -> list[Json]:
        """The attempts of these tasks in order, those that still run included."""
        rows = self._execute(
            "SELECT * FROM attempt WHERE job = ? AND task = ANY(?) ORDER BY task, number", job, list(tasks)
        )
        return [
            {key: row[key] for key in ("task", "started_at", "ended_at", "exit_status", "cause", "reason")}
            | {
                "attempt": row["number"],
                "hosts": [each.node for each in decode_grants(row["grants"]) if each.node != GLOBAL],
                "assigned_gpus": json.loads(row["gpus"]),
            }
            for row in rows
        ]

    def ended_jobs(
        self, since: float, owners: Sequence[str], names: Sequence[str], after: int, limit: int
    ) -> list[int]:
        """The ids of jobs that ended at or after that time. No owners or names stand for all."""
        filters: Json = {"ended_at >= ?": since, "+id > ?": after}
        lists = {"owner = ANY(?)": list(owners), "name = ANY(?)": list(names)}
        filters |= {clause: value for clause, value in lists.items() if value}
        # The pluses keep both engines to the index on end times, since most questions are about the last day.
        rows = self._execute(
            f"SELECT id FROM job INDEXED BY job_by_end WHERE {' AND '.join(filters)} ORDER BY +id LIMIT ?",
            *(*filters.values(), limit),
        )
        return [row[0] for row in rows]

    def owners_of_ended(self, jobs: list[int], latest: float) -> list[tuple[int, str]]:
        """Those of these jobs that had ended by that time, in order, each with its owner."""
        query = "SELECT id, owner FROM job WHERE id = ANY(?) AND +ended_at <= ? ORDER BY id"
        return [(job, owner) for job, owner in self._execute(query, jobs, latest)]

    def names(self, owner: str) -> list[str]:
        return [row[0] for row in self._execute("SELECT DISTINCT name FROM job WHERE owner = ?", owner)]

    def ended_runs(self, job: int, after: tuple[int, int], last_task: int, limit: int) -> list[Json]:
        """A page of a job's ended attempts, each with its task's state. `after` is a task and an attempt."""
        rows = self._execute(
            "SELECT attempt.*, task.state, attempt.number = ("
            "  SELECT max(number) FROM attempt AS other WHERE other.job = ?1 AND other.task = attempt.task"
            ") AS is_last FROM attempt JOIN task ON task.job = ?1 AND task.number = attempt.task"
            " WHERE attempt.job = ?1 AND (attempt.task, attempt.number) > (?2, ?3) AND attempt.task <= ?4"
            " AND ended_at IS NOT NULL ORDER BY attempt.task, attempt.number LIMIT ?5",
            *(job, *after, last_task, limit),
        )
        return [
            {**dict(row), "grants": decode_grants(row["grants"]), "usage": json.loads(row["usage"])}
            for row in rows
        ]

    def last_attempt(self, job: int, task: int) -> int:
        return (
            self._execute("SELECT max(number) FROM attempt WHERE job = ? AND task = ?", job, task)[0][0] or 0
        )

    def has_attempt(self, job: int, nonce: str) -> bool:
        return bool(self._execute("SELECT 1 FROM attempt WHERE job = ? AND nonce = ?", job, nonce))

    def last_host(self, job: int, task: int) -> str | None:
        query = "SELECT grants FROM attempt WHERE job = ? AND task = ? ORDER BY number DESC LIMIT 1"
        return next((decode_grants(row[0])[0].node for row in self._execute(query, job, task)), None)

    def first_job_since(self, since: float) -> int | None:
        """The lowest id among the jobs that have an attempt which ended at or after that time."""
        query = "SELECT min(+job) FROM attempt INDEXED BY attempt_by_end WHERE ended_at >= ?"
        first: int | None = self._execute(query, since)[0][0]
        return first

    def attempts(
        self, after: AttemptId, last_job: int, since: float, owner: str | None, name: str | None, limit: int
    ) -> list[PastAttempt]:
        """Attempts that have ended, in the order of their ids."""
        filters = {"+attempt.ended_at >= ?": since, "owner = ?": owner, "name = ?": name}
        filters = {clause: value for clause, value in filters.items() if value is not None}
        index = " INDEXED BY job_by_name" if name else " INDEXED BY job_by_owner" if owner else ""

        def select(where: str, *values: int) -> Sequence[Row]:
            # The plus keeps the engines from taking the index on end times, and sorting all that they find.
            return self._execute(
                "SELECT attempt.*, owner, name, request, spec, submitted_at"
                f" FROM job{index} CROSS JOIN attempt ON attempt.job = id"
                f" WHERE {' AND '.join(filters)} AND {where} ORDER BY id, task, number LIMIT ?",
                *(*filters.values(), *values, limit),
            )

        # Apart, so that a page can begin in the middle of a large array without reading up to there.
        rows = [*select("id = ? AND (task, number) > (?, ?)", *after)] if after.job <= last_job else []
        if len(rows) < limit and after.job < last_job:
            rows += select("id > ? AND id <= ? AND job > ?", after.job, last_job, after.job)
        return [
            PastAttempt(
                decode_spec(row["owner"], row["request"], row["spec"]),
                decode_grants(row["grants"]),
                {key: row[key] for key in (*_PLAIN, "cause", "reason")}
                | {
                    "attempt": row["number"],
                    "assigned_gpus": json.loads(row["gpus"]),
                    "usage": json.loads(row["usage"]),
                },
            )
            for row in rows[:limit]
        ]

    def run_times(self, limit: int) -> list[tuple[SchedulingClass, float]]:
        """How long the latest attempts ran, oldest first, without those that were cut short."""
        rows = self._execute(
            "SELECT attempt.ended_at - started_at, cause, owner, request, spec"
            " FROM attempt INDEXED BY attempt_by_end CROSS JOIN job ON id = attempt.job"
            " WHERE attempt.ended_at >= 0 ORDER BY attempt.ended_at DESC LIMIT ?",
            limit,
        )
        return [
            (decode_spec(*spec).scheduling_class, ran_s)
            for ran_s, cause, *spec in reversed(rows)
            if cause not in CUT_SHORT
        ]

    def node_states(self, node: str | None = None) -> list[NodeStateSet]:
        """What managers have done to one node or to all, oldest first."""
        rows = self._execute(
            'SELECT node, queue, is_available, "user", reason, time, gpu FROM node_state'
            " WHERE node = coalesce(?, node) ORDER BY id",
            node,
        )
        return [NodeStateSet(**{**dict(row), "is_available": bool(row["is_available"])}) for row in rows]
