"""What a job keeps of the process that submits it."""

import os
import resource
import stat
import sys
from typing import get_args

from gpuyard.model.errors import GpuyardError
from gpuyard.model.jobs import Limit
from gpuyard.model.settings import SERVER_VARIABLE, TOKEN_VARIABLE


def caller_context() -> dict[str, object]:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise GpuyardError("the current folder has been deleted; change to one that exists") from None
    umask = os.umask(0)
    os.umask(umask)
    # A job's environment is stored, and a token must not be. The job runs beside the server's socket anyway.
    environment = {
        name: value for name, value in os.environ.items() if name not in (SERVER_VARIABLE, TOKEN_VARIABLE)
    }
    if os.isatty(1):
        # The job writes to a pipe, where Python would hold its lines back.
        environment.setdefault("PYTHONUNBUFFERED", "1")
    merge_output = bool(sys.stdout and sys.stderr) and os.path.sameopenfile(1, 2)
    return {
        "cwd": cwd,
        "environment": environment,
        "umask": umask,
        "limits": {
            name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in get_args(Limit)
        },
        "merge_output": merge_output,
    }


def caller_stdin() -> dict[str, int] | None:
    """Where a job on this machine finds this process's input. Nothing is read ahead or copied."""
    try:
        status = os.fstat(0)
        # A job that was put in the background must not take what is typed at the shell.
        if os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
            return None
        offset = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else 0
    except OSError:
        return None
    return {"pid": os.getpid(), "device": status.st_dev, "inode": status.st_ino, "offset": offset}
