"""The shepherd's launcher: a child with the owner's rights, which starts jobs and is their parent.

To fork Python costs more than all else in a short task. So the launcher is forked once, and is kept while the
next job has the same owner and confinement. `start.py` is what it runs.
"""

from __future__ import annotations

import os
import select
import signal
import socket
from contextlib import suppress

from gpuyard.runners.local.shepherd.children import fork
from gpuyard.runners.local.shepherd.kernel import write_file
from gpuyard.runners.local.shepherd.messages import MESSAGE_BYTES, read_report, send_files
from gpuyard.runners.local.shepherd.owner import join_cgroups
from gpuyard.runners.local.shepherd.start import can_spawn, launch_jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuyard.runners.local.shepherd.requests import LaunchReport, ShepherdRequest

_IDLE_MS = 1000


class Launcher:
    def __init__(self) -> None:
        self.pid = 0
        self._children = 0
        """The kernel's list of the shepherd's children, which stays open once it has been read."""
        self._socket: socket.socket | None = None
        self._made_for: object = None
        self._idle_cgroups: Sequence[str] = ()
        self._switch: tuple[int, int] | None = None
        """The dead man's switch of `start._arm`. The shepherd holds it for as long as it lives."""

    def start(self, request: ShepherdRequest, request_file: int, pipes: dict[str, int]) -> None:
        """Have the job started. `reports` tells what comes of it."""
        method = "spawn" if can_spawn(request) else "fork"
        made_for = request["user"], request["confinement"] if method == "spawn" else None
        if made_for != self._made_for or not self._is_alive():
            self.dismiss()
        connection = self._socket or self._fork(request)
        self._made_for, self._idle_cgroups = made_for, request["idle_cgroups"]
        join_cgroups(request, self.pid)
        send_files(connection, " ".join([method, *pipes]).encode(), [request_file, *pipes.values()])

    def events(self) -> list[tuple[int, int]]:
        return [(self._socket.fileno(), select.POLLIN)] if self.pid and self._socket else []

    def reports(self) -> LaunchReport:
        """All that has been reported since the last call."""
        reports: LaunchReport = {}
        with suppress(BlockingIOError, ConnectionResetError):
            while self._socket and (message := self._socket.recv(MESSAGE_BYTES, socket.MSG_DONTWAIT)):
                reports |= read_report(message)
        return reports

    def leave_cgroups(self) -> None:
        """Only the job's own processes count towards its limits, and are killed with its cgroups."""
        for members in self._idle_cgroups if self.pid else ():
            try:
                write_file(members, str(self.pid))
            except OSError:
                self._made_for = None

    def can_stay(self) -> bool:
        """Whether it is the shepherd's only child, and fit for another job."""
        try:
            self._children = self._children or os.open("/proc/thread-self/children", os.O_RDONLY)
            return bool(self._made_for) and os.pread(self._children, 64, 0) == b"%d " % self.pid
        except OSError:
            return False

    def wait_for_work(self, server: socket.socket) -> None:
        """It is not kept for long, since it counts as a process of the owner's."""
        if self.pid:
            poll = select.poll()
            poll.register(server, select.POLLIN)
            if not poll.poll(_IDLE_MS):
                self.dismiss()

    def dismiss(self) -> None:
        if self._is_alive():
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        if self._socket:
            self._socket.close()
        self.pid, self._socket = 0, None

    def _is_alive(self) -> bool:
        try:
            return bool(self.pid) and not os.waitpid(self.pid, os.WNOHANG)[0]
        except ChildProcessError:
            return False

    def _fork(self, request: ShepherdRequest) -> socket.socket:
        self._switch = self._switch or os.pipe()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shepherd = os.getpid()
        with theirs:
            if not (pid := fork()):
                try:
                    launch_jobs(theirs, self._switch, request, shepherd)
                finally:
                    os._exit(1)
        self.pid = pid
        return self._socket
