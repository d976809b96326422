"""One attempt's working folder: it is filled before the task, and compared with that afterwards."""

import asyncio
import errno
import glob
import json
import os
import posixpath
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from gpuyard.batch.config.server import Config
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.job import DEPENDENCIES
from gpuyard.batch.storage.file_copies import FileCopies, check_present
from gpuyard.common.errors import NotFoundError, StorageError
from gpuyard.common.retry import pauses
from gpuyard.common.text import counted, listed
from gpuyard.jobs import folders
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool, disk_reserve, output_cap
from gpuyard.jobs.types import AttemptId, LaunchSpec
from gpuyard.kube.client import KubeError
from gpuyard.kube.exec import STDOUT
from gpuyard.runners.kubernetes.folders.admission import can_travel, with_own_volumes
from gpuyard.runners.kubernetes.folders.listing import compare
from gpuyard.runners.kubernetes.pods.manager import Pod
from gpuyard.runners.kubernetes.pods.startup import UnstartableError
from gpuyard.runners.kubernetes.worker.kit import SCRATCH
from gpuyard.runners.kubernetes.worker.scripts import TaskScript, is_shared
from gpuyard.runners.kubernetes.worker.upload import PodError, last_line, upload

_ARCHIVE = f"{SCRATCH}/folder.tar"
_MOST_LISTING_BYTES = 64 << 20
_MOST_COMMAND_BYTES = 60_000
_OVERHEAD_BYTES = 2048
_STALL_S = 60
_USE_A_VOLUME = "run the job in a folder on a shared volume"


