"""Jobs, tasks and attempts in the database. Methods that write run inside the caller's transaction."""

import json
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from gpuyard.model.errors import NotFoundError
from gpuyard.model.jobs import Ending, Launch, Request, StopSignal

JobView = dict[str, Any]

_ONLY_TASK = 1
_VIEW = """
    SELECT job.*, attempt.number AS attempt, gpus, started_at, exit_status, signal, reason
    FROM job LEFT JOIN attempt ON attempt.job = job.id
        AND attempt.number = (SELECT max(number) FROM attempt WHERE job = job.id)
"""


@dataclass(frozen=True)
class Submission:
    owner: str
    name: str
    request: Request
    launch: Launch
    idempotency_key: str | None = None


@dataclass(frozen=True)
class Attempt:
    job: int
    request: Request
    gpus: list[dict[str, Any]]
    """The id, model and UUID of each GPU that it holds."""
    mark: str
    """Random, and in the environment of the attempt's processes."""
    boot_id: str
    number: int = 1


class Store:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute

    def job_with_key(self, submission: Submission) -> int | None:
        row = self._execute(
            "SELECT id FROM job WHERE owner = ? AND idempotency_key = ?",
            (submission.owner, submission.idempotency_key),
        ).fetchone()
        return row["id"] if row else None

    def add_job(self, submission: Submission) -> int:
        request = json.dumps(asdict(submission.request))
        job = self._execute(
            "INSERT INTO job (owner, name, state, request, submitted_at, idempotency_key)"
            " VALUES (?, ?, 'pending', ?, ?, ?)",
            (submission.owner, submission.name, request, time.time(), submission.idempotency_key),
        ).lastrowid
        assert job is not None
        self._execute("INSERT INTO launch VALUES (?, ?)", (job, json.dumps(asdict(submission.launch))))
        return job

    def launch(self, job: int) -> Launch:
        return Launch(
            **json.loads(self._execute("SELECT launch FROM launch WHERE job = ?", (job,)).fetchone()[0])
        )

    def add_attempt(self, attempt: Attempt) -> None:
        key = (attempt.job, _ONLY_TASK)
        self._execute("UPDATE job SET state = 'running' WHERE id = ?", (attempt.job,))
        self._execute("INSERT INTO task (job, number, state) VALUES (?, ?, 'running')", key)
        self._execute(
            "INSERT INTO attempt (job, task, number, mark, boot_id, gpus, started_at)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*key, attempt.number, attempt.mark, attempt.boot_id, json.dumps(attempt.gpus), time.time()),
        )

    def withdraw_attempt(self, attempt: Attempt) -> None:
        """Put back a job whose attempt was recorded but never started."""
        self._execute("DELETE FROM task WHERE job = ?", (attempt.job,))
        self._execute("UPDATE job SET state = 'pending' WHERE id = ?", (attempt.job,))

    def end_attempt(self, attempt: Attempt, ending: Ending, ended_at: float) -> None:
        self._execute(
            "UPDATE attempt SET ended_at = ?, exit_status = ?, signal = ?, reason = ?"
            " WHERE job = ? AND number = ?",
            (ended_at, ending.exit_status, ending.signal, ending.reason, attempt.job, attempt.number),
        )
        self._execute("UPDATE task SET state = ? WHERE job = ?", (ending.state, attempt.job))
        self._end_job(attempt.job, ending.state, ended_at)

    def cancel(self, job: int, stop_signal: StopSignal) -> Request | None:
        """End a pending job, and return its request. Of a running job, only note the signal."""
        self._execute(
            "UPDATE task SET stop_signal = ? WHERE job = ? AND state = 'running'", (stop_signal, job)
        )
        row = self._execute("SELECT request FROM job WHERE id = ? AND state = 'pending'", (job,)).fetchone()
        if not row:
            return None
        self._end_job(job, "cancelled", time.time())
        return _request(row)

    def _end_job(self, job: int, state: str, ended_at: float) -> None:
        self._execute("UPDATE job SET state = ?, ended_at = ? WHERE id = ?", (state, ended_at, job))
        # An environment often holds secrets, and nothing needs it any more.
        self._execute(
            "UPDATE launch SET launch = json_set(launch, '$.environment', json('{}')) WHERE job = ?", (job,)
        )

    def pending(self) -> Iterator[tuple[int, Request]]:
        rows = self._execute(
            "SELECT id, request FROM job WHERE ended_at IS NULL AND state = 'pending' ORDER BY id"
        )
        return ((row["id"], _request(row)) for row in rows)

    def running(self) -> list[tuple[Attempt, StopSignal | None]]:
        rows = self._execute(
            "SELECT attempt.*, request, stop_signal FROM job"
            " JOIN task ON task.job = job.id"
            " JOIN attempt ON attempt.job = job.id AND attempt.task = task.number"
            " WHERE job.ended_at IS NULL AND attempt.ended_at IS NULL ORDER BY job.id"
        )
        return [
            (
                Attempt(
                    row["job"],
                    _request(row),
                    json.loads(row["gpus"]),
                    row["mark"],
                    row["boot_id"],
                    row["number"],
                ),
                row["stop_signal"],
            )
            for row in rows
        ]

    def job(self, job: int) -> JobView:
        row = self._execute(f"{_VIEW} WHERE job.id = ?", (job,)).fetchone()
        if not row:
            raise NotFoundError(f"there is no job {job}; see `gpuyard jobs --all`")
        return _view(row)

    def jobs(self, finished_too: bool) -> list[JobView]:
        condition = "" if finished_too else "WHERE job.ended_at IS NULL"
        return [_view(row) for row in self._execute(f"{_VIEW} {condition} ORDER BY job.id")]


def _request(row: sqlite3.Row) -> Request:
    return Request(**json.loads(row["request"]))


def _view(row: sqlite3.Row) -> JobView:
    plain = ("id", "name", "owner", "state", "reason", "exit_status", "signal", "attempt")
    return {
        **{key: row[key] for key in (*plain, "submitted_at", "started_at", "ended_at")},
        "request": json.loads(row["request"]),
        "assigned_gpus": json.loads(row["gpus"] or "[]"),
    }
