"""What passes over the sockets of a shepherd: open files, and its launcher's reports."""

from __future__ import annotations

import os
import socket
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuyard.runners.local.shepherd.requests import LaunchReport

MESSAGE_BYTES = 4096
_REASON_BYTES = 512
# The most files that a message carries.
_FILES_BYTES = socket.CMSG_SPACE(253 * struct.calcsize("i"))
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_STARTED, _ENDED, _FAILED = b"s", b"e", b"f"
# The launcher has the owner's rights, so its reports must be safe to read, which rules out marshal.
_START, _END = struct.Struct("ci"), struct.Struct("ci2d7q")


def send_files(connection: socket.socket, text: bytes, files: Sequence[int]) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i" * len(files), *files)
    connection.sendmsg([text], [rights])


def receive_files(connection: socket.socket) -> tuple[bytes, list[int]]:
    """No program inherits the files. There are none once the sender has gone."""
    text, parts, _, _ = connection.recvmsg(MESSAGE_BYTES, _FILES_BYTES, _CLOSE_ON_EXEC)
    return text, memoryview(parts[0][2]).cast("i").tolist() if parts else []


def start_report(job: int) -> bytes:
    return _START.pack(_STARTED, job)


def end_report(status: int, usage: Sequence[float]) -> bytes:
    return _END.pack(_ENDED, status, *usage)


def failure_report(cause: str, reason: str) -> bytes:
    return _FAILED + os.fsencode(f"{cause} {reason}")[:_REASON_BYTES]


def read_report(message: bytes) -> LaunchReport:
    if message.startswith(_STARTED):
        return {"job": _START.unpack(message)[1]}
    if message.startswith(_ENDED):
        _, status, *usage = _END.unpack(message)
        return {"status": status, "usage": usage}
    cause, _, reason = message[1:].decode(errors="replace").partition(" ")
    return {"failure": (cause, reason)}
