"""`SlurmQueries`: jobs as Slurm's commands show them, with a row for each task or set of waiting tasks."""

import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.config.server import Config
from gpuyard.batch.config.users import find_user
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import Job
from gpuyard.batch.views.forecast import Forecast
from gpuyard.common.errors import GpuyardError, NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.dialects.base import HostShare
from gpuyard.dialects.paths import TaskIdentity
from gpuyard.dialects.slurm.request import SlurmRequest
from gpuyard.dialects.slurm.states import ended_state
from gpuyard.dialects.slurm.variables import RunningJob
from gpuyard.jobs.task_ranges import NO_TASKS, TaskSet, parse_tasks
from gpuyard.jobs.types import LaunchSpec
from gpuyard.scheduler.cluster import SchedulingClass
from gpuyard.scheduler.nodes import GLOBAL, Grant

# So many jobs or attempts are read between two turns of the event loop, so that a long list holds up no task.
_BATCH = 1000
_FINAL_STATES = ("succeeded", "failed", "cancelled")
_PENDING_REASONS = {
    "infeasible": "BadConstraints",
    "node_unavailable": "ReqNodeNotAvail",
    "gpu_unavailable": "ReqNodeNotAvail",
    "quota": "AssociationResourceLimit",
    "reserved": "Priority",
}


class Search(NamedTuple):
    """Empty lists stand for all."""

    jobs: Sequence[str] = ()
    """Ids, tasks' own ids, or `ID.TASKS`."""
    owners: Sequence[str] = ()
    names: Sequence[str] = ()
    ended_since: float | None = None
    """Without it, nothing that has ended is listed."""
    every_run: bool = False
    with_files: bool = False
    with_starts: bool = False


def running_job(attempt: Attempt, launch: LaunchSpec, config: Config) -> RunningJob:
    job, spec = attempt.job, attempt.job.spec
    hosts = _shares(attempt.allocation.grants)
    home, array = find_user(job.owner, config).home, spec.tasks if spec.is_array else None
    return RunningJob(
        TaskIdentity(
            job.id, job.name, attempt.task, array, job.owner, home, hosts[0].name, attempt.number - 1
        ),
        SlurmRequest(**spec.options.slurm),
        hosts,
        spec.account.queue,
        spec.account.project or None,
        config.slurm.clusters[0],
        attempt.allocation.start,
        spec.request.runtime_s,
        launch.origin,
    )