class TravellingFolder:
    def __init__(
        self,
        attempt: Attempt,
        launch: LaunchSpec,
        script: TaskScript,
        home: Home,
        config: Config,
        copies: FileCopies,
    ) -> None:
        self._attempt, self._launch, self._script, self._home = attempt, launch, script, home
        self._spool = Spool(home.spool, attempt.job.id, attempt.number, attempt.task)
        self._copies, self._copy_mib = copies, config.copy_output_mib
        self._max_output_mib, folder = config.max_output_mib, script.task.folder
        settings = with_own_volumes(
            config.kubernetes.for_folder(launch.cwd, launch.folder_key), launch.volumes
        )
        self.is_watched = not is_shared(folder, settings)
        self.has_own_volume = bool(launch.folder_key) and can_travel(folder, settings)
        shared = (each.path for each in settings.volumes if folders.is_below(each.path, folder))
        # The hidden files of a home folder are caches and keys.
        left_out = ["./.*"] if script.is_folder_home else []
        self._left_out = shlex.join(
            [*left_out, *(f"./{glob.escape(os.path.relpath(each, folder))}" for each in shared)]
        )
        self._delivery = self._new_delivery()

    async def fill(self, pod: Pod) -> None:
        for archive in await self._archives() if self.is_watched else ():
            name = f"{archive.parent.name}.{archive.name}"
            mark = f"{SCRATCH}/unpacked.{name}"
            if name in pod.unpacked or await pod.ask(f"[ ! -e {mark} ] || echo unpacked"):
                continue
            if lacking := (await pod.ask("lacking head tar find stat")).decode(errors="replace").split()[:4]:
                raise UnstartableError(
                    f"its folder can't travel, as its image lacks {listed(lacking)}; {_USE_A_VOLUME}"
                )
            unpack = (
                f"{self._script.enter_folder()} && tar -xof {_ARCHIVE} && true > {_ARCHIVE} && true > {mark}"
            )
            try:
                await upload(pod, [(_ARCHIVE, archive)], unpack)
            except FileNotFoundError:
                raise UnstartableError(
                    "the server no longer has the copy of its folder; submit it again"
                ) from None
            except PodError as error:
                raise UnstartableError(f"its folder could not be unpacked: {error}") from error
            pod.unpacked.add(name)

    def watch(self) -> list[str]:
        """The calls that note what a pod's folder holds before the task."""
        return (
            [f"({self._script.enter_folder()} && watch_folder {self._left_out})"] if self.is_watched else []
        )

    async def collect(self, pods: Sequence[Pod]) -> str | None:
        """Store what the task wrote, and return why any of it is lost. Repeat this after an error."""
        self._home.spool.mkdir(exist_ok=True)
        self._delivery, cap = self._new_delivery(), output_cap(self._home.spool, self._max_output_mib)
        losses = []
        for pod in pods:
            try:
                await self._collect(pod, cap - self._stored_bytes(), cap)
            except PodError as error:
                losses.append(str(error))
        self.save()
        return losses[0] if losses else None

    def save(self) -> None:
        """Record where the attempt's files and kept output belong, if it has any."""
        delivery = self._delivery
        if delivery["outputs"] or delivery["archives"] or delivery["new_folders"]:
            self._spool.mark_started()
            text = json.dumps({**delivery, "ended_at": time.time()})
            (partial := self._spool.path / "delivery.new").write_text(text)
            partial.replace(self._spool.path / folders.WAITING)

    async def copy_for_standby(self, report: Callable[[str], None]) -> None:
        """The attempt's folder must be in the database before its end is."""
        for pause_s in pauses():
            try:
                await self._copies.save(self._spool.path, self._copy_mib, self._attempt.job.owner)
                return
            except (StorageError, OSError) as error:
                report(f"its output can't be copied for the standby: {error}")
            await asyncio.sleep(pause_s)

    def _new_delivery(self) -> folders.Delivery:
        task, launch = self._script.task, self._launch
        return {
            "version": folders.DELIVERY_VERSION,
            "owner": self._attempt.job.owner,
            "ended_at": 0,
            "folder": launch.cwd or "~",
            "folder_key": launch.folder_key,
            "outputs": {
                stream: (
                    posixpath.relpath(path, task.folder) if folders.is_below(path, task.folder) else path,
                    name,
                )
                for stream, (path, name) in self._script.unshared_outputs.items()
            },
            "append_output": task.append_output,
            "umask": launch.umask,
            "archives": [],
            "new_folders": [],
            "replaces": {},
        }

    async def _archives(self) -> list[Path]:
        """The submitted folder, and what was written to it by earlier attempts or before a dependent job."""
        attempt, job = self._attempt, self._attempt.job
        key = self._launch.folder_key if self.has_own_volume else None
        archives = [folders.archive_path(self._home, job.spec.settings.uid, key)] if key else []
        for archive in archives:
            self._copies.fetch(archive)
        depends = any(getattr(job.spec.options, name) for name in DEPENDENCIES)
        if attempt.number == 1 and not depends:
            return archives
        self._copies.fetch_deliveries(job.owner)
        jobs = () if depends else [job.id]
        waiting = await asyncio.to_thread(folders.stored_deliveries, self._home, folders.WAITING, jobs)
        fetched = await asyncio.to_thread(folders.stored_deliveries, self._home, folders.DELIVERED, jobs)
        # What was fetched before the submission is in the submitted folder.
        since = [each for each in fetched if _fetched_at(each) > job.submitted_at]
        for earlier, spool, delivery in sorted(waiting + since, key=lambda each: each.delivery["ended_at"]):
            if self._is_needed(earlier, delivery):
                try:
                    for name in delivery["archives"]:
                        check_present(spool.path / name)
                except NotFoundError as error:
                    raise UnstartableError(str(error)) from None
                archives += [path for name in delivery["archives"] if (path := spool.path / name).exists()]
        return archives

    def _is_needed(self, earlier: AttemptId, delivery: folders.Delivery) -> bool:
        attempt, job, own = self._attempt, self._attempt.job, self._delivery
        if earlier.job == job.id:
            return earlier.task == attempt.task and earlier.number < attempt.number
        is_same_place = (delivery["owner"], delivery["folder"]) == (own["owner"], own["folder"])
        # What an unrelated job wrote long ago must not replace the files that were edited since.
        is_newer = delivery["ended_at"] > job.submitted_at or delivery["folder_key"] == own["folder_key"]
        return is_same_place and earlier.job < job.id and is_newer

    async def _collect(self, pod: Pod, room: int, cap: int) -> None:
        if pod.has_stopped:
            raise PodError("its pod went before the server had the files that it wrote")
        if not (state := await pod.ask(f"review_folder {self._left_out}")):
            return
        if state != b"listed\n":
            raise PodError(f"its files are lost, as its image lacks find, stat or tar; {_USE_A_VOLUME}")
        changes = compare(await _listing(pod, "before"), await _listing(pod, "after"))
        self._delivery["new_folders"] += changes.new_folders
        self._delivery["replaces"] |= changes.replaces
        fitting, total = [], 0
        for path in sorted(changes.sizes, key=changes.sizes.__getitem__):
            if total + (size := changes.sizes[path] + _OVERHEAD_BYTES) <= room:
                fitting.append(path)
                total += size
        if total and shutil.disk_usage(self._home.spool).free < total + disk_reserve(self._home.spool):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        complaints = [await self._store(pod, batch, room) for batch in _batches(sorted(fitting))]
        if lost := len(changes.sizes) - len(fitting):
            raise PodError(
                f"it wrote more than the {cap >> 20} MiB that the server keeps for a job, "
                f"and lost {counted(lost, 'file')}; {_USE_A_VOLUME}"
            )
        if complaint := next(filter(None, complaints), None):
            raise PodError(f"some of its files could not be read: {complaint}")

    async def _store(self, pod: Pod, paths: str, room: int) -> str | None:
        """Copy files to a new archive, and return the complaint of `tar` if it has one."""
        name = f"written.{len(self._delivery['archives'])}.tar"
        self._spool.mark_started()
        with (self._spool.path / name).open("wb") as file:
            complaint = await _download(pod, paths, file, room + _MOST_COMMAND_BYTES)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
        self._delivery["archives"].append(name)
        return complaint

    def _stored_bytes(self) -> int:
        return sum((self._spool.path / name).stat().st_size for name in self._delivery["archives"])


