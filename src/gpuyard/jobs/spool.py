"""The folder of one attempt to run a job, through which a server finds its shepherd again.

stdout, stderr  the job's output, unless it goes to files of its owner's
control         a FIFO that the shepherd holds open while it lives; it carries signals and new limits
commands        a socket for commands inside the job, from the first of them until the job has ended
status          JSON, written when the shepherd starts the job and again when the job has ended
input           a FIFO of `input_frames`, if a client sends the job's standard input
attached        there if a client takes the output as it comes; JSON of the bytes deleted from each stream

An attempt in a pod has no control, and its status is empty.
"""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.types import ExitResult

Stream = Literal["stdout", "stderr"]
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
OUTPUT_LOST = "some of its output was lost; check the server's disk"

_STATUS_VERSION = 3
_FIRST_WITH_MESSAGES = 3
_MOST_STATUS_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
# A write of this size to a FIFO arrives whole or not at all.
_FRAME_BYTES, _FRAME_HEAD_BYTES = 4096, 11
_MOST_RESERVE_BYTES = 32 << 20
_LEAST_FREED_BYTES = 1 << 16


class Spool:
    def __init__(self, root: Path, job: int, attempt: int, task: int = 1) -> None:
        self.folder = f"{root}/{job}.{task}.{attempt}"
        """The path as text. What runs for every task uses this, since `Path` objects are slow to make."""

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def control(self) -> Path:
        return Path(self.folder, "control")

    @property
    def status(self) -> Path:
        return Path(self.folder, "status")

    @property
    def input(self) -> Path:
        return Path(self.folder, "input")

    @property
    def _attached(self) -> Path:
        return Path(self.folder, "attached")

    def read(self, stream: Stream, offset: int) -> bytes:
        try:
            with open(self.path / stream, "rb") as file:
                return os.pread(file.fileno(), _CHUNK_BYTES, offset)
        except FileNotFoundError:
            return b""

    def append(self, stream: Stream, data: bytes) -> None:
        """Store output that the server has fetched from a pod."""
        self.mark_started()
        with open(self.path / stream, "ab") as file:
            file.write(data)

    def size(self, stream: Stream) -> int:
        try:
            return (self.path / stream).stat().st_size
        except FileNotFoundError:
            return 0

    def kept_bytes(self) -> int:
        """The space that the output takes on the disk."""
        files = [f"{self.folder}/{stream}" for stream in STREAMS]
        return sum([os.stat(file).st_blocks * 512 for file in files if os.access(file, os.F_OK)])

    def is_attached(self) -> bool:
        """Whether a client takes the output as it comes. The space of what it has taken is freed."""
        return self._attached.exists()

    def note_taken(self, offsets: Mapping[Stream, int], max_output_mib: int) -> None:
        """Record that an attached client has the output up to the offsets. If room is short, delete that."""
        import mmap  # Imported here, because clients load this module and must start quickly.

        with suppress(OSError, ValueError):
            self._attached.touch()
            root = self.path.parent
            if self.kept_bytes() < output_cap(root, max_output_mib) * 0.9 and not is_nearly_full(root):
                return
            for stream, offset in offsets.items():
                taken = min(offset, self.size(stream)) // mmap.PAGESIZE * mmap.PAGESIZE
                if taken >= _LEAST_FREED_BYTES:
                    with open(self.path / stream, "r+b") as file, mmap.mmap(file.fileno(), taken) as pages:
                        # This punches a hole, so the offsets of the rest stay as they are.
                        pages.madvise(mmap.MADV_REMOVE)
                    deleted = self._deleted() | {stream: taken}
                    with self._attached.open("r+") as record:
                        record.write(json.dumps(deleted).ljust(100))

    def is_deleted(self, stream: Stream, offset: int) -> bool:
        """Whether the byte at this offset went to an attached client, and was then deleted."""
        return self.is_attached() and offset < self._deleted().get(stream, 0)

    def _deleted(self) -> dict[Stream, int]:
        return dict(json.loads(self._attached.read_text() or "{}"))

    def mark_started(self) -> None:
        self.path.mkdir(exist_ok=True)
        self.status.touch()

    def open_control(self) -> int | None:
        """Open the FIFO for writing, or return None if no shepherd has it. It polls as failed after that."""
        try:
            return os.open(self.control, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return None
            raise

    def has_shepherd(self) -> bool:
        if (control := self.open_control()) is not None:
            os.close(control)
        return control is not None

    def was_started(self) -> bool:
        return self.status.exists()

    def read_status(self) -> Json:
        return read_status(self.folder)

    def takes_messages(self) -> bool:
        """Whether the shepherd reads more than signals. An earlier release's would end the job instead."""
        return bool(self.read_status().get("version", _STATUS_VERSION) >= _FIRST_WITH_MESSAGES)

    def exit_result(self) -> ExitResult | None:
        """Return how the job ended, or None if its shepherd has not recorded that."""
        return exit_result(self.read_status())


def read_status(folder: str) -> Json:
    """Return what the status file holds so far. A file from a newer shepherd is refused."""
    try:
        with open(f"{folder}/status", "rb", buffering=0) as file:
            status: Json = json.loads(file.read(_MOST_STATUS_BYTES).rstrip().decode())
        if status["version"] > _STATUS_VERSION:
            raise RefusedError(f"{file.name} is from a newer gpuyard; upgrade this one")
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return status


def exit_result(status: Json) -> ExitResult | None:
    try:
        cause, reason = status["cause"], status["reason"]
        if status["output_lost"] and not cause:
            cause, reason = "output", OUTPUT_LOST
        exit_status, signal, cancelled = status["exit_status"], status["signal"], status["cancelled"]
        usage, was_warned = status["usage"], status.get("was_warned", False)
        return ExitResult(exit_status, signal, cancelled, reason, cause, usage, was_warned)
    except KeyError:
        return None


def input_frames(offset: int, data: bytes, is_last: bool) -> Iterator[tuple[bytes, int]]:
    """Yield the frames that carry a part of a job's input, each with the count of bytes up to its end.

    A frame holds its offset in 8 bytes, its data's length in 2, a byte that marks the end, and the data.
    """
    size = _FRAME_BYTES - _FRAME_HEAD_BYTES
    for start in range(0, len(data) or 1, size):
        part = data[start : start + size]
        head = (offset + start).to_bytes(8) + len(part).to_bytes(2) + bytes([is_last and not data])
        yield (head + part).ljust(_FRAME_BYTES), start + len(part)


def disk_reserve(root: Path | str) -> int:
    """The free bytes that output must leave on the spool's disk, for the database."""
    disk = os.statvfs(root)
    return min(_MOST_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 16)


def is_nearly_full(root: Path) -> bool:
    disk = os.statvfs(root)
    return disk.f_bavail * disk.f_frsize < 2 * disk_reserve(root)


def output_cap(root: Path | str, max_output_mib: int) -> int:
    """The most bytes of output that the spool keeps for one job."""
    disk = os.statvfs(root)
    return min(max_output_mib << 20, disk.f_blocks * disk.f_frsize // 2 or max_output_mib << 20)


def over_cap(cap: int) -> str:
    """The reason of a job that has reached its cap."""
    return f"its output went over the {cap >> 20} MiB that the server keeps for a job; write it to a file"
