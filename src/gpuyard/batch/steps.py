"""`StepService`: numbers the steps of running jobs, and keeps two steps from getting the same CPUs or GPUs.

A client chooses a step's shares and starts its tasks as commands. It keeps asking about the step, which
shows that it lives, and brings it the signals that others send.
"""

import asyncio
import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import Job
from gpuyard.batch.views.slurm_jobs import running_job
from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError, NotFoundError, RefusedError, StorageError
from gpuyard.common.files import reading_record
from gpuyard.common.json_types import Json
from gpuyard.dialects.slurm.variables import job_variables
from gpuyard.jobs.steps import Share, unused

log = logging.getLogger(__name__)

_VERSION = 1
_MAX_STEPS = 1024
# Silence is counted in checks and not by the clock, so a server that was frozen blames no client for it.
_CHECK_S = 1.0
# A silent client's commands are hung up after a minute, and are gone when the job's grace has passed too.
_SILENT_CHECKS = 70


@dataclass
class Step:
    number: int
    key: str
    """The client chooses it, so that it can repeat its request."""
    name: str
    tasks: int
    shares: list[Share]
    overlaps: bool
    """It shares its CPUs and GPUs with any other step."""
    started_at: float
    signals: list[str] = field(default_factory=list)
    silent_checks: int = 0


@dataclass
class _Table:
    """The steps of one attempt."""

    count: int = 0
    steps: dict[int, Step] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ended(self) -> int:
        return self.count - len(self.steps)

    @property
    def taken(self) -> list[Share]:
        return [share for step in self.steps.values() if not step.overlaps for share in step.shares]


