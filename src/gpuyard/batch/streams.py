"""`JobStreams`: the commands on jobs' standard streams. They work while the database can't be written."""

import asyncio
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.runner import StreamedInput
from gpuyard.common.errors import ForbiddenError, RefusedError
from gpuyard.jobs.folders import has_unfetched_files
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool, Stream

_WAIT_S = 5
_BATCH = 1000


class Freed(NamedTuple):
    jobs: list[int]
    bytes: int


class JobStreams:
    def __init__(self, dispatcher: Dispatcher, home: Home) -> None:
        self._dispatcher, self._home = dispatcher, home

    async def write_input(
        self, caller: Caller, job_id: int, offset: int, data: bytes, is_last: bool
    ) -> int | None:
        """Pass on standard input as `StreamedInput` does, after a short wait for the job to start."""
        dispatcher, runner = self._dispatcher, self._dispatcher.runner
        job = dispatcher.job(job_id)
        # Not even a manager may, since that would be to act as the owner.
        if job.owner != caller.name:
            raise ForbiddenError(f"job {job.id} belongs to {job.owner}; only its owner may send it input")
        if job.ended_at:
            raise RefusedError(f"job {job.id} has ended")
        if job.spec.is_array or not dispatcher.store.launch(job_id).stdin_stream:
            raise RefusedError(f"job {job.id} takes no input; submit a single job with stdin_stream")
        if not isinstance(runner, StreamedInput):
            raise RefusedError("this server can't pass on standard input; use a file")
        if not job.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(dispatcher.feed.next_change(job_id).wait(), _WAIT_S)
        for attempt in dispatcher.job(job_id).running.values():
            return await runner.write_input(attempt, offset, data, is_last)
        return None

    def note_taken(self, caller: Caller, job_id: int, attempt: int, offsets: Mapping[Stream, int]) -> None:
        """Record how much output an attached client has, so that the job can write more than is kept."""
        job = self._dispatcher.job(job_id)
        if job.owner == caller.name and job.running and not job.spec.is_array:
            Spool(self._home.spool, job_id, attempt).note_taken(
                offsets, self._dispatcher.config.max_output_mib
            )

    async def delete_output(
        self, caller: Caller | None, job_ids: Sequence[int], older_than_s: float
    ) -> Freed:
        """Delete the output of jobs that ended at least that long ago.

        With no ids, these are all that the caller may manage, except those whose files wait to be fetched.
        No caller stands for the server itself.
        """
        for job in map(self._dispatcher.job, job_ids):
            if caller:
                caller.authorize(job, "delete the output of")
            if not job.ended_at:
                raise RefusedError(f"job {job.id} has not ended; wait for it, or cancel it")
        spools, latest = await self.spools_by_job(), time.time() - older_than_s
        store, wanted = self._dispatcher.store, sorted(spools.keys() & job_ids if job_ids else spools)
        deleted, size = [], 0
        for at in range(0, len(wanted), _BATCH):
            for job_id, owner in store.history.owners_of_ended(wanted[at : at + _BATCH], latest):
                if (not caller or caller.may_manage(owner)) and (job_ids or not self._waits(spools[job_id])):
                    size += await asyncio.to_thread(_delete, spools[job_id])
                    store.files.delete([each.path for each in spools[job_id]], leave_note=True)
                    deleted.append(job_id)
            await asyncio.sleep(0)
        return Freed(deleted, size)

    def _waits(self, spools: Sequence[Spool]) -> bool:
        """Whether any of them has files that nobody has fetched."""
        copies = self._dispatcher.store.files
        return any(has_unfetched_files(each) or copies.has_unfetched_files(each.path) for each in spools)

    async def spools_by_job(self) -> dict[int, list[Spool]]:
        """The attempts' folders, with those that only an earlier server had."""
        copied = {path.name for path in self._dispatcher.store.files.entries_in(self._home.spool)}
        return await asyncio.to_thread(_spools_by_job, self._home.spool, copied)


def _spools_by_job(root: Path, names: set[str]) -> dict[int, list[Spool]]:
    spools = defaultdict(list)
    with suppress(FileNotFoundError):
        names.update(os.listdir(root))
    for name in names:
        with suppress(ValueError):
            job, task, attempt = map(int, name.split("."))
            spools[job].append(Spool(root, job, attempt, task))
    return spools


def _delete(spools: Sequence[Spool]) -> int:
    size = 0
    for spool in spools:
        with suppress(FileNotFoundError):
            size += spool.kept_bytes()
            shutil.rmtree(spool.path)
    return size
