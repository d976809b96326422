"""`OutputQueries`: the output of a task, and where it goes."""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.job import Job
from gpuyard.batch.storage.file_copies import check_present
from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import STREAMS, Spool, Stream
from gpuyard.jobs.types import State

_POLL_S = 0.05


class Output(NamedTuple):
    attempt: int | None
    attempts: int
    has_ended: bool
    chunks: dict[Stream, bytes]


class OutputQueries:
    def __init__(self, dispatcher: Dispatcher, home: Home) -> None:
        self._dispatcher, self._home = dispatcher, home

    async def read(
        self,
        caller: Caller,
        job_id: int,
        task: int | None,
        attempt: int | None,
        offsets: dict[Stream, int],
        state: State | None,
        wait_s: float,
    ) -> Output:
        """Output from the offsets. If there is none, it waits for some while the job stays in `state`."""
        deadline, dispatcher = time.monotonic() + wait_s, self._dispatcher
        caller.authorize(dispatcher.job(job_id), "read the output of")
        while True:
            # The state is read first. If that says ended, what is read after it is the last of the output.
            job = dispatcher.job(job_id)
            task = _task_of(job, task)
            latest = dispatcher.store.history.last_attempt(job_id, task)
            attempt, has_ended = attempt or latest or None, not job.is_unfinished(task)
            spool = Spool(self._home.spool, job_id, attempt or 0, task)
            dispatcher.store.files.fetch(spool.path)
            chunks = {stream: _read(spool, job_id, stream, offsets[stream]) for stream in STREAMS}
            if attempt and attempt < latest and not any(chunks.values()):
                attempt, offsets = attempt + 1, dict.fromkeys(STREAMS, 0)
                continue
            if has_ended and job.result.exit_status is not None and latest and not spool.was_started():
                raise NotFoundError(
                    f"the output of job {job_id} went to files, or has been discarded; "
                    "see `gpuyard clean`, and keep_output_days in config.toml"
                )
            remaining = deadline - time.monotonic()
            if any(chunks.values()) or job.state != state or has_ended or remaining <= 0:
                return Output(attempt, latest, has_ended, chunks)
            with suppress(TimeoutError):
                changed = dispatcher.feed.next_change(job_id)
                await asyncio.wait_for(changed.wait(), _POLL_S if task in job.running else remaining)

    def locate(self, caller: Caller, job_id: int, task: int | None) -> Json:
        store, job = self._dispatcher.store, self._dispatcher.job(job_id)
        caller.authorize(job, "locate the output of")
        task = _task_of(job, task)
        host = store.history.last_host(job_id, task)
        places = self._dispatcher.runner.locate_output(job, task, store.launch(job_id), host or "")
        has_ended = not job.is_unfinished(task)
        attempt = store.history.last_attempt(job_id, task)
        spool = Spool(self._home.spool, job_id, attempt, task)
        store.files.fetch(spool.path)
        return {
            "files": places["files"] if host else {},
            "kept": places["kept"],
            "ended": has_ended,
            "attempt": attempt,
            "sizes": {stream: spool.size(stream) for stream in STREAMS},
        }


def _read(spool: Spool, job: int, stream: Stream, offset: int) -> bytes:
    try:
        if not (chunk := spool.read(stream, offset)):
            check_present(f"{spool.folder}/{stream}")
        # What was deleted reads as zeros.
        if chunk[:1] == b"\0" and spool.is_deleted(stream, offset):
            raise NotFoundError(
                f"the output of job {job} was too large to keep; it went to the command that waited for it"
            )
    except OSError as error:
        raise RefusedError(f"the output of job {job} can't be read: {error.strerror}") from error
    return chunk


def _task_of(job: Job, task: int | None) -> int:
    if task is not None and not (task in job.spec.tasks and job.spec.all_tasks & job.only(task)):
        raise NotFoundError(f"job {job.id} has no task {task}; see `gpuyard jobs --all`")
    return job.spec.first_task if task is None else task