class StepService:
    def __init__(self, dispatcher: Dispatcher, folder: Path) -> None:
        self._dispatcher, self._folder = dispatcher, folder
        self._tables: dict[str, _Table] = {}
        """By the attempt's nonce, which also names the table's file."""
        self._checking: asyncio.Task[None] | None = None

    async def describe(self, caller: Caller, own_id: int, wait_s: float, ended_steps: int | None) -> Json:
        """Waits for the job to run, or with `ended_steps`, for one more of its steps to end."""
        job, task = self._find_task(caller, own_id)
        attempt = job.running.get(task)
        table = self._table(attempt) if attempt and attempt.may_have_run else None
        is_unfinished = not job.ended_at and job.is_unfinished(task)
        if wait_s and is_unfinished and (not table or table.ended == ended_steps):
            await self._wait(job, table, wait_s)
            return await self.describe(caller, own_id, 0, None)
        view = {"job": job.id, "task": task if job.spec.is_array else None, "name": job.name}
        if not attempt or not table:
            return view | {"state": "starting" if attempt else "pending" if is_unfinished else "ended"}
        launch = self._dispatcher.store.launch(job.id)
        return view | {
            "state": "ending" if _ending(attempt) else "running",
            "hosts": _shares(attempt),
            "gpu_models": sorted({gpu["model"] for gpu in attempt.gpus if gpu.get("model")}),
            "gpu_type": (job.spec.options.slurm.get("gpu_type") or "").lower(),
            "folder": launch.cwd,
            "variables": job_variables(running_job(attempt, launch, self._dispatcher.config)),
            "taken": table.taken,
            "ended_steps": table.ended,
            "steps": [_step_view(step) for step in table.steps.values()],
        }

    def begin(
        self,
        caller: Caller,
        own_id: int,
        key: str,
        name: str,
        tasks: int,
        shares: Sequence[Share],
        overlaps: bool,
    ) -> int | None:
        """Return the new step's number, or None if another step has some of what it wants."""
        attempt = self._find_attempt(caller, own_id)
        table = self._table(attempt)
        if repeated := next((step for step in table.steps.values() if step.key == key), None):
            return repeated.number
        if len({share.host for share in shares}) < len(shares) or not _fits(shares, _shares(attempt), ()):
            raise RefusedError(f"job {own_id} does not have these CPUs and GPUs; see its allocation")
        if len(table.steps) >= _MAX_STEPS or not (overlaps or _fits(shares, _shares(attempt), table.taken)):
            return None
        step = Step(table.count, key, name, tasks, list(shares), overlaps, time.time())
        table.steps[step.number], table.count = step, table.count + 1
        self._save(attempt.nonce, table)
        return step.number

    async def follow(self, caller: Caller, own_id: int, number: int, signals: int, wait_s: float) -> Json:
        """Return the step's signals after the first `signals`, and wait for one if there is none."""
        attempt, table, step = self._find_step(caller, own_id, number)
        step.silent_checks = 0
        if len(step.signals) <= signals:
            await self._wait(attempt.job, table, wait_s)
        return {"signals": step.signals[signals:], "ending": _ending(attempt)}

    def signal(self, caller: Caller, own_id: int, number: int, name: str) -> None:
        attempt, table, step = self._find_step(caller, own_id, number)
        step.signals.append(name)
        self._announce(attempt.nonce, table)

    def end(self, caller: Caller, own_id: int, number: int) -> None:
        attempt = self._find_attempt(caller, own_id)
        if (table := self._table(attempt)).steps.pop(number, None):
            self._announce(attempt.nonce, table)

    def _find_task(self, caller: Caller, own_id: int) -> tuple[Job, int]:
        job, task = self._dispatcher.find_task(own_id)
        caller.authorize(job, "read or start the steps of")
        # An array's own id is that of its last task.
        return job, job.spec.tasks[-1] if task is None else task

    def _find_attempt(self, caller: Caller, own_id: int) -> Attempt:
        job, task = self._find_task(caller, own_id)
        if not (attempt := job.running.get(task)):
            raise NotFoundError(f"job {own_id} is not running")
        return attempt

    def _find_step(self, caller: Caller, own_id: int, number: int) -> tuple[Attempt, _Table, Step]:
        table = self._table(attempt := self._find_attempt(caller, own_id))
        if number not in table.steps:
            raise NotFoundError(f"job {own_id} has no running step {number}")
        return attempt, table, table.steps[number]

    async def _wait(self, job: Job, table: _Table | None, wait_s: float) -> None:
        events = [self._dispatcher.feed.next_change(job.id), *([table.changed] if table else [])]
        waits = [asyncio.create_task(event.wait()) for event in events]
        try:
            await asyncio.wait(waits, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in waits:
                each.cancel()

    def _table(self, attempt: Attempt) -> _Table:
        if attempt.nonce not in self._tables:
            self._tables[attempt.nonce] = self._load(self._folder / attempt.nonce)
        if not self._checking or self._checking.done():
            self._checking = start_background(self._check_clients())
        return self._tables[attempt.nonce]

    def _load(self, path: Path) -> _Table:
        self._dispatcher.store.files.fetch(path)
        try:
            with reading_record(path, _VERSION, "its job's steps are counted anew") as stored:
                steps = [Step(**each) for each in stored["steps"]]
                for step in steps:
                    step.shares = [Share(host, slots, tuple(gpus)) for host, slots, gpus in step.shares]
                    step.silent_checks = 0
                return _Table(stored["count"], {step.number: step for step in steps})
        except GpuyardError as error:
            if path.exists():
                log.warning("%s", error)
            return _Table()

    def _save(self, nonce: str, table: _Table) -> None:
        """The file only serves the next server, so a full disk must not hold a step up."""
        stored = {"version": _VERSION, "count": table.count, "steps": [*map(asdict, table.steps.values())]}
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (partial := self._folder / f"{nonce}.new").write_text(json.dumps(stored))
            partial.replace(self._folder / nonce)
            self._dispatcher.store.files.save_now(self._folder / nonce)
        except (OSError, StorageError) as error:
            log.warning("can't save a job's steps: %s", error)

    def _announce(self, nonce: str, table: _Table) -> None:
        self._save(nonce, table)
        table.changed.set()
        table.changed = asyncio.Event()

    async def _check_clients(self) -> None:
        while self._tables:
            await asyncio.sleep(_CHECK_S)
            running = {attempt.nonce: attempt for attempt in self._dispatcher.state.attempts()}
            if ended := self._tables.keys() - running.keys():
                self._tables = {nonce: each for nonce, each in self._tables.items() if nonce not in ended}
                with suppress(OSError, StorageError):
                    copies = self._dispatcher.store.files
                    copies.delete(
                        [each for each in copies.entries_in(self._folder) if each.name not in running]
                    )
                    for path in (each for each in self._folder.iterdir() if each.name not in running):
                        path.unlink()
            for nonce, table in self._tables.items():
                # A client inside a suspended job is suspended with it.
                if not running[nonce].is_suspended:
                    self._drop_silent(running[nonce], table)

    def _drop_silent(self, attempt: Attempt, table: _Table) -> None:
        grace_s = attempt.job.spec.options.grace_s or self._dispatcher.config.kill_grace_s
        for step in list(table.steps.values()):
            step.silent_checks += 1
            if step.silent_checks > _SILENT_CHECKS + grace_s / _CHECK_S:
                del table.steps[step.number]
                self._announce(attempt.nonce, table)


def _shares(attempt: Attempt) -> list[Share]:
    return [Share(grant.node, grant.slots, tuple(range(len(grant.cards)))) for grant in attempt.host_grants]


def _fits(wanted: Sequence[Share], job: Sequence[Share], taken: Sequence[Share]) -> bool:
    left = unused(job, taken)
    return all(
        each.host in left and each.slots <= left[each.host].slots and {*each.gpus} <= {*left[each.host].gpus}
        for each in wanted
    )


def _ending(attempt: Attempt) -> str | None:
    """Why the job's processes are being told to end, if they are."""
    if attempt.interruption:
        return attempt.interruption["cause"]
    if attempt.stop_signal:
        return attempt.requeue_cause or "cancelled"
    runtime_s = attempt.job.spec.request.runtime_s
    return "runtime" if runtime_s and time.time() >= attempt.allocation.start + runtime_s else None


def _step_view(step: Step) -> Json:
    hosts = [share.host for share in step.shares]
    return {
        "number": step.number,
        "name": step.name,
        "tasks": step.tasks,
        "hosts": hosts,
        "started_at": step.started_at,
    }
