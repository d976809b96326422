"""The server's pool of shepherds. Starting Python for each task would cost ten times what the rest does."""

import asyncio
import errno
import marshal
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path
from typing import IO, TYPE_CHECKING

from gpuyard.runners.local.shepherd.messages import send_files

if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

PROGRAM = Path(__file__).with_name("shepherd") / "__main__.py"
# It is several times as quick as JSON. Every Python that gpuyard runs on reads this version.
_MARSHAL_VERSION = 4
_IDLE_S = 30
_REAP_S = 1


def _nameless_file() -> IO[bytes]:
    # Some builds of Python, such as conda's, lack memfd_create.
    if hasattr(os, "memfd_create"):
        return FileIO(os.memfd_create("request"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def message_file(text: bytes) -> IO[bytes]:
    """A file without a name that holds the text, so that a socket can carry any size at once."""
    file = _nameless_file()
    try:
        if os.pwrite(file.fileno(), text, 0) < len(text):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError:
        file.close()
        raise
    return file


class Shepherd:
    """The server's end of a shepherd's socket. When it is closed, the shepherd exits after its task."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.close = connection, connection.close

    def obstacle(self) -> str | None:
        """Why the shepherd could not start its last task, if it has said that."""
        try:
            return self.socket.recv(4096, socket.MSG_DONTWAIT).decode(errors="replace") or None
        except OSError:
            return None


class _Starter:
    """The process that forks a shepherd for each socket that it is sent."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", str(PROGRAM)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )

    def close(self) -> None:
        """It exits once it has served what it was sent."""
        self.socket.close()
        # A thread that waited for it could not be started at the process limit.
        if self._process.poll() is None:
            asyncio.get_running_loop().call_later(_REAP_S, self.close)


class ShepherdPool:
    def __init__(self) -> None:
        self._idle: deque[tuple[Shepherd, float]] = deque()
        """Each with the time at which its last task ended."""
        self._timer: asyncio.TimerHandle | None = None
        self._starter: _Starter | None = None
        with suppress(OSError):
            self._starter = _Starter()

    def assign(self, request: "ShepherdRequest", files: Sequence[int]) -> Shepherd:
        """Send the request in one message, so that it arrives whole or not at all if the server is killed."""
        with message_file(marshal.dumps({**request}, _MARSHAL_VERSION)) as file:
            while self._idle:
                shepherd = self._idle.pop()[0]
                try:
                    send_files(shepherd.socket, b"run", [file.fileno(), *files])
                    return shepherd
                except OSError:
                    shepherd.close()
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs, ExitStack() as on_failure:
                send_files(on_failure.enter_context(ours), b"run", [file.fileno(), *files])
                self._start_shepherd(theirs)
                on_failure.pop_all()
            return Shepherd(ours)

    def take_back(self, shepherd: Shepherd) -> None:
        self._idle.append((shepherd, time.monotonic()))
        self._timer = self._timer or asyncio.get_running_loop().call_later(_IDLE_S, self._close_unused)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()
        if self._starter:
            self._starter.close()

    def _start_shepherd(self, its_socket: socket.socket) -> None:
        if self._starter:
            with suppress(OSError):
                send_files(self._starter.socket, b"start", [its_socket.fileno()])
                return
            self._starter.close()
            self._starter = None
        self._starter = _Starter()
        send_files(self._starter.socket, b"start", [its_socket.fileno()])

    def _close_unused(self) -> None:
        while self._idle and self._idle[0][1] <= time.monotonic() - _IDLE_S:
            self._idle.popleft()[0].close()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_IDLE_S, self._close_unused) if self._idle else None
