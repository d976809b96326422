"""`JobQueries`: jobs as the API shows them."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypedDict

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.selection import find_active
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import DEPENDENCIES, Job
from gpuyard.batch.views.forecast import Forecast
from gpuyard.batch.views.job_summary import Status, gpus_asked, hardware_note, job_status, outcome, ran_s
from gpuyard.batch.views.privacy import visible_reason
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted, listed
from gpuyard.jobs.types import BEING_STARTED, Cause, Kind, LaunchSpec, State

ROW_FIELDS = (
    "id",
    "name",
    "owner",
    "project",
    "queue",
    "priority",
    "code",
    "time",
    "slots",
    "tasks",
    "hosts",
)
_NAMED_PARENTS = 5
_NAMED_AHEAD = 10
# So many jobs are read between two turns of the event loop, so that a long list holds up no task.
_BATCH = 2000


class JobView(TypedDict):
    id: int
    name: str
    owner: str
    state: State
    reason: str | None
    attempt: int | None
    started_at: float | None
    exit_status: int | None
    signal: int | None
    submitted_at: float
    ended_at: float | None
    request: Json
    assigned_gpus: list[Json]
    project: str | None
    queue: str
    priority: int
    held: bool
    array: str | None
    tasks: dict[str, int]
    status: Status
    gpus_asked: str
    hosts: list[str]
    ran_s: float | None
    kind: Kind
    cause: Cause | None


class Explanation(TypedDict):
    id: int
    state: State
    reason: str | None
    ahead: int | None
    reserved: bool
    expected_start: float | None
    """When it starts if every job runs to its limit."""
    estimated_start: float | None
    """When it starts by guessed run times, if limits are missing or far too long."""
    status: Status
    outcome: str | None
    hardware: str | None
    """What hardware faults have cost it, if any have."""
    jobs_ahead: list[Json]
    """The first few of them."""


class JobQueries:
    """Jobs as one caller may see them."""

    def __init__(self, dispatcher: Dispatcher, forecast: Forecast, caller: Caller) -> None:
        self._dispatcher, self._forecast, self.caller = dispatcher, forecast, caller

    def job(self, job: int) -> JobView:
        return self.view(self._dispatcher.job(job))

    async def jobs(
        self, after: int, limit: int | None, ended_too: bool, owner: str | None, state: State | None
    ) -> list[JobView]:
        dispatcher, views = self._dispatcher, list[JobView]()
        while count := min(limit - len(views), _BATCH) if limit else _BATCH:
            jobs = dispatcher.store.history.jobs(after, count, ended_too, owner, state, dispatcher.state.jobs)
            views += map(self.view, jobs)
            if len(jobs) < count:
                break
            after = jobs[-1].id
            await asyncio.sleep(0)
        return views

    def in_start_order(self) -> Iterator[Job]:
        """The jobs that have a waiting task. Those that wait for more than resources come last, by age."""
        jobs, places = self._dispatcher.state.jobs, self._forecast.places()
        yield from (job for job in map(jobs.get, places) if job and job.waiting)
        yield from (job for job in jobs.values() if job.waiting and job.id not in places)

    async def waiting(self, owner: str | None) -> list[JobView]:
        jobs, views = [job for job in self.in_start_order() if owner in (None, job.owner)], list[JobView]()
        for at in range(0, len(jobs), _BATCH):
            views += map(self.view, jobs[at : at + _BATCH])
            await asyncio.sleep(0)
        return views

    async def wait(self, job_id: int, timeout_s: float) -> JobView:
        """Wait until the job has ended, or has only tasks in the error state left."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while timeout_s and (
                    (job := self._dispatcher.job(job_id)).running or job.waiting - job.errored
                ):
                    await self._dispatcher.feed.next_change(job_id).wait()
        return self.job(job_id)

    def launch(self, job: int) -> LaunchSpec:
        self.caller.authorize(self._dispatcher.job(job), "read")
        return self._dispatcher.store.launch(job)

    def details(self, word: str) -> list[Json]:
        """All that is known of the active jobs that an id, a name or a pattern stands for."""
        return [
            {
                **self.view(job),
                **self.relations(job),
                "why": self.explain(job.id),
                "running": sorted(job.running),
                "errors": {task: self._visible(job, why, "error") for task, why in job.errors.items()},
                "launch": vars(self.launch(job.id)) if self.caller.may_manage(job.owner) else None,
            }
            for job, _ in find_active(self._dispatcher, word, self.caller.name)
        ]

    def tasks(self, is_wanted_owner: Callable[[str], bool], with_details: bool) -> Json:
        """The rows of `qstat`."""
        jobs = [job for job in self._dispatcher.state.jobs.values() if is_wanted_owner(job.owner)]
        answer: Json = {"fields": ROW_FIELDS, "rows": [row for job in jobs for row in self._task_rows(job)]}
        if with_details:
            answer["details"] = {job.id: self.relations(job) for job in jobs}
        return answer

    def view(self, job: Job) -> JobView:
        spec, result, has_ended = job.spec, job.result, job.ended_at is not None
        held_now = [gpu for each in job.running.values() if not each.is_vacated for gpu in each.gpus]
        hosts_now = (grant.node for each in job.running.values() for grant in each.host_grants)
        begun, time_run = job.begun_count, ran_s(job)
        tasks = {
            "pending": len(job.waiting) + len(job.running) - begun,
            "running": begun,
            "error": len(job.errored),
        }
        for state in ("succeeded", "failed", "cancelled"):
            tasks[state] = job.outcomes.get(state, 0)
        return {
            "id": job.id,
            "name": job.name,
            "owner": job.owner,
            "state": job.state,
            "reason": self.pending_reason(job)
            if job.state == "pending"
            else self._note(job) or self._visible(job, result.reason, result.cause),
            "attempt": result.attempt,
            "started_at": result.started_at,
            "exit_status": result.exit_status if has_ended else None,
            "signal": result.signal if has_ended else None,
            "submitted_at": job.submitted_at,
            "ended_at": job.ended_at,
            "request": vars(spec.request),
            "assigned_gpus": (result.assigned_gpus or []) if has_ended else held_now,
            "project": spec.account.project or None,
            "queue": spec.account.queue,
            "priority": spec.scheduling_class.priority,
            "held": bool(job.held & job.waiting),
            "array": spec.array,
            "tasks": tasks,
            "status": job_status(job),
            "gpus_asked": gpus_asked(spec.request),
            "hosts": (result.hosts or []) if time_run is not None else list(dict.fromkeys(hosts_now)),
            "ran_s": time_run,
            "kind": spec.options.kind,
            "cause": result.cause if has_ended else None,
        }

    def _visible(self, job: Job, reason: str | None, cause: Cause | None) -> str | None:
        return visible_reason(self.caller, job.owner, reason, cause)

    def _note(self, job: Job) -> str | None:
        notes = (each.note or self._dispatcher.stats.idle_warning(each) for each in job.running.values())
        note = next(filter(None, notes), None)
        return note if self.caller.may_manage(job.owner) else None

    def relations(self, job: Job) -> Json:
        jobs = self._dispatcher.state.jobs
        children = [jobs[child] for child in sorted(jobs.children.get(job.id, ()))]
        return {
            "asked": job.spec.given_options,
            "parents": {kind: sorted(ids) for kind, ids in job.parents.items()},
            "children": {
                kind: ids
                for kind in DEPENDENCIES
                if (ids := [child.id for child in children if job.id in child.parents.get(kind, ())])
            },
        }

    def pending_reason(self, job: Job) -> str | None:
        """Why the job's next task does not start."""
        dispatcher, spec = self._dispatcher, job.spec
        if job.running and job.state == "pending":
            return self._note(job) or BEING_STARTED
        if not job.waiting:
            return None
        if job.deferral and job.deferral.until > time.time():
            if job.deferral.has_run:
                return f"it was stopped, and will be started again: {job.deferral.reason}"
            obstacle = f": {job.deferral.reason}" if self.caller.may_manage(job.owner) else ""
            return f"it could not be started, and will be tried again{obstacle}"
        if dispatcher.state.jobs.is_in_backlog(job):
            if dispatcher.problem or not self._waits_for_resources(job):
                return dispatcher.problem or "it is about to start"
            return dispatcher.decision.explain(spec.scheduling_class)
        if dispatcher.state.jobs.ready(job):
            return f"{counted(len(job.running), 'task')} of it running, which is its limit (-tc)"
        if job.errored:
            error = self._visible(job, next(iter(job.errors.values()), "a task failed"), "error")
            return f"it is in the error state: {error}; `{spec.dialect.hint('clear', job.id)}` clears that"
        if not job.waiting - job.held_by_manager:
            return "a manager has held it, and only a manager can release it"
        if not job.waiting - job.held:
            return f"it is held; `{spec.dialect.hint('release', job.id)}` releases it"
        if parents := sorted(job.parent_ids):
            more = [f"{len(parents) - _NAMED_PARENTS} more"] if len(parents) > _NAMED_PARENTS else []
            named = listed([*parents[:_NAMED_PARENTS], *more])
            return f"it waits for {'jobs' if len(parents) > 1 else 'job'} {named}"
        if spec.options.singleton and (namesake := dispatcher.state.jobs.earlier_namesake(job)):
            return f"it waits for job {namesake}, which has the same name"
        return f"it is not to start before {time.ctime(spec.options.not_before)}"

    def explain(self, job_id: int) -> Explanation:
        job, decision, ahead = self._dispatcher.job(job_id), self._dispatcher.decision, None
        first: list[Job] = []
        if self._waits_for_resources(job):
            places = self._forecast.places()
            ahead = places.get(job.id, len(places))
            first = [
                *filter(None, map(self._dispatcher.state.jobs.get, islice(places, min(ahead, _NAMED_AHEAD))))
            ]
        return {
            "id": job.id,
            "state": job.state,
            "reason": self.pending_reason(job),
            "ahead": ahead,
            "reserved": ahead is not None and decision.is_reserved(job.id),
            "expected_start": self.expected_start(job),
            "estimated_start": self.estimated_start(job),
            "status": job_status(job),
            "outcome": outcome(job, self._visible(job, job.result.reason, job.result.cause)),
            "hardware": hardware_note(job),
            "jobs_ahead": [{"id": each.id, "name": each.name, "owner": each.owner} for each in first],
        }

    def expected_start(self, job: Job) -> float | None:
        return self._forecast.start_of(job.id) if self._waits_for_resources(job) else None

    def estimated_start(self, job: Job) -> float | None:
        return self._forecast.estimate_of(job.id) if self._waits_for_resources(job) else None

    def _waits_for_resources(self, job: Job) -> bool:
        dispatcher = self._dispatcher
        return dispatcher.state.jobs.is_in_backlog(job) and dispatcher.decision.is_pending(
            job.spec.scheduling_class
        )

    def _task_rows(self, job: Job) -> Iterator[tuple[object, ...]]:
        """One row for each running task, and one for each state that waiting tasks are in."""
        spec = job.spec
        head = (job.id, job.name, *spec.account, spec.scheduling_class.priority)
        for task, attempt in sorted(job.running.items()):
            hosts = [(grant.node, grant.slots) for grant in attempt.host_grants]
            facts = (attempt.allocation.start, attempt.allocation.slots, str(task) if spec.is_array else None)
            yield *head, _running_code(attempt), *facts, hosts
        left = job.waiting
        held = job.held | self._dispatcher.state.jobs.blocked(job)
        for code, tasks in (
            ("Eqw", job.errored),
            ("qw", left - held - job.restarted),
            ("Rq", left - held),
            ("hqw", held),
        ):
            if chosen := left & tasks:
                left -= chosen
                listing = chosen.format(spec.tasks) if spec.is_array else None
                yield *head, code, job.submitted_at, spec.request.slots, listing, ()
            if not left:
                return


def _running_code(attempt: Attempt) -> str:
    job, itself = attempt.job, attempt.job.only(attempt.task)
    state = "s" if attempt.is_suspended else "r" if attempt.may_have_run else "t"
    prefix = "d" if attempt.is_cancelled else "h" if job.held & itself else ""
    return prefix + ("R" if job.restarted & itself else "") + state
