"""Keeps gpuyard's processes on this machine off the GPUs' driver, since an open GPU can't be reset.

A pause is a file with a write lock. It ends with the process that asked for it, and only one who may write
to the state folder can make one.
"""

import fcntl
import os
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuyard.common import paths

CHECK_S = 0.5
"""How often a sampler that has the driver open looks for a pause."""
# The kernel's `struct flock`: the kind of lock, where its range begins and how long it is, and a pid.
_LOCK = struct.Struct("hhqqi4x")


def _folder() -> Path:
    return Path(os.environ.get("GPUYARD_STATE") or paths.STATE, "sampling-pauses")


def _is_locked(marker: Path) -> bool:
    with suppress(OSError), marker.open("rb") as file:
        found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        return bool(_LOCK.unpack(found)[0] == fcntl.F_WRLCK)
    return False


def is_paused() -> bool:
    with suppress(OSError):
        return any(map(_is_locked, _folder().iterdir()))
    return False


def may_sample() -> bool:
    """During maintenance, an open NVML would keep `apply` from unloading the driver."""
    return not (is_paused() or os.path.exists(paths.on_host(paths.MAINTENANCE)))


@contextmanager
def sampling_paused() -> Iterator[None]:
    """Within `CHECK_S` each sampler lets go of the GPUs. Scans wait until the block ends."""
    (folder := _folder()).mkdir(parents=True, exist_ok=True)
    # Users' private servers sample too.
    folder.chmod(0o755)
    for marker in folder.iterdir():
        with suppress(FileNotFoundError):
            # A marker becomes readable only once it is locked.
            if marker.stat().st_mode & stat.S_IROTH and not _is_locked(marker):
                marker.unlink()
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        os.fchmod(file.fileno(), 0o644)
        yield
