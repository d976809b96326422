"""Sends a job's working folder to the server, for a cluster that does not share it."""

import base64
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from gpuyard.client.saved_logins import logins_file
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.folders import IGNORE_FILE, MAX_FILES, in_home, is_below

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from gpuyard.client.connection import Connection

_CHUNK_BYTES = 4 << 20

Entry = tuple[str, os.stat_result]
"""A path, relative to the folder, and its status."""


def with_folders(server: "Connection", body: Json) -> Json:
    """Send each folder that a submission of one job or of many names, and return it with their keys."""
    rules, fields = server.request("GET", "/v1/folders"), dict[str, Json]()
    if not rules["travels"]:
        return body

    def completed(job: Json) -> Json:
        if not (cwd := job.get("cwd")):
            return job
        if cwd not in fields:
            folder = in_home(cwd, os.path.expanduser("~"))
            if any(is_below(folder, each) for each in rules["shared"]) and not server.has_only_here(folder):
                fields[cwd] = {"cwd": folder}
            elif os.path.isdir(folder):
                fields[cwd] = {"cwd": folder, "folder_key": _send(server, folder, rules)}
            else:
                fields[cwd] = {"folder_key": ""}
        return job | fields[cwd]

    if "jobs" not in body:
        return completed(body)
    return body | {
        "defaults": completed(body.get("defaults", {})),
        "jobs": list(map(completed, body["jobs"])),
    }


def _send(server: "Connection", folder: str, rules: Json) -> str:
    entries = list_folder(folder, rules["max_mib"], [*rules["shared"], str(server.home.path), logins_file()])
    facts = [(path, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in entries]
    key = hashlib.sha256(ascii((os.uname().nodename, folder, facts)).encode()).hexdigest()
    if not server.request("GET", f"/v1/folders/{key}")["stored"]:
        upload = _Upload(server, key)
        with tarfile.open(fileobj=upload, mode="w|", format=tarfile.GNU_FORMAT) as archive:
            for path, status in entries:
                _add(archive, folder, path, status)
        upload.send(is_last=True)
    return key


def list_folder(folder: str, max_mib: int, left_out: Sequence[str]) -> list[Entry]:
    """What travels of a folder. One that is too large is refused as soon as that is certain."""
    patterns, entries, size = _ignored(folder), [], 0
    if folder == os.path.expanduser("~").rstrip("/"):
        # The hidden files of a home folder are caches and keys.
        patterns.append("/.*")
    for path, status in _walk(folder, "", patterns, left_out):
        entries.append((path, status))
        size += status.st_size if stat.S_ISREG(status.st_mode) else 0
        if size > max_mib << 20 or len(entries) > MAX_FILES:
            limit = f"{MAX_FILES} files" if len(entries) > MAX_FILES else f"{max_mib} MiB"
            raise RefusedError(
                f"the cluster does not share {folder}, which has more than the {limit} that can travel with "
                f"a job; use a smaller folder or a shared one, or list what to leave out in {IGNORE_FILE}"
            )
    return entries


def _ignored(folder: str) -> list[str]:
    try:
        with open(os.path.join(folder, IGNORE_FILE), encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = [line.strip().rstrip("/") for line in file]
    except FileNotFoundError:
        return []
    return [line for line in lines if line and not line.startswith("#")]


def _walk(folder: str, below: str, patterns: Sequence[str], left_out: Sequence[str]) -> Iterator[Entry]:
    for name in sorted(os.listdir(os.path.join(folder, below))):
        path = os.path.join(below, name)
        whole = os.path.join(folder, path)
        names = (name, path, f"/{path}")
        if whole in left_out or any(fnmatchcase(each, pattern) for pattern in patterns for each in names):
            continue
        try:
            status = os.lstat(whole)
        except FileNotFoundError:
            continue
        # What its owner can't read here, the job could not read on a shared volume either.
        if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and os.access(whole, os.R_OK)):
            yield path, status
        elif stat.S_ISDIR(status.st_mode) and os.access(whole, os.R_OK | os.X_OK):
            yield path, status
            yield from _walk(folder, path, patterns, left_out)


def _add(archive: tarfile.TarFile, folder: str, path: str, status: os.stat_result) -> None:
    entry, whole = tarfile.TarInfo(f"./{path}"), os.path.join(folder, path)
    entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
    try:
        if stat.S_ISREG(status.st_mode):
            entry.size = status.st_size
            with open(whole, "rb") as file:
                archive.addfile(entry, file)
            return
        if stat.S_ISDIR(status.st_mode):
            entry.type, entry.mode = tarfile.DIRTYPE, entry.mode | stat.S_IRWXU
        else:
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(whole)
        archive.addfile(entry)
    except OSError as error:
        raise GpuyardError(f"{whole} changed while it was being sent; submit the job again") from error


class _Upload(io.BytesIO):
    """Takes an archive as it is written, and sends it in parts."""

    def __init__(self, server: "Connection", key: str) -> None:
        super().__init__()
        self._server, self._key, self._name, self._offset = server, key, os.urandom(8).hex(), 0

    def write(self, data: "ReadableBuffer", /) -> int:
        count = super().write(data)
        if self.tell() >= _CHUNK_BYTES:
            self.send(is_last=False)
        return count

    def send(self, is_last: bool) -> None:
        data = self.getvalue()
        self.truncate(self.seek(0))
        part = {"upload": self._name, "offset": self._offset, "end": is_last}
        self._server.request(
            "POST", f"/v1/folders/{self._key}", part | {"data": base64.b64encode(data).decode()}
        )
        self._offset += len(data)
