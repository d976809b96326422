"""The queue at work: store what happened, ask the scheduler, start what it chose.

Every event becomes a change in an inbox. One step commits all waiting changes together, and only
then applies them to memory, so that what is acknowledged is stored and a failed commit changes nothing.
"""

import asyncio
import logging
import os
import secrets
import socket
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from gpuyard.batch.config import Config
from gpuyard.batch.database import transaction
from gpuyard.batch.gpu_locks import GpuLocks, release
from gpuyard.batch.local import LocalRunner
from gpuyard.batch.store import Attempt, JobView, Store, Submission
from gpuyard.batch.visibility import job_environment
from gpuyard.model.errors import RefusedError, StorageError
from gpuyard.model.jobs import Ending, Launch, Request, StopSignal
from gpuyard.model.paths import MAINTENANCE
from gpuyard.scheduler.fifo import Start, schedule
from gpuyard.scheduler.machine import Machine

log = logging.getLogger(__name__)

_RETRY_S = 2.0


@dataclass(frozen=True)
class _Change:
    write: Callable[[], Any]
    apply: Callable[[Any], None]
    """Gets what `write` returned, once that is on disk."""
    done: asyncio.Future[Any] | None
    """None if nobody waits. Such a change is tried again after a failed commit."""


class Dispatcher:
    def __init__(
        self,
        database: sqlite3.Connection,
        spool: Path,
        config: Config,
        machine: Machine,
        rescan: Callable[[], Awaitable[Machine]] | None,
    ) -> None:
        """`rescan` reads the real machine again; it is None for pretend hardware, which takes no locks."""
        self.machine = machine
        self.runner = LocalRunner(spool, config.kill_grace_s, self._attempt_ended)
        self._database = database
        self._store = Store(database)
        self._config = config
        self._rescan = rescan
        self._locks = GpuLocks(on_release=self._wake)
        self._loop = asyncio.get_running_loop()
        self._inbox: list[_Change] = []
        self._step_is_due = False
        self._look_again: asyncio.TimerHandle | None = None
        # Each line is an ordered set of job ids.
        self._lines: dict[Request, dict[int, None]] = {}
        self._waits: dict[Request, str] = {}
        self._running: dict[int, Attempt] = {}
        self._watchers: WeakValueDictionary[int, asyncio.Event] = WeakValueDictionary()
        self._recover()

    @property
    def is_idle(self) -> bool:
        return not (self._lines or self._running or self._inbox)

    async def submit(self, submission: Submission) -> int:
        if (known := self._store.job_with_key(submission)) is not None:
            return known
        refusal = self.machine.refusal(submission.request)
        if refusal and self._rescan:
            # A driver may have been installed since the last look.
            self.machine = await self._rescan()
            self._wake()
            refusal = self.machine.refusal(submission.request)
        if refusal:
            raise RefusedError(refusal)

        def write() -> tuple[int, bool]:
            twin = self._store.job_with_key(submission)
            return (self._store.add_job(submission), True) if twin is None else (twin, False)

        def apply(stored: tuple[int, bool]) -> None:
            job, is_new = stored
            if is_new:
                self._lines.setdefault(submission.request, {})[job] = None

        job, _ = await self._commit(write, apply)
        return int(job)

    async def cancel(self, job: int, stop_signal: StopSignal) -> None:
        def apply(pending: Request | None) -> None:
            if pending:
                self._leave_line(job, pending)
            self.runner.stop(job, stop_signal)

        try:
            await self._commit(lambda: self._store.cancel(job, stop_signal), apply)
        except StorageError:
            # A full disk must not keep anyone from ending the job that fills it.
            if job not in self._running:
                raise
            apply(None)

    def job(self, job: int) -> JobView:
        return self._explain(self._store.job(job))

    def jobs(self, finished_too: bool) -> list[JobView]:
        return [self._explain(view) for view in self._store.jobs(finished_too)]

    def next_change(self, job: int) -> asyncio.Event:
        """Set when the job starts or ends."""
        return self._watchers.setdefault(job, asyncio.Event())

    def wake_watchers(self) -> None:
        for job in list(self._watchers):
            self._announce(job)

    def _explain(self, view: JobView) -> JobView:
        if view["state"] == "pending":
            view["reason"] = self._waits.get(Request(**view["request"]))
        return view

    def _announce(self, job: int) -> None:
        if event := self._watchers.pop(job, None):
            event.set()

    def _leave_line(self, job: int, request: Request) -> None:
        del self._lines[request][job]
        if not self._lines[request]:
            del self._lines[request]
        self._announce(job)

    def _recover(self) -> None:
        for attempt, stop_signal in self._store.running():
            if self.runner.adopt(attempt):
                self._running[attempt.job] = attempt
                if stop_signal:
                    self.runner.stop(attempt.job, stop_signal)
                continue
            with transaction(self._database):
                self._store.withdraw_attempt(attempt)
                if stop_signal:
                    self._store.cancel(attempt.job, stop_signal)
        for job, request in self._store.pending():
            self._lines.setdefault(request, {})[job] = None
        self._wake()

    def _attempt_ended(self, attempt: Attempt, ending: Ending, ended_at: float) -> None:
        def apply(_: None) -> None:
            del self._running[attempt.job]
            self._announce(attempt.job)
            log.info(
                "job %d %s: %s", attempt.job, ending.state, ending.reason or f"status {ending.exit_status}"
            )

        self._inbox.append(_Change(lambda: self._store.end_attempt(attempt, ending, ended_at), apply, None))
        self._wake()

    def _commit(self, write: Callable[[], Any], apply: Callable[[Any], None]) -> asyncio.Future[Any]:
        done = self._loop.create_future()
        self._inbox.append(_Change(write, apply, done))
        self._wake()
        return done

    def _wake(self) -> None:
        if not self._step_is_due:
            self._step_is_due = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        try:
            self._commit_inbox()
            self._dispatch()
        except (StorageError, OSError) as error:
            log.error("%s", error)
            self._waits = dict.fromkeys(self._lines, str(error))
            self._loop.call_later(_RETRY_S, self._wake)

    def _commit_inbox(self) -> None:
        changes, self._inbox = self._inbox, []
        if not changes:
            return
        try:
            with transaction(self._database):
                results = [change.write() for change in changes]
        except StorageError as error:
            for change in changes:
                if change.done is None:
                    self._inbox.append(change)
                elif not change.done.cancelled():
                    change.done.set_exception(error)
            raise
        for change, result in zip(changes, results, strict=True):
            change.apply(result)
            if change.done:
                with suppress(asyncio.InvalidStateError):
                    change.done.set_result(result)

    def _dispatch(self) -> None:
        locks: dict[int, list[socket.socket]] = {}
        try:
            starts = self._decide(locks)
            if not starts:
                return
            attempts = [self._attempt(start) for start in starts]
            with transaction(self._database):
                launches = [self._launch(start) for start in starts]
                for attempt in attempts:
                    self._store.add_attempt(attempt)
            for attempt, launch in zip(attempts, launches, strict=True):
                self._leave_line(attempt.job, attempt.request)
                self._running[attempt.job] = attempt
                self.runner.start(attempt, launch, locks[attempt.job])
                log.info("job %d started on %s", attempt.job, launch.environment["GPUYARD_GPUS"] or "no GPU")
        finally:
            # The shepherds have their own copies now.
            release(lock for held in locks.values() for lock in held)

    def _decide(self, locks: dict[int, list[socket.socket]]) -> list[Start]:
        """The jobs to start, with their GPUs' locks added to `locks`."""
        if self._rescan and self._lines and os.path.exists(MAINTENANCE):
            self._waits = dict.fromkeys(
                self._lines, f"`gpuyard apply` is servicing this host ({MAINTENANCE})"
            )
            self._look_again = self._look_again or self._loop.call_later(_RETRY_S, self._end_of_pause)
            return []
        busy = {gpu["id"] for attempt in self._running.values() for gpu in attempt.gpus}
        free_slots = self.machine.slots - sum(attempt.request.slots for attempt in self._running.values())
        decision = schedule(self._lines, self.machine, busy | self._locks.held_elsewhere, free_slots)
        elsewhere = len(self._locks.held_elsewhere)
        suffix = f" ({elsewhere} held by another gpuyard server)" if elsewhere else ""
        self._waits = {
            request: why + (suffix if request.gpus else "") for request, why in decision.waits.items()
        }
        for start in decision.starts:
            held = self._locks.take(gpu.id for gpu in start.gpus) if self._rescan else []
            if held is None:
                # One more GPU is now known to be taken, which may change every choice.
                while locks:
                    release(locks.popitem()[1])
                return self._decide(locks)
            locks[start.job] = held
        return decision.starts

    def _end_of_pause(self) -> None:
        self._look_again = None
        self._wake()

    def _attempt(self, start: Start) -> Attempt:
        gpus = [{"id": gpu.id, "model": gpu.model, "uuid": gpu.view.uuid} for gpu in start.gpus]
        return Attempt(start.job, start.request, gpus, secrets.token_hex(8), self.runner.boot_id)

    def _launch(self, start: Start) -> Launch:
        launch = self._store.launch(start.job)
        gpu_ids = launch.gpu_ids or self._config.gpu_ids
        environment = job_environment(launch.environment, start.gpus, self.machine.gpus, gpu_ids)
        environment |= {
            "GPUYARD_JOB_ID": str(start.job),
            "GPUYARD_GPUS": ",".join(gpu.id for gpu in start.gpus),
        }
        return replace(launch, environment=environment)