class SlurmQueries:
    """It serves one request of one caller."""

    def __init__(self, dispatcher: Dispatcher, forecast: Forecast, caller: Caller) -> None:
        self._dispatcher, self._forecast, self._caller = dispatcher, forecast, caller
        self._reasons: dict[SchedulingClass, str] = {}
        self._users: dict[str, Json] = {}

    async def jobs(self, search: Search, after: int, limit: int) -> Json:
        """A page of jobs in the order of their ids. One that is named by id is listed even without rows."""
        dispatcher, named = self._dispatcher, self._named(search.jobs)
        ids = (
            [job for job in sorted(named) if job > after] if search.jobs else self._ids(search, after, limit)
        )
        views = []
        for at, job_id in enumerate(ids[:limit], 1):
            job = dispatcher.job(job_id)
            if _is_wanted(job, search):
                rows = await self._rows(job, named.get(job_id, job.spec.all_tasks), search)
                views.append(self._view(job, rows, search))
            if at % _BATCH == 0:
                await asyncio.sleep(0)
        return {
            "user": self._caller.name,
            "is_manager": self._caller.is_manager,
            "cluster": dispatcher.config.slurm.clusters[0],
            "now": time.time(),
            "jobs": views,
            "next": ids[limit - 1] if len(ids) > limit else None,
        }

    def _named(self, selectors: Sequence[str]) -> dict[int, TaskSet]:
        named: dict[int, TaskSet] = {}
        for word, _, numbers in (selector.partition(".") for selector in selectors):
            with suppress(NotFoundError):
                job, task = self._dispatcher.find_task(int(word))
                tasks = job.spec.all_tasks if task is None else job.only(task)
                if numbers:
                    is_array = job.spec.is_array and task is None
                    tasks = TaskSet.within(job.spec.tasks, parse_tasks(numbers).ranges if is_array else ())
                if tasks := tasks & job.spec.all_tasks:
                    named[job.id] = named.get(job.id, NO_TASKS) | tasks
        return named

    def _ids(self, search: Search, after: int, limit: int) -> list[int]:
        state, history = self._dispatcher.state, self._dispatcher.store.history
        ids = [job.id for job in state.jobs.values() if job.id > after and _is_wanted(job, search)]
        if search.ended_since is not None:
            ids += history.ended_jobs(search.ended_since, search.owners, search.names, after, limit + 1)
        return sorted(set(ids))

    def _view(self, job: Job, rows: list[Json], search: Search) -> Json:
        spec, request = job.spec, job.spec.request
        view = {
            "id": job.id,
            "name": job.name,
            "owner": job.owner,
            **self._user(job.owner),
            "queue": spec.account.queue,
            "project": spec.account.project,
            "priority": spec.scheduling_class.priority,
            "rerunnable": spec.scheduling_class.rerunnable,
            "submitted_at": job.submitted_at,
            "is_array": spec.is_array,
            "asked": spec.given_options,
            "nodes": request.slots // (request.slots_per_host or request.slots),
            "slots": request.slots,
            "gpus": request.gpus,
            "memory_mib": request.memory_mib,
            "slot_memory_mib": request.slot_memory_mib,
            "runtime_s": request.runtime_s,
            "waits_for": {kind: sorted(parents) for kind, parents in job.parents.items()},
            "rows": rows,
        }
        if search.with_starts and self._dispatcher.state.jobs.is_in_backlog(job):
            view["expected_start"] = self._forecast.start_of(job.id)
        if search.with_files and self._caller.may_manage(job.owner):
            self._add_files(job, view)
        return view

    def _user(self, name: str) -> Json:
        if name not in self._users:
            self._users[name] = {}
            # An old job's owner may have left.
            with suppress(GpuyardError):
                user = find_user(name, self._dispatcher.config)
                group = next((group for group, gid in user.named_gids if gid == user.gid), str(user.gid))
                self._users[name] = {"uid": user.uid, "gid": user.gid, "group": group}
        return self._users[name]

    def _add_files(self, job: Job, view: Json) -> None:
        self._caller.authorize(job, "read")
        launch = self._dispatcher.store.launch(job.id)
        view["folder"], view["input"] = launch.cwd, launch.stdin_path or os.devnull
        view["command"] = " ".join(filter(None, (launch.script_file, *launch.command)))
        view["submit_host"] = launch.origin.get("HOST")
        for row in view["rows"]:
            task = parse_tasks(row["tasks"])[0] if "tasks" in row else row["task"]
            host = row["hosts"][0].name if row.get("hosts") else "%N"
            with suppress(GpuyardError):
                files = self._dispatcher.runner.locate_output(job, task, launch, host)["files"]
                row["outputs"] = {stream: path for stream, (path, _) in files.items()}

    async def _rows(self, job: Job, wanted: TaskSet, search: Search) -> list[Json]:
        numbers = job.spec.tasks
        rows = [
            _running_row(attempt) for task, attempt in job.running.items() if numbers.index(task) in wanted
        ]
        rows += self._waiting_rows(job, wanted & job.waiting)
        has_ended_runs = job.outcomes or (search.every_run and job.restarted)
        if (since := search.ended_since) is None or not has_ended_runs or (job.ended_at or since) < since:
            return rows
        # The job may go on while the rest is read. These rows and this set stay in step.
        finished, seen = wanted - job.unfinished, list[int]()
        after, last = (numbers[wanted.spans[0][0]], 0), numbers[wanted.spans[-1][1] - 1]
        while runs := self._dispatcher.store.history.ended_runs(job.id, after, last, _BATCH):
            for run in runs:
                position = numbers.index(run["task"])
                is_final = run["is_last"] and run["state"] in _FINAL_STATES and position in finished
                seen += [position] if is_final else []
                if run["ended_at"] >= since and (is_final or (search.every_run and position in wanted)):
                    rows.append(_ended_row(job, run, run["state"] if is_final else "failed"))
            if len(runs) < _BATCH:
                break
            after = runs[-1]["task"], runs[-1]["number"]
            await asyncio.sleep(0)
        # A task that was cancelled while it waited has no run that says so.
        if cancelled := finished - TaskSet.of(seen):
            state, reason = ended_state("cancelled", job.result.cause)
            rows.append(
                {**_tasks(job, cancelled), "state": state, "reason": reason, "ended_at": job.ended_at}
            )
        return rows

    def _waiting_rows(self, job: Job, left: TaskSet) -> Iterator[Json]:
        for reason, tasks in (
            ("JobHeldAdmin", job.held_by_manager),
            ("JobHeldUser", job.held),
            ("JobLaunchFailure", job.errored),
            ("Dependency", self._dispatcher.state.jobs.blocked(job) if left else NO_TASKS),
            (None, left),
        ):
            if chosen := left & tasks:
                left -= chosen
                row = {**_tasks(job, chosen), "state": "PENDING", "reason": reason or self._reason(job)}
                if "task" in row and chosen & job.restarted:
                    row["restarts"] = self._dispatcher.store.history.last_attempt(job.id, row["task"])
                yield row

    def _reason(self, job: Job) -> str:
        """Why tasks wait that nobody holds and that depend on no job."""
        jobs, decision, wanted = (
            self._dispatcher.state.jobs,
            self._dispatcher.decision,
            job.spec.scheduling_class,
        )
        if not jobs.is_in_backlog(job):
            return "JobArrayTaskLimit" if jobs.ready(job) else "BeginTime"
        if not decision.is_pending(wanted):
            return "None"
        if wanted not in self._reasons:
            self._reasons[wanted] = _PENDING_REASONS.get(decision.pending_reason(wanted).code, "Resources")
        is_behind = self._reasons[wanted] == "Resources" and jobs.backlog.jobs_of(wanted)[0] != job.id
        return "Priority" if is_behind else self._reasons[wanted]


