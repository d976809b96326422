"""Keeps every sampler on this machine off the driver, since a GPU that is open can't be reset."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuyard.common import paths

CHECK_S = 0.5
"""How often a sampler that has the driver open looks for a pause."""
_LONGEST_S = 1800


def _folder() -> Path:
    return Path(os.environ.get("GPUYARD_STATE") or paths.STATE, "sampling-pauses")


def is_paused() -> bool:
    if os.path.exists(paths.on_host(paths.MAINTENANCE)):
        return True
    try:
        with os.scandir(_folder()) as markers:
            # An older marker was left by a process that died.
            return any(time.time() - each.stat().st_mtime < _LONGEST_S for each in markers)
    except OSError:
        return False


@contextmanager
def sampling_paused() -> Iterator[None]:
    (folder := _folder()).mkdir(parents=True, exist_ok=True)
    # Users' private servers sample too.
    folder.chmod(0o755)
    with tempfile.NamedTemporaryFile(dir=folder):
        time.sleep(3 * CHECK_S)
        yield