def _fetched_at(stored: folders.StoredDelivery) -> float:
    return (stored.spool.path / folders.DELIVERED).stat().st_mtime


async def _listing(pod: Pod, name: str) -> bytes:
    listing = b""
    while part := await pod.pull(f"folder.{name}", len(listing)):
        if len(listing := listing + part) > _MOST_LISTING_BYTES:
            raise PodError(f"its folder has too many files to bring back; {_USE_A_VOLUME}")
    return listing


def _batches(paths: Sequence[str]) -> Iterator[str]:
    """Quote the paths for a shell, in groups that fit a command line."""
    batch = ""
    for path in paths:
        if len(batch := f"{batch} {shlex.quote(f'./{path}')}") > _MOST_COMMAND_BYTES:
            yield batch
            batch = ""
    if batch:
        yield batch


async def _download(pod: Pod, paths: str, file: BinaryIO, most_bytes: int) -> str | None:
    complaint, errors = bytearray(), list[Exception]()

    def receive(channel: int, data: bytes) -> None:
        try:
            if channel != STDOUT:
                complaint[:] = (complaint + data)[-1000:]
            elif file.tell() > most_bytes:
                raise PodError("its files went on growing after it had ended")
            else:
                file.write(data)
        except (OSError, PodError) as error:
            errors.append(error)
            session.close()

    session = pod.run("exec /bin/sh", receive)
    enter = f'IFS= read -r folder < {SCRATCH}/folder.path; cd "$folder" || exit'
    # GNU tar would take a backslash in a name for an escape.
    session.send(os.fsencode(f"{enter}; TAR_OPTIONS=--no-unquote exec tar -cf -{paths}\n"))
    try:
        size = -1
        while not session.ended.done() and size < (size := file.tell()):
            await asyncio.wait([session.ended], timeout=_STALL_S)
    finally:
        session.close()
    if errors:
        raise errors[0]
    if session.exit_status is None:
        raise KubeError(session.end_reason)
    return (last_line(complaint) or session.end_reason) if session.exit_status else None
