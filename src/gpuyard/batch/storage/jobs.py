"""`Store`: jobs, tasks, attempts and node states in the database."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.events import (
    AdmittedJob,
    Effects,
    EndedAttempt,
    Event,
    JobAltered,
    NodeStateSet,
    WindowSet,
)
from gpuyard.batch.state.job import Job
from gpuyard.batch.storage.accounts import Accounts
from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.encoding import (
    decode_grants,
    decode_job,
    encode_attempt,
    encode_progress,
    encode_spec,
    to_json,
)
from gpuyard.batch.storage.file_copies import FileCopies
from gpuyard.batch.storage.history import History
from gpuyard.batch.storage.launches import Launches
from gpuyard.batch.storage.repairs import FleetRepairs
from gpuyard.batch.storage.retention import Retention
from gpuyard.batch.storage.stats import Stats
from gpuyard.batch.storage.tokens import Tokens
from gpuyard.batch.storage.usage import UsageTotals
from gpuyard.batch.storage.windows import Windows
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import LaunchSpec, TaskId
from gpuyard.scheduler.cluster import Allocation

_ATTEMPT = "job = ? AND task = ? AND number = ?"


class Store:
    """Methods that write must be called inside `transaction`."""

    def __init__(self, place: Path | str) -> None:
        """`place` is a file, or PostgreSQL's address."""
        self.database = database = Database(place)
        self.transaction, self.close = database.transaction, database.close
        self.history, self.usage = History(database), UsageTotals(database)
        self.tokens, self.launches = Tokens(database), Launches(database.engine)
        self.retention, self.files = Retention(database, self.launches, self.usage), FileCopies(database)
        self.windows = Windows(database)
        self.repairs = FleetRepairs(database)
        self.accounts = Accounts(database, self.tokens)
        self.stats = Stats(database)
        self._execute, self._execute_many = database.execute, database.execute_many

    @property
    def has_erased(self) -> bool:
        return self.launches.has_erased

    def purge_log(self) -> None:
        self.launches.has_erased = not self.database.engine.truncate_log()

    def load_active(self, current_name: Callable[[str], str] = str) -> list[Job]:
        """The jobs that have not ended, with their attempts. `current_name` follows a renamed node."""
        rows = self._execute("SELECT * FROM job INDEXED BY active_job WHERE ended_at IS NULL ORDER BY id")
        jobs = {row["id"]: decode_job(row) for row in rows}
        for row in self._execute(
            "SELECT attempt.*, stop_signal FROM attempt JOIN task ON task.job = attempt.job"
            " AND task.number = attempt.task WHERE ended_at IS NULL"
        ):
            job, task = jobs[row["job"]], TaskId(row["job"], row["task"])
            grants = tuple(
                each._replace(node=current_name(each.node)) for each in decode_grants(row["grants"])
            )
            allocation = Allocation.at(row["started_at"], task, job.spec.scheduling_class, grants)
            columns = {name: row[name] for name in ("number", "nonce", "runner_handle", "stop_signal")}
            job.running[task.number] = Attempt(
                job,
                allocation,
                gpus=json.loads(row["gpus"]),
                **columns,
                **json.loads(row["notes"]),
            )
        return list(jobs.values())

    def last_job_id(self) -> int:
        return self.database.counter("job")

    def jobs_with_keys(self, owner: str, keys: Sequence[str]) -> dict[str, int]:
        query = (
            "SELECT idempotency_key, id FROM job INDEXED BY job_by_key"
            " WHERE owner = ? AND idempotency_key = ANY(?)"
        )
        return {row[0]: row[1] for row in self._execute(query, owner, list(keys))} if keys else {}

    def launch(self, job: int) -> LaunchSpec:
        return self.launches.load(job)

    def server(self) -> tuple[str, Json]:
        """The server's id, and the options of the cluster that it last used."""
        server_id, cluster = self._execute("SELECT id, engine FROM server")[0]
        return server_id, json.loads(cluster)

    def save_cluster(self, cluster: Json) -> None:
        self._execute("UPDATE server SET engine = ?", json.dumps(cluster))

    def save(self, event: Event, effects: Effects) -> None:
        """Write what an event changed, except for `changed_jobs`, which are collected for `save_jobs`."""
        if effects.added_jobs:
            self._add_jobs(effects.added_jobs)
        for attempt in effects.changed_attempts:
            self._save_attempt(attempt)
        if effects.ended:
            self._end_attempt(effects.ended)
        if effects.withdrawn:
            self._execute(f"DELETE FROM attempt WHERE {_ATTEMPT}", *effects.withdrawn.id)
            self._save_task(effects.withdrawn, "pending")
        if isinstance(event, JobAltered):
            statement = "UPDATE job SET name = ?, request = ?, spec = ? WHERE id = ?"
            self._execute(statement, event.name, *encode_spec(event.spec), event.job)
            self.launches.delete([event.job])
            self.launches.add([(event.job, vars(event.launch))])
        if isinstance(event, NodeStateSet):
            values = (event.node, event.queue, event.is_available, event.user, event.reason, event.time)
            statement = "INSERT INTO node_state VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            self._execute(statement, self.database.next_id("node_state"), *values, event.gpu)
        if isinstance(event, WindowSet):
            self.windows.save(event.window)

    def save_jobs(self, jobs: Collection[Job]) -> None:
        # One `qdel` leaves thousands of equal rows, and one statement for them all takes a third of the time.
        alike: defaultdict[tuple[str, str, float | None], list[int]] = defaultdict(list)
        for job, progress in zip(jobs, encode_progress(jobs), strict=True):
            alike[job.state, progress, job.ended_at].append(job.id)
        ended = []
        for (state, progress, ended_at), ids in alike.items():
            if ended_at is None:
                # To name `ended_at` would rewrite its indexes, even with the same value.
                self._execute(
                    "UPDATE job SET state = ?, progress = ? WHERE id = ANY(?)", state, progress, ids
                )
            else:
                statement = "UPDATE job SET state = ?, progress = ?, ended_at = ? WHERE id = ANY(?)"
                self._execute(statement, state, progress, ended_at, ids)
                ended += ids
        if ended:
            self.launches.erase_environments(ended)

    def _add_jobs(self, jobs: Sequence[tuple[Job, AdmittedJob]]) -> None:
        self._execute_many(
            "INSERT INTO job (id, owner, name, state, request, spec, progress, submitted_at, idempotency_key)"
            " VALUES (?, ?, ?, 'pending', ?, ?, ?, ?, ?)",
            (
                (
                    job.id,
                    job.owner,
                    job.name,
                    *encode_spec(job.spec),
                    progress,
                    job.submitted_at,
                    given.idempotency_key,
                )
                for (job, given), progress in zip(jobs, encode_progress(job for job, _ in jobs), strict=True)
            ),
        )
        last, _ = jobs[-1]
        self.database.raise_counter("job", last.id + last.spec.id_count - 1)
        self.launches.add((job.id, given.launch) for job, given in jobs)

    def _save_task(self, attempt: Attempt, state: str) -> None:
        self._execute(
            "INSERT INTO task VALUES (?, ?, ?, ?) ON CONFLICT (job, number)"
            " DO UPDATE SET state = excluded.state, stop_signal = excluded.stop_signal",
            *(*attempt.allocation.task, state, attempt.stop_signal),
        )

    def _save_attempt(self, attempt: Attempt) -> None:
        self._save_task(attempt, "running")
        self._execute(
            "INSERT INTO attempt (job, task, number, nonce, runner_handle, started_at, gpus, grants, notes)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (job, task, number)"
            " DO UPDATE SET notes = excluded.notes, gpus = excluded.gpus",
            *(*attempt.id, attempt.nonce, attempt.runner_handle, attempt.allocation.start),
            *encode_attempt(attempt),
        )

    def _end_attempt(self, ended: EndedAttempt) -> None:
        attempt, result, task_state, usage = ended
        self._save_task(attempt, task_state)
        self._execute(
            "UPDATE attempt SET ended_at = ?, exit_status = ?, signal = ?, reason = ?, cause = ?, usage = ?,"
            f" notes = '{{}}' WHERE {_ATTEMPT}",
            *(usage.time, result.exit_status, result.signal, result.reason, result.cause),
            *(to_json(result.usage), *attempt.id),
        )
        self.usage.charge(usage, attempt.allocation.start)
