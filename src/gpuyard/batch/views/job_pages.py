"""`JobPages`: the dashboard's list of jobs, a page at a time, and its page for one job."""

import asyncio
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.job import Job
from gpuyard.batch.views.jobs import JobQueries
from gpuyard.common.json_types import Json

PAGE = 50
# The event loop gets a turn between batches, so that a long queue holds up no task.
_IN_MEMORY_BATCH, _STORED_BATCH = 10_000, 200
_MOST_READ = 20_000
_LISTED = 100

_TESTS: dict[str, Callable[[Job], object]] = {
    "running": lambda job: job.running,
    "pending": lambda job: job.waiting,
    "held": lambda job: job.held and job.held & job.waiting,
    "error": lambda job: job.errored,
    "ended": lambda job: job.final_state,
    "failed": lambda job: job.final_state == "failed",
}


@dataclass(frozen=True)
class Filter:
    state: Literal["active", "running", "pending", "held", "error", "ended", "failed", "all"] = "active"
    owner: str = ""
    project: str = ""
    queue: str = ""
    text: str = ""
    """An id, or a part of a name."""

    def narrow(self, jobs: list[Job]) -> list[Job]:
        if test := _TESTS.get(self.state):
            jobs = list(filter(test, jobs))
        for place, name in enumerate((self.owner, self.project, self.queue)):
            if name := name.strip().casefold():
                jobs = [job for job in jobs if job.spec.account[place].casefold() == name]
        if text := self.text.strip().casefold():
            jobs = [job for job in jobs if text in job.name.casefold() or text == str(job.id)]
        return jobs


class JobPages:
    def __init__(self, dispatcher: Dispatcher, jobs: JobQueries) -> None:
        self._dispatcher, self._jobs = dispatcher, jobs

    async def listing(self, wanted: Filter, start: int) -> Json:
        """The answer's `next` is the `start` of the following page."""
        find = self._stored if wanted.state in ("ended", "failed", "all") else self._active
        jobs, place = await find(wanted, start)
        config = self._dispatcher.config
        return place | {
            "jobs": [*map(self._row, jobs)],
            "projects": list(config.projects),
            "queues": list(config.all_queues),
        }

    async def _active(self, wanted: Filter, start: int) -> tuple[list[Job], Json]:
        """Running jobs come first, and then the others in the order in which they should start."""
        state, end = self._dispatcher.state, start + PAGE
        running = state.running_jobs()
        first, others = wanted.narrow(running), self._jobs.in_start_order()
        if wanted.state == "pending":
            # An array's next task has its place among the waiting, though others of it run.
            first = []
        else:
            others = (job for job in others if not job.running)
        if wanted.state == "running":
            total, rest = len(first), []
        elif wanted in (Filter("active"), Filter("pending")):
            # The usual views are counted without a look at every job.
            total, rest = (
                len(wanted.narrow(running)) + len(state.jobs) - len(running),
                list(islice(others, end)),
            )
        else:
            waiting, rest = list(others), []
            for at in range(0, len(waiting), _IN_MEMORY_BATCH):
                rest += wanted.narrow(waiting[at : at + _IN_MEMORY_BATCH])
                await asyncio.sleep(0)
            total = len(first) + len(rest)
        return (first + rest[:end])[start:end], {"total": total, "next": end if end < total else None}

    async def _stored(self, wanted: Filter, start: int) -> tuple[list[Job], Json]:
        """The newest first, from the id `start` down. A long search stops early, and says where to go on."""
        found: list[Job] = []
        top, read = start or self._dispatcher.store.last_job_id(), 0
        while top and len(found) < PAGE and read < _MOST_READ:
            jobs = self._dispatcher.store.history.newest_jobs(top, _STORED_BATCH, self._dispatcher.state.jobs)
            found += wanted.narrow(jobs)
            top, read = jobs[-1].id - 1 if len(jobs) == _STORED_BATCH else 0, read + len(jobs)
            await asyncio.sleep(0)
        following = found[PAGE].id if len(found) > PAGE else top
        return found[:PAGE], {"total": None, "next": following or None}

    def _row(self, job: Job) -> Json:
        return {
            **self._jobs.view(job),
            "waits": self._jobs.pending_reason(job),
            "expected_start": self._jobs.expected_start(job),
            "estimated_start": self._jobs.estimated_start(job),
        }

    def job(self, job_id: int) -> Json:
        job = self._dispatcher.job(job_id)
        failed = job.result.failed_task
        return self._row(job) | {
            "why": self._jobs.explain(job_id),
            "parents": sorted(job.parent_ids)[:_LISTED],
            "children": sorted(self._dispatcher.state.jobs.children.get(job_id, ()))[:_LISTED],
            "first_task": job.spec.first_task,
            "task_of_interest": min(job.running, default=job.spec.first_task if failed is None else failed),
            "has_holds": job.has_unfinished(job.held),
            "is_yours": self._jobs.caller.may_manage(job.owner),
        }

    def command(self, job_id: int) -> Json:
        """The job's command line. The environment and the script, which often hold secrets, are left out."""
        launch = self._jobs.launch(job_id)
        script = [] if launch.script is None else ["script"]
        script = [launch.script_file] if launch.script_file else script
        join = " ".join if launch.use_shell and not script else shlex.join
        return {"command": join([*script, *launch.command]), "cwd": launch.cwd}
