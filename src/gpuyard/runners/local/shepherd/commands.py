"""The commands that run inside a job, and the socket through which a server reaches them.

The socket is `commands` in the attempt's folder, and is made only when a server asks for it. A call is one
connection, which carries an open file with a line of JSON and then the data. The shepherd writes its answer
over that, in the same form, and sends a byte. A call that can't be answered yet waits until the server hangs
up. So a message can have any size, and a frozen server can't block the shepherd.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import time
from contextlib import suppress

from gpuyard.runners.local.shepherd.command import Command
from gpuyard.runners.local.shepherd.messages import receive_files
from gpuyard.runners.local.shepherd.processes import of_commands, signal_each

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable
    from typing import Any

    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

    Message = tuple[dict[str, Any], bytes]

_SOCKET = "commands"
_BACKLOG = 1024
# What is held of each stream. Many commands get less, since the shepherd is outside the job's memory limit.
_MOST_ROOM, _LEAST_ROOM, _SHARED_ROOM = 1 << 19, 1 << 14, 1 << 23
# When the job has ended, a client that keeps asking has a little time to fetch the last output.
_NEXT_READ_S, _LINGER_S = 1.0, 5.0


class _Call:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._file = connection, -1
        self.message: Message | None = None

    def receive(self) -> None:
        """Raises OSError or ValueError once the server has hung up."""
        with suppress(BlockingIOError):
            (self._file,) = receive_files(self.connection)[1]
            head, _, data = os.pread(self._file, os.fstat(self._file).st_size, 0).partition(b"\n")
            self.message = json.loads(head), data

    def answer(self, head: dict[str, Any], data: bytes) -> None:
        text = json.dumps(head).encode() + b"\n" + data
        os.ftruncate(self._file, 0)
        if os.pwrite(self._file, text, 0) == len(text):
            self.connection.send(b".")

    def close(self) -> None:
        self.connection.close()
        if self._file >= 0:
            os.close(self._file)


class Commands:
    def __init__(self, request: ShepherdRequest) -> None:
        self.is_job_stopping = self._has_job_exited = False
        self._job, self._request = 0, request
        self._listener: socket.socket | None = None
        self._calls: list[_Call] = []
        self._open: dict[str, Command] = {}
        self._running: dict[int, Command] = {}
        self._abandoned: list[Command] = []
        """The running commands that have no client. Their output is thrown away."""
        self._kill_at: dict[int, float] = {}
        self._job_ended_at: float | None = None

    def listen(self, job: int) -> None:
        self._job = job
        if self._listener:
            return
        with suppress(OSError):
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                # The folder's path may be too long for a socket's address.
                os.chdir(self._request["spool"])
                listener.bind(_SOCKET)
            finally:
                os.chdir("/")
            listener.listen(_BACKLOG)
            self._listener = listener

    @property
    def are_being_read(self) -> bool:
        return time.monotonic() < self._read_until()

    def events(self) -> list[tuple[int, int]]:
        if not self._listener:
            return []
        sockets, room = [self._listener, *(call.connection for call in self._calls)], self._room
        streams = (event for each in (*self._open.values(), *self._abandoned) for event in each.events(room))
        return [*((each.fileno(), select.POLLIN) for each in sockets), *streams]

    def due(self) -> list[float]:
        return [*self._kill_at.values(), *([self._read_until()] if self.are_being_read else [])]

    def advance(self, ready: Container[int], is_alive: bool) -> None:
        """`ready` has the files that have had an event."""
        if not self._listener:
            return
        if not is_alive:
            self._job_ended_at = self._job_ended_at or time.monotonic()
        room = self._room
        for command in (*self._open.values(), *self._abandoned):
            if not command.pid or any(file in ready for file, _ in command.events(room)):
                command.advance(room)
        for command in self._abandoned:
            for outlet in command.outlets.values():
                outlet.data = b""
        self._calls = [call for call in self._calls if self._keeps_waiting(call, ready)]
        with suppress(OSError):
            while self._listener.fileno() in ready:
                connection = self._listener.accept()[0]
                connection.setblocking(False)
                if self._keeps_waiting(call := _Call(connection), ()):
                    self._calls.append(call)
        # One call can give an earlier one its answer.
        self._calls = [call for call in self._calls if self._keeps_waiting(call, ())]
        for pid in [pid for pid, due in self._kill_at.items() if due <= time.monotonic()]:
            del self._kill_at[pid]
            self._signal([self._running[pid]], signal.SIGKILL)

    def note_exit(self, pid: int, status: int) -> None:
        if not (command := self._running.pop(pid, None)):
            return
        # In a job that is being stopped, what is left has the job's grace period.
        if (command.step is not None or pid in self._kill_at) and not self.is_job_stopping:
            self._signal([command], signal.SIGKILL)
        command.pid, command.status = None, os.waitstatus_to_exitcode(status)
        self._kill_at.pop(pid, None)
        if command in self._abandoned:
            self._abandoned.remove(command)
            command.close()

    def signal_steps(self, number: int) -> None:
        self._signal([each for each in self._running.values() if each.step is not None], number)

    def end_with_job(self) -> None:
        """A shell ignores TERM, and would hold the job's GPUs for the whole grace period."""
        self._has_job_exited = True
        self._signal([each for each in self._running.values() if each.step is None], signal.SIGHUP)

    def close(self) -> None:
        if self._listener:
            with suppress(OSError):
                os.unlink(f"{self._request['spool']}/{_SOCKET}")
            self._listener.close()
            for call in self._calls:
                call.close()
            for command in (*self._open.values(), *self._abandoned):
                command.close()

    @property
    def _room(self) -> int:
        return max(_LEAST_ROOM, min(_MOST_ROOM, _SHARED_ROOM // (len(self._open) or 1)))

    def _read_until(self) -> float:
        if not (self._job_ended_at and self._open):
            return 0
        asked_at = max(command.asked_at for command in self._open.values())
        return min(asked_at + _NEXT_READ_S, self._job_ended_at + _LINGER_S)

    def _signal(self, commands: Iterable[Command], number: int) -> None:
        sessions = {
            each.name: None if each.is_in_container and number != signal.SIGKILL else each.pid
            for each in commands
            if each.pid
        }
        signal_each(of_commands(sessions), number)

    def _keeps_waiting(self, call: _Call, ready: Container[int]) -> bool:
        with suppress(OSError, ValueError):
            if not call.message:
                call.receive()
            elif call.connection.fileno() in ready:
                raise ConnectionError
            if not (answer := call.message and self._answer(*call.message)):
                return True
            call.answer(*answer)
        call.close()
        return False

    def _answer(self, call: dict[str, Any], data: bytes) -> Message | None:
        try:
            return self._carry_out(call, data)
        # Whatever goes wrong with a command, the job must go on.
        except Exception as error:
            return {"refusal": str(getattr(error, "strerror", None) or error)}, b""

    def _carry_out(self, call: dict[str, Any], data: bytes) -> Message | None:
        action, command = call["action"], self._open.get(call["name"])
        if action == "steps":
            steps = {each.name: each.step for each in self._running.values() if each.step is not None}
            return {"steps": steps}, b""
        if action == "start" and not command:
            command = self._start(call)
        if not command:
            return {"is_unknown": True}, b""
        command.asked_at = time.monotonic()
        if action == "read":
            return self._read(command, call["offsets"], call["may_wait"])
        if action == "write":
            taken = command.write(call["offset"], data, call["is_last"], self._room)
            return None if taken is None else ({"taken": taken}, b"")
        if action == "signal":
            self._signal([command], signal.Signals[f"SIG{call['signal']}"])
        elif action == "resize":
            command.resize(call["size"])
        elif action == "close":
            self._abandon(command)
        return {}, b""

    def _start(self, call: dict[str, Any]) -> Command:
        if self._job_ended_at or self._has_job_exited:
            raise ValueError("the job is ending")
        if len(self._open) + len(self._abandoned) >= call["most"]:
            raise ValueError(f"the job has {call['most']} commands and connections open, which is the limit")
        command = self._open[call["name"]] = Command(call["name"], call["spec"], self._request, self._job)
        if command.pid:
            self._running[command.pid] = command
        return command

    def _read(self, command: Command, offsets: dict[str, int], may_wait: bool) -> Message | None:
        for stream, outlet in command.outlets.items():
            outlet.forget_before(offsets[stream])
        if not command.pid:
            command.advance(self._room)
        stdout, stderr = (outlet.data for outlet in command.outlets.values())
        if may_wait and not (stdout or stderr or command.has_ended):
            return None
        return {
            "stdout": len(stdout),
            "status": command.status if command.has_ended else None,
        }, stdout + stderr

    def _abandon(self, command: Command) -> None:
        del self._open[command.name]
        if not command.pid:
            command.close()
            return
        self._abandoned.append(command)
        if not self.is_job_stopping:
            self._signal([command], signal.SIGHUP)
            self._signal([command], signal.SIGCONT)
            self._kill_at[command.pid] = time.monotonic() + self._request["grace_s"]
