"""`JobFolders`: takes the folders that travel with jobs, and hands out what those jobs wrote."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.runner import TravellingFolders
from gpuyard.batch.storage.file_copies import check_present
from gpuyard.common.errors import ForbiddenError, NotFoundError, RefusedError, StorageError
from gpuyard.common.json_types import Json
from gpuyard.jobs import folders
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool, is_nearly_full
from gpuyard.jobs.types import AttemptId

_CHUNK_BYTES = 4 << 20
_KEEP_S, _SWEEP_S = 3600, 600
# An archive has a header for each file.
_MOST_OVERHEAD_BYTES = 4096 * folders.MAX_FILES


class JobFolders:
    def __init__(self, dispatcher: Dispatcher, home: Home) -> None:
        self._dispatcher, self._home, self._copies = dispatcher, home, dispatcher.store.files

    def rules(self) -> Json:
        settings = self._dispatcher.config.kubernetes
        return {
            "travels": isinstance(self._dispatcher.runner, TravellingFolders),
            "max_mib": settings.max_folder_mib,
            "shared": [each.path for each in settings.volumes],
        }

    def has_archive(self, caller: Caller, key: str) -> bool:
        return folders.archive_path(self._home, caller.user.uid, key).exists()

    async def add_to_archive(
        self, caller: Caller, key: str, upload: str, offset: int, data: bytes, is_last: bool
    ) -> None:
        """Store a part of a folder's archive. Clients that send one folder together differ in `upload`."""
        if not isinstance(self._dispatcher.runner, TravellingFolders):
            raise RefusedError("this server's jobs run on its own machine, so no folder has to be sent")
        most_mib = self._dispatcher.config.kubernetes.max_folder_mib
        if offset + len(data) > (most_mib << 20) + _MOST_OVERHEAD_BYTES:
            raise RefusedError(f"a job's folder may have up to {most_mib} MiB; use a shared volume")
        archive = folders.archive_path(self._home, caller.user.uid, key)
        if archive.exists():
            return
        archive.parent.mkdir(parents=True, exist_ok=True)
        if is_nearly_full(archive.parent):
            raise StorageError("the server's disk has no room for the job's folder; see `gpuyard clean`")
        partial = archive.with_suffix(f".{upload}")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if offset > file.seek(0, os.SEEK_END):
                raise RefusedError("a part of the job's folder is missing; submit the job again")
            file.seek(offset)
            file.write(data)
            if is_last:
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
                partial.replace(archive)
                await self._copies.save(archive)

    async def waiting(self, caller: Caller, job_ids: list[int]) -> list[Json]:
        """The deliveries of the caller's ended tasks, of these jobs or of all."""
        for job_id in job_ids:
            self._authorize(caller, job_id)
        if not isinstance(self._dispatcher.runner, TravellingFolders):
            return []
        self._copies.fetch_deliveries(caller.name)
        stored = await asyncio.to_thread(folders.stored_deliveries, self._home, folders.WAITING, job_ids)
        found = []
        for attempt, _, delivery in stored:
            job = self._dispatcher.state.jobs.get(attempt.job)
            if delivery["owner"] == caller.name and not (job and job.is_unfinished(attempt.task)):
                found.append(
                    {**delivery, "job": attempt.job, "task": attempt.task, "attempt": attempt.number}
                )
        return found

    def read(self, caller: Caller, attempt: AttemptId, name: str, offset: int) -> bytes:
        spool, delivery = self._find(caller, attempt)
        if name not in (*delivery["archives"], *delivery["outputs"]):
            raise NotFoundError(f"job {attempt.job} has no {name}")
        check_present(spool.path / name)
        if name in delivery["outputs"] and not (spool.path / name).exists():
            return b""
        with (spool.path / name).open("rb") as file:
            return os.pread(file.fileno(), _CHUNK_BYTES, offset)

    async def mark_delivered(self, caller: Caller, attempt: AttemptId) -> None:
        with suppress(NotFoundError):
            spool, _ = self._find(caller, attempt)
            (spool.path / folders.WAITING).replace(spool.path / folders.DELIVERED)
            (spool.path / folders.DELIVERED).touch()
            await self._copies.save(spool.path, self._dispatcher.config.copy_output_mib, caller.name)

    async def sweep(self) -> None:
        """Keep deleting the archives that no unfinished job can need, and that nobody has still to fetch."""
        while True:
            now, oldest = time.time(), dict[int | str, float]()
            for job in self._dispatcher.state.jobs.values():
                for owner in (job.owner, job.spec.settings.uid):
                    oldest[owner] = min(oldest.get(owner, now), job.submitted_at)
            with suppress(OSError, StorageError):
                for spool in await asyncio.to_thread(self._sweep, oldest, now):
                    await self._copies.save(spool.path, self._dispatcher.config.copy_output_mib)
                archives = self._copies.entries_in(self._home.folders).items()
                self._copies.delete([path for path, at in archives if _is_unused(path, at, oldest, now)])
            await asyncio.sleep(_SWEEP_S)

    def _sweep(self, oldest: dict[int | str, float], now: float) -> list[Spool]:
        """`oldest` has, by name and by uid, when each user's oldest unfinished job was submitted."""
        changed = []
        for archive in self._home.folders.glob("*/*"):
            if _is_unused(archive, archive.stat().st_mtime, oldest, now):
                archive.unlink()
        for _, spool, delivery in folders.stored_deliveries(self._home, folders.DELIVERED):
            record = spool.path / folders.DELIVERED
            if record.stat().st_mtime < oldest.get(delivery["owner"], now):
                for name in delivery["archives"]:
                    (spool.path / name).unlink(missing_ok=True)
                record.unlink()
                changed.append(spool)
        return changed

    def _authorize(self, caller: Caller, job_id: int) -> None:
        # Not even a manager may, since the job would then choose which of that manager's files are written.
        if (owner := self._dispatcher.job(job_id).owner) != caller.name:
            raise ForbiddenError(f"job {job_id} belongs to {owner}; only its owner may fetch its files")

    def _find(self, caller: Caller, attempt: AttemptId) -> tuple[Spool, folders.Delivery]:
        self._authorize(caller, attempt.job)
        spool = Spool(self._home.spool, attempt.job, attempt.number, attempt.task)
        self._copies.fetch(spool.path)
        if not (delivery := folders.read_delivery(spool, folders.WAITING)):
            raise NotFoundError(f"the files of job {attempt.job} have been fetched or deleted")
        return spool, delivery


def _is_unused(archive: Path, touched_at: float, oldest: dict[int | str, float], now: float) -> bool:
    """Each submission touches its archive, so a job that came long after that does not use it."""
    return touched_at + _KEEP_S < oldest.get(int(archive.parent.name), now)