def _is_wanted(job: Job, search: Search) -> bool:
    return (not search.owners or job.owner in search.owners) and (
        not search.names or job.name in search.names
    )


def _shares(grants: Sequence[Grant]) -> list[HostShare]:
    return [HostShare(each.node, each.slots, len(each.cards)) for each in grants if each.node != GLOBAL]


def _tasks(job: Job, tasks: TaskSet) -> Json:
    """How a row names its tasks. Several share the array's id."""
    if len(tasks) > 1:
        return {"id": job.id, "tasks": tasks.format(job.spec.tasks)}
    task = job.spec.tasks[tasks.spans[0][0]]
    return {"id": job.own_id(task), "task": task}


def _running_row(attempt: Attempt) -> Json:
    state = "SUSPENDED" if attempt.is_suspended else "RUNNING" if attempt.may_have_run else "CONFIGURING"
    return {
        "id": attempt.job.own_id(attempt.task),
        "task": attempt.task,
        "state": "COMPLETING" if attempt.stop_signal or attempt.exit else state,
        "is_cancelled": attempt.is_cancelled,
        "reason": "None",
        "started_at": attempt.allocation.start,
        "hosts": _shares(attempt.allocation.grants),
        "restarts": attempt.number - 1,
    }


def _ended_row(job: Job, run: Json, outcome: str) -> Json:
    state, reason = ended_state(outcome, run["cause"], run["signal"])
    return {
        **{key: run[key] for key in ("task", "started_at", "ended_at", "exit_status", "signal", "usage")},
        "id": job.own_id(run["task"]),
        "state": state,
        "reason": reason,
        "hosts": _shares(run["grants"]),
        "restarts": run["number"] - 1,
        "fault": run["reason"] if run["cause"] == "hardware" else None,
    }
