"""The files of jobs whose working folder the cluster does not share: on their way there, and back.

folders/UID/KEY.tar   in the server's home: a folder as it was submitted
delivery.json         in an attempt's folder: where its files belong. It becomes delivered.json once fetched.
written.N.tar         beside that: the files that the attempt wrote
"""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from gpuyard.common.errors import RefusedError
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool, Stream
from gpuyard.jobs.types import AttemptId

KEY_PATTERN = "[0-9a-f]{64}"
MAX_FILES = 50_000
IGNORE_FILE = ".gpuyardignore"
FETCH_NOTICE = "the cluster does not share this job's folder, so its files will wait for `gpuyard fetch`"
DELIVERY_VERSION = 1
WAITING, DELIVERED = "delivery.json", "delivered.json"


class Delivery(TypedDict):
    version: int
    owner: str
    ended_at: float
    folder: str
    """The working folder on the submitting machine. It may begin with `~`."""
    folder_key: str | None
    outputs: dict[Stream, tuple[str, str]]
    """For each kept stream: its path, perhaps relative to `folder`, and its name if that is a folder."""
    append_output: bool
    umask: int
    archives: list[str]
    new_folders: list[str]
    replaces: dict[str, tuple[int, int]]
    """The size and the time of change that each changed file had when the attempt began."""


class StoredDelivery(NamedTuple):
    attempt: AttemptId
    spool: Spool
    delivery: Delivery


def is_below(path: str, folder: str) -> bool:
    """Whether the path is the folder or lies in it, going by their names."""
    return f"{posixpath.normpath(path)}/".startswith(folder.rstrip("/") + "/")


def in_home(path: str, home: str) -> str:
    """Resolve a working folder as a user may have written it."""
    first, slash, rest = path.partition("/")
    return posixpath.normpath(posixpath.join(home, rest if first in ("~", "$HOME") else first + slash + rest))


def archive_path(home: Home, uid: int, key: str) -> Path:
    return home.folders / str(uid) / f"{key}.tar"


def read_delivery(spool: Spool, name: str) -> Delivery | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        delivery: Delivery = json.loads((spool.path / name).read_bytes())
        if delivery["version"] > DELIVERY_VERSION:
            raise RefusedError(f"{spool.path / name} is from a newer gpuyard; upgrade this one")
        return delivery
    return None


def has_unfetched_files(spool: Spool) -> bool:
    return bool((delivery := read_delivery(spool, WAITING)) and delivery["archives"])


def stored_deliveries(home: Home, name: str, jobs: Iterable[int] = ()) -> list[StoredDelivery]:
    """Those that are `WAITING` or `DELIVERED`, of these jobs or of all, in the order of their ends."""
    found, wanted = [], set(jobs)
    for attempt in stored_attempts(home):
        if not wanted or attempt.job in wanted:
            spool = Spool(home.spool, attempt.job, attempt.number, attempt.task)
            if delivery := read_delivery(spool, name):
                found.append(StoredDelivery(attempt, spool, delivery))
    return sorted(found, key=lambda each: each.delivery["ended_at"])


def stored_attempts(home: Home) -> Iterator[AttemptId]:
    for name in os.listdir(home.spool) if home.spool.exists() else ():
        with suppress(ValueError, TypeError):
            yield AttemptId(*map(int, name.split(".")))
