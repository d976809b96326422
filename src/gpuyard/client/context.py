"""What a job keeps of the process that submits it."""

import os
import sys

from gpuyard.model.errors import GpuyardError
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
        # The job writes to a file, where Python would hold its lines back.
        environment.setdefault("PYTHONUNBUFFERED", "1")
    merge_output = bool(sys.stdout and sys.stderr) and os.path.sameopenfile(1, 2)
    return {"cwd": cwd, "environment": environment, "umask": umask, "merge_output": merge_output}
