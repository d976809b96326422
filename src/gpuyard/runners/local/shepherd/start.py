"""What a launcher runs: it starts a job's first process, waits for it, reports, and takes the next job."""

from __future__ import annotations

import fcntl
import marshal
import os
import resource
import signal
import socket
from functools import partial

from gpuyard.runners.local.shepherd.children import fork, usage_of
from gpuyard.runners.local.shepherd.confine import confine
from gpuyard.runners.local.shepherd.errors import NotStartedError, SetupError, describe, setup_error
from gpuyard.runners.local.shepherd.kernel import PR_SET_NAME, prctl, set_handler, write_file
from gpuyard.runners.local.shepherd.messages import end_report, failure_report, receive_files, start_report
from gpuyard.runners.local.shepherd.owner import enter_job, set_limits
from gpuyard.runners.local.shepherd.program import find_program, run_program
from gpuyard.runners.local.shepherd.streams import open_files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

_F_SETSIG = 10
_CUMULATIVE_LIMITS = (resource.RLIMIT_CPU, resource.RLIMIT_AS, resource.RLIMIT_DATA)


def read_request(file: int) -> ShepherdRequest:
    request: ShepherdRequest = marshal.loads(os.pread(file, os.fstat(file).st_size, 0))
    return request


def can_spawn(request: ShepherdRequest) -> bool:
    """Whether the launcher can take on the job's set-up itself, and shed it again. If not, it forks.

    A terminal binds a session, a hard limit can't be raised, and a confined process can't open the client's
    input. A limit on CPU time or memory would count what the launcher has used.
    """
    for kind, soft, hard in request["limits"]:
        if hard or (kind in _CUMULATIVE_LIMITS and soft >= 0):
            return False
    return not (request["terminal"] or request["stdin"])


def launch_jobs(
    connection: socket.socket, switch: tuple[int, int], first: ShepherdRequest, shepherd: int
) -> None:
    """Make a child that was just forked the launcher for jobs like the `first`."""
    try:
        _close_all_but(connection.fileno(), *switch)
        enter_job(first, shepherd)
        # Job scripts often begin with `pkill python`.
        prctl(PR_SET_NAME, b"gpuyard-launch", 0, 0, 0)
        # It waits for each job, and has no use for the shepherd's handler.
        set_handler(signal.SIGCHLD, None)
        _arm(switch)
        nothing, is_confined = os.open(os.devnull, os.O_RDWR), False
    except BaseException as error:
        _fail(connection, error)
    while True:
        try:
            text, files = receive_files(connection)
            method, *streams = text.decode().split()
            request, pipes = read_request(files[0]), dict(zip(streams, files[1:], strict=True))
            os.umask(0o077)
            if method == "spawn":
                _set_up(request, pipes, is_confined)
                job, is_confined = _spawn(request) or _fork(request, connection, lambda: None), True
            else:
                job = _fork(request, connection, partial(_set_up, request, pipes, is_confined=False))
        except BaseException as error:
            _fail(connection, error)
        for end in switch:
            fcntl.fcntl(end, fcntl.F_SETOWN, -job)
        connection.send(start_report(job))
        # Nothing of the job's stays open here: not its folder, and not a FIFO whose reader awaits its end.
        os.chdir("/")
        for target in range(3):
            os.dup2(nothing, target)
        for file in files:
            os.close(file)
        _, status, usage = os.wait4(job, 0)
        connection.send(end_report(status, usage_of(usage)))


def _close_all_but(*kept: int) -> None:
    first = 3
    for file in (*sorted(kept), os.sysconf("SC_OPEN_MAX")):
        os.closerange(first, file)
        first = file + 1


def _fail(connection: socket.socket, error: BaseException) -> NoReturn:
    """Report why the job has not started, and end this process."""
    try:
        if isinstance(error, SetupError):
            cause, reason = error.args
        elif isinstance(error, NotStartedError | OSError):
            cause, reason = "obstacle", describe(error)
        else:
            cause, reason = "files", f"it could not be set up: {error}"
        connection.send(failure_report(cause, reason))
    finally:
        os._exit(126)


def _set_up(request: ShepherdRequest, pipes: dict[str, int], is_confined: bool) -> None:
    """Give this process the job's folder and files."""
    cwd = request["folder"]
    if scratch := request["scratch"]:
        try:
            os.mkdir(scratch, 0o700)
            os.mkdir(f"{scratch}/tmp", 0o700)
            for name, text in request["scratch_files"].items():
                write_file(f"{scratch}/{name}", text, os.O_CREAT)
        except OSError as error:
            raise NotStartedError(f"{os.path.dirname(scratch)} can't be written: {error.strerror}") from error
    os.umask(request["umask"])
    try:
        os.chdir(cwd)
    except OSError as error:
        raise setup_error("folder", f"can't chdir to {cwd}", error) from error
    open_files(request, pipes)
    # Not earlier: a confined process can't open the client's input through /proc.
    if request["confinement"] and not is_confined:
        confine(request["confinement"])


def _spawn(request: ShepherdRequest) -> int | None:
    """Start the job without a fork. If that fails, a fork does as a shell would, or says what is wrong."""
    argv, environment = request["argv"], request["environment"]
    if not (program := find_program(argv[0], environment)):
        return None
    before = set_limits(request)
    try:
        return os.posix_spawn(program, argv, environment, setsid=True)
    except (OSError, ValueError, MemoryError, NotImplementedError):
        return None
    finally:
        for kind, limits in before:
            resource.setrlimit(kind, limits)


def _fork(request: ShepherdRequest, connection: socket.socket, set_up: Callable[[], None]) -> int:
    if job := fork():
        return job
    try:
        os.setsid()
        set_up()
        set_limits(request)
        os._exit(run_program(request["argv"], request["environment"]))
    except BaseException as error:
        _fail(connection, error)


def _arm(switch: tuple[int, int]) -> None:
    """Have the kernel kill the job's process group when the shepherd and the launcher have both died.

    A spawned process can't ask for a signal at its parent's death. But when one end of a pipe closes, the
    kernel signals the other end's owner, which each job's group becomes. Both ends are armed, since either
    may close first.
    """
    for end in switch:
        fcntl.fcntl(end, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
