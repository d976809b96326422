"""The small program that runs one attempt, outlives the server, and keeps the exit status.

usage: python -I -S shepherd.py SPOOL CONTROL_FD [LOCK_FD...] < launch.json

It is a subreaper, so every process that the job starts stays its descendant, daemons too. It ends
only when all of them have, and the GPUs' locks end with it. It imports nothing of gpuyard's, so an
upgrade can't change it under a running job. gpuyard.model.spool describes its files.
"""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import sys
import time

# Importing typing would add a third to the time that every job takes to start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STATUS_VERSION = 1
_STATUS_BYTES = 256
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_INTERVAL_S = 0.1
# The most that a job can make a pipe hold without privilege.
_PIPE_BYTES = 1 << 20

_prctl = ctypes.CDLL(None).prctl


def _write_status(file: int, **facts: object) -> None:
    # The same length each time: the last write must succeed even if the job has filled the disk.
    os.pwrite(file, json.dumps({"version": _STATUS_VERSION, **facts}).encode().ljust(_STATUS_BYTES), 0)


class _Output:
    """The job writes to a pipe: given the file itself, `echo x > /dev/stderr` would truncate it."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.is_whole = True

    def store(self) -> None:
        try:
            data = os.read(self.reader, _PIPE_BYTES)
            self.is_whole &= os.write(self._file, data) == len(data)
        except BlockingIOError:
            pass
        except OSError:
            # A full disk costs output, not the job.
            self.is_whole = False


def _open_input(source: dict[str, int] | None) -> int:
    if source:
        try:
            # Opened as a path first: by now the pid may be another process's, with a device as its input.
            path = os.open(f"/proc/{source['pid']}/fd/0", os.O_PATH)
            status = os.fstat(path)
            if (status.st_dev, status.st_ino) == (source["device"], source["inode"]):
                file = os.open(f"/proc/self/fd/{path}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                os.set_blocking(file, True)
                if source["offset"]:
                    os.lseek(file, source["offset"], os.SEEK_SET)
                return file
        except OSError:
            pass
    return os.open(os.devnull, os.O_RDONLY)


def _set_limits(limits: dict[str, int]) -> None:
    for name, wanted in limits.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(kind)[1]
        fits = hard == resource.RLIM_INFINITY or 0 <= wanted <= hard
        resource.setrlimit(kind, (wanted if fits else hard, hard))


def _become(launch: "dict[str, Any]", outputs: list[int]) -> int:
    """Turn this child into the job. Returns a shell's exit status if that fails."""
    command, cwd, environment = launch["command"], launch["cwd"], launch["environment"]
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for target, file in enumerate((_open_input(launch["stdin"]), *outputs)):
        os.dup2(file, target)
    os.umask(launch["umask"])
    _set_limits(launch["limits"])
    try:
        os.chdir(cwd)
    except OSError as error:
        os.write(2, os.fsencode(f"gpuyard: can't enter {cwd}: {error.strerror}\n"))
        return 1
    try:
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            # A shell runs a script that has no #! line.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)
    except OSError as error:
        missing = error.errno == errno.ENOENT
        why = _why_missing(command[0]) if missing else error.strerror
        os.write(2, os.fsencode(f"gpuyard: can't run {command[0]}: {why}\n"))
        return 127 if missing else 126


def _why_missing(program: str) -> str:
    if "/" not in program or not os.access(program, os.R_OK):
        return "command not found"
    with open(program, "rb") as script:
        if script.readline(256).endswith(b"\r\n"):
            return "it has Windows line endings (CRLF); convert it with dos2unix"
    return "the interpreter that it names was not found"


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                # The name, in brackets, may itself hold brackets and spaces.
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, ())
    return family[1:]


def _signal_all(number: int) -> None:
    for pid in _descendants():
        try:
            os.kill(pid, number)
        except OSError:
            continue


def _reap() -> tuple[dict[int, int], bool]:
    """The wait status of each child that has ended, and whether any child remains."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended, False
        if not pid:
            return ended, True
        ended[pid] = status


def _watch(
    job: int, control: int, wakeup: int, outputs: dict[int, _Output], grace_s: float
) -> tuple[int, bool]:
    """Wait until no process is left. Returns the job's wait status, and whether it was cancelled."""
    events = select.poll()
    for file in (control, wakeup, *outputs):
        events.register(file, select.POLLIN)
    status, cancelled, kill_at = None, False, None
    to_send: list[int] = []
    while True:
        ended, any_left = _reap()
        if status is None and job in ended:
            status = ended[job]
            # What a job leaves behind would keep using GPUs that now go to the next job.
            to_send.append(signal.SIGTERM)
        if status is not None and not any_left:
            for output in outputs.values():
                output.store()
            return status, cancelled
        if to_send and kill_at is None:
            kill_at = time.monotonic() + grace_s
        remaining = None if kill_at is None else kill_at - time.monotonic()
        if remaining is not None and remaining <= 0:
            to_send, remaining = [signal.SIGKILL], _KILL_INTERVAL_S
        while to_send:
            _signal_all(to_send.pop(0))
        for file, _ in events.poll(None if remaining is None else remaining * 1000):
            if file in outputs:
                outputs[file].store()
                continue
            numbers = os.read(file, 256)
            cancelled |= file == control and status is None
            to_send += [number for number in numbers if number != signal.SIGCHLD]


def main() -> None:
    spool, (control, *locks) = sys.argv[1], map(int, sys.argv[2:])
    launch = json.load(sys.stdin)
    for file in (control, *locks):
        os.set_inheritable(file, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    wakeup, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())

    stdout = _Output(os.path.join(spool, "stdout"))
    stderr = stdout if launch["merge_output"] else _Output(os.path.join(spool, "stderr"))
    status_file = os.open(os.path.join(spool, "status"), os.O_WRONLY | os.O_CREAT, 0o600)
    _write_status(status_file)
    if (job := os.fork()) == 0:
        code = 126
        try:
            code = _become(launch, [stdout.writer, stderr.writer])
        finally:
            os._exit(code)

    outputs = {output.reader: output for output in (stdout, stderr)}
    status, cancelled = _watch(job, control, wakeup, outputs, launch["grace_s"])
    code = os.waitstatus_to_exitcode(status)
    killed_by = -code if code < 0 else None
    _write_status(
        status_file,
        exit_status=128 + killed_by if killed_by else code,
        signal=killed_by,
        cancelled=cancelled,
        output_lost=not (stdout.is_whole and stderr.is_whole),
    )
    # The locks go first, so that they are free when the server sees the FIFO close.
    for file in (*locks, control):
        os.close(file)
    os._exit(0)


if __name__ == "__main__":
    main()
