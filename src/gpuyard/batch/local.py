"""The runner for this machine: each attempt is a process under a shepherd."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gpuyard.batch.store import Attempt
from gpuyard.model.jobs import Ending, Launch, StopSignal
from gpuyard.model.settings import ATTEMPT_VARIABLE
from gpuyard.model.spool import Spool

_SHEPHERD = Path(__file__).with_name("shepherd.py")


class LocalRunner:
    def __init__(self, root: Path, grace_s: float, on_end: Callable[[Attempt, Ending, float], None]) -> None:
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._root = root
        self._grace_s = grace_s
        self._on_end = on_end
        self._controls: dict[int, int] = {}

    def start(self, attempt: Attempt, launch: Launch, locks: Sequence[socket.socket]) -> None:
        try:
            shepherd, control = self._spawn(attempt, launch, [lock.fileno() for lock in locks])
        except OSError as error:
            self._on_end(
                attempt, Ending(None, reason=f"it could not be started: {error.strerror}"), time.time()
            )
        else:
            self._watch(attempt, control, shepherd)

    def adopt(self, attempt: Attempt) -> bool:
        """Take over an attempt of an earlier server. False if that server never started it."""
        spool = self._spool(attempt)
        control = spool.open_control()
        # After a power cut, a missing file proves nothing.
        if control is None and not spool.was_started() and attempt.boot_id == self.boot_id:
            return False
        self._watch(attempt, control, None)
        return True

    def stop(self, job: int, stop_signal: StopSignal) -> None:
        if job in self._controls:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._controls[job], bytes([signal.Signals[f"SIG{stop_signal}"]]))

    def discard_output(self, older_than_s: float) -> None:
        for folder in self._root.glob("*"):
            with suppress(OSError, ValueError):
                job = int(folder.name.partition(".")[0])
                if (
                    job not in self._controls
                    and (folder / "status").stat().st_mtime < time.time() - older_than_s
                ):
                    shutil.rmtree(folder)

    def _spool(self, attempt: Attempt) -> Spool:
        return Spool(self._root, attempt.job, attempt.number)

    def _spawn(
        self, attempt: Attempt, launch: Launch, locks: list[int]
    ) -> tuple[subprocess.Popen[bytes], int | None]:
        spool = self._spool(attempt)
        shutil.rmtree(spool.path, ignore_errors=True)
        spool.path.mkdir(parents=True)
        os.mkfifo(spool.control, 0o600)
        environment = {**launch.environment, ATTEMPT_VARIABLE: attempt.mark}
        orders = {**asdict(launch), "environment": environment, "grace_s": self._grace_s}
        # The FIFO is open before the shepherd exists, so at no moment does a live shepherd look dead.
        with (
            open(spool.control, "r+b", buffering=0) as control,
            open(os.memfd_create("launch"), "w+b") as stdin,
        ):
            stdin.write(json.dumps(orders).encode())
            stdin.seek(0)
            files = [control.fileno(), *locks]
            shepherd = subprocess.Popen(
                [sys.executable, "-I", "-S", _SHEPHERD, spool.path, *map(str, files)],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=files,
                start_new_session=True,
            )
        # Two descriptors have just been closed, so this can't fail for want of one.
        return shepherd, spool.open_control()

    def _watch(self, attempt: Attempt, control: int | None, child: subprocess.Popen[bytes] | None) -> None:
        loop = asyncio.get_running_loop()

        def ended() -> None:
            if control is not None:
                loop.remove_reader(control)
                os.close(self._controls.pop(attempt.job))
            if child:
                child.wait()
            self._report(attempt)

        if control is None:
            ended()
        else:
            self._controls[attempt.job] = control
            loop.add_reader(control, ended)

    def _report(self, attempt: Attempt) -> None:
        spool = self._spool(attempt)
        if ending := spool.ending():
            self._on_end(attempt, ending, spool.status.stat().st_mtime)
        elif attempt.boot_id != self.boot_id:
            self._on_end(attempt, Ending(None, reason="the machine restarted while it ran"), time.time())
        else:
            _kill_strays(attempt)
            self._on_end(attempt, Ending(None, reason="its shepherd process died"), time.time())


def _kill_strays(attempt: Attempt) -> None:
    """With its shepherd gone, a job's processes can be told only by their environment."""
    mark = f"{ATTEMPT_VARIABLE}={attempt.mark}".encode()
    killed: set[int] = set()
    while strays := {pid for pid in _processes_marked(mark) if pid not in killed}:
        for pid in strays:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= strays


def _processes_marked(mark: bytes) -> list[int]:
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if mark in Path("/proc", name, "environ").read_bytes().split(b"\0"):
                pids.append(int(name))
    return pids
