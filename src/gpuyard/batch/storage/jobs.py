"""`Store`: jobs, tasks, attempts and node states in the database."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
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
from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.encoding import (
    decode_grants,
    decode_job,
    encode_attempt,
    encode_progress,
    encode_spec,
)
from gpuyard.batch.storage.history import History
from gpuyard.batch.storage.launches import Launches
from gpuyard.batch.storage.tokens import Tokens
from gpuyard.batch.storage.windows import Windows
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import LaunchSpec, TaskId
from gpuyard.scheduler.cluster import Allocation
from gpuyard.scheduler.policy import HOUR_S

_ATTEMPT = "job = ? AND task = ? AND number = ?"
_LISTED = "(SELECT value FROM json_each(?))"


class Store:
    """Methods that write must be called inside `transaction`."""

    def __init__(self, path: Path) -> None:
        database = Database(path)
        self.transaction, self.close = database.transaction, database.close
        self.history, self.tokens, self.launches = History(database), Tokens(database), Launches(database)
        self.windows = Windows(database)
        self._execute, self._execute_many = database.execute, database.execute_many
        self._truncate_log = database.truncate_log
        self.has_erased = True
        """The write-ahead log may still hold secrets that have been erased from the database."""

    def purge_log(self) -> None:
        self.has_erased = not self._truncate_log()

    def load_active(self, current_name: Callable[[str], str] = str) -> list[Job]:
        """The jobs that have not ended, with their attempts. `current_name` follows a renamed node."""
        rows = self._execute("SELECT * FROM job WHERE ended_at IS NULL ORDER BY id")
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
        return self._execute("SELECT max(seq) FROM sqlite_sequence WHERE name = 'job'")[0][0] or 0

    def jobs_with_keys(self, owner: str, keys: Sequence[str]) -> dict[str, int]:
        query = f"SELECT idempotency_key, id FROM job WHERE owner = ? AND idempotency_key IN {_LISTED}"
        return {row[0]: row[1] for row in self._execute(query, owner, json.dumps(keys))}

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
            self.launches.save([(event.job, vars(event.launch))])
        if isinstance(event, NodeStateSet):
            values = (event.node, event.queue, event.is_available, event.user, event.reason, event.time)
            self._execute("INSERT INTO node_state VALUES (?, ?, ?, ?, ?, ?, ?)", *values, event.gpu)
        if isinstance(event, WindowSet):
            self.windows.save(event.window)

    def save_jobs(self, jobs: Iterable[Job]) -> None:
        # One `qdel` leaves thousands of equal rows, and one statement for them all takes a third of the time.
        alike: defaultdict[tuple[str, str, float | None], list[int]] = defaultdict(list)
        for job in jobs:
            alike[job.state, encode_progress(job), job.ended_at].append(job.id)
        self._execute_many(
            f"UPDATE job SET state = ?, progress = ?, ended_at = ? WHERE id IN {_LISTED}",
            [(*values, json.dumps(ids)) for values, ids in alike.items()],
        )
        if ended := [job for (*_, ended_at), ids in alike.items() if ended_at for job in ids]:
            self.has_erased = True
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
                    encode_progress(job),
                    job.submitted_at,
                    given.idempotency_key,
                )
                for job, given in jobs
            ),
        )
        if (last := jobs[-1][0]).spec.id_count > 1:
            statement = "UPDATE sqlite_sequence SET seq = ? WHERE name = 'job'"
            self._execute(statement, last.id + last.spec.id_count - 1)
        self.launches.save((job.id, given.launch) for job, given in jobs)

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
            " DO UPDATE SET notes = excluded.notes",
            *(*attempt.id, attempt.nonce, attempt.runner_handle, attempt.allocation.start),
            *encode_attempt(attempt),
        )

    def _end_attempt(self, ended: EndedAttempt) -> None:
        attempt, result, task_state, usage = ended
        self._save_task(attempt, task_state)
        self._execute(
            "UPDATE attempt SET ended_at = ?, exit_status = ?, signal = ?, reason = ?, cause = ?, usage = ?"
            f" WHERE {_ATTEMPT}",
            *(usage.time, result.exit_status, result.signal, result.reason, result.cause),
            *(json.dumps(result.usage), *attempt.id),
        )
        self._execute(
            "INSERT INTO usage VALUES (?, ?, ?, ?, 1, ?, ?) ON CONFLICT (hour, owner, project, queue)"
            " DO UPDATE SET tasks = tasks + 1, gpu_s = gpu_s + excluded.gpu_s,"
            " slot_s = slot_s + excluded.slot_s",
            *(int(usage.time // HOUR_S), *usage.account, usage.gpu_s, usage.slot_s),
        )
