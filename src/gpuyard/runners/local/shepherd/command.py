"""One command inside a job: its process or its connection, and the bytes on their way to and from it."""

from __future__ import annotations

import fcntl
import os
import select
import socket
import struct
import termios
import time
from contextlib import ExitStack, suppress

from gpuyard.runners.local.shepherd.children import fork
from gpuyard.runners.local.shepherd.confine import confine_with
from gpuyard.runners.local.shepherd.owner import as_owner, enter_job, join_cgroups, set_limits
from gpuyard.runners.local.shepherd.processes import COMMAND_VARIABLE
from gpuyard.runners.local.shepherd.program import run_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import CommandRequest, ShepherdRequest

_END_OF_TYPING = b"\x04"


class Outlet:
    """One stream of output. What was read stays here until the client asks for what follows it."""

    def __init__(self, file: int | None = None) -> None:
        self.file, self.offset, self.data = file, 0, b""

    def fill(self, room: int, is_last_chance: bool) -> None:
        while self.file is not None and len(self.data) < room:
            try:
                chunk = os.read(self.file, room - len(self.data))
            except BlockingIOError:
                if not is_last_chance:
                    return
                chunk = b""
            except OSError:
                # A terminal and a connection that was reset end in this way.
                chunk = b""
            self.data += chunk
            if not chunk:
                self.close()

    def forget_before(self, offset: int) -> None:
        if not self.offset <= offset <= self.offset + len(self.data):
            raise ValueError(f"the command's output goes on at offset {self.offset}, and not at {offset}")
        self.offset, self.data = offset, self.data[offset - self.offset :]

    def close(self) -> None:
        if self.file is not None:
            os.close(self.file)
        self.file = None


class Command:
    def __init__(self, name: str, spec: CommandRequest, request: ShepherdRequest, job: int) -> None:
        self.name, self.step, self.is_in_container = name, spec["step"], spec["is_in_container"]
        self.pid: int | None = None
        """Its first process, which leads its session, until that has ended."""
        self.status = 0
        self.asked_at = time.monotonic()
        self._is_terminal, self._is_connection = bool(spec["terminal"]), bool(spec["address"])
        self._held, self._input_offset, self._input_ends = b"", 0, False
        with ExitStack() as opened:
            if address := spec["address"]:
                ends = _connect(address, request, opened)
            else:
                theirs, ends = _open_streams(spec, request, opened)
            # Each stream gets a descriptor of its own, so that it can be closed alone.
            with ExitStack() as on_failure:
                files = [_closing(on_failure, os.dup(file)) for file in ends]
                for file in files:
                    os.set_blocking(file, False)
                if not address:
                    self.pid = _fork(name, spec, request, job, theirs)
                on_failure.pop_all()
        self._input: int | None = files[0]
        self.outlets = {"stdout": Outlet(files[1]), "stderr": Outlet(*files[2:])}

    @property
    def has_ended(self) -> bool:
        return not self.pid and all(outlet.file is None for outlet in self.outlets.values())

    def events(self, room: int) -> list[tuple[int, int]]:
        outlets = self.outlets.values()
        events = [(each.file, select.POLLIN) for each in outlets if each.file and len(each.data) < room]
        return [*events, (self._input, select.POLLOUT)] if self._input and self._held else events

    def advance(self, room: int) -> None:
        for outlet in self.outlets.values():
            # What it has left running may keep the stream open, and is not waited for.
            outlet.fill(room, is_last_chance=not (self.pid or self._is_connection))
        if self._input is None:
            return
        try:
            self._held = self._held[os.write(self._input, self._held) :] if self._held else b""
        except BlockingIOError:
            return
        except OSError:
            self._close_input()
        if self._input_ends and not self._held:
            self._close_input()

    def write(self, offset: int, data: bytes, is_last: bool, room: int) -> int | None:
        """Return how many bytes were taken, or None if there is no room for any."""
        if offset > self._input_offset:
            raise ValueError(f"the command's input goes on at offset {self._input_offset}, and not {offset}")
        repeated = min(self._input_offset - offset, len(data))
        new = data[repeated:]
        if new and (self._input is None or self._input_ends):
            raise ValueError("the command takes no more input")
        if new and len(self._held) >= room:
            return None
        new = new[: room - len(self._held)]
        self._held, self._input_offset = self._held + new, self._input_offset + len(new)
        if is_last and not self._input_ends:
            self._input_ends = True
            self._held += _END_OF_TYPING if self._is_terminal else b""
        self.advance(room)
        return repeated + len(new)

    def resize(self, size: tuple[int, int]) -> None:
        if self._is_terminal and (terminal := self.outlets["stdout"].file):
            _set_size(terminal, size)

    def close(self) -> None:
        self._close_input()
        for outlet in self.outlets.values():
            outlet.close()

    def _close_input(self) -> None:
        if self._input is not None and self._is_connection:
            with socket.socket(fileno=self._input) as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        elif self._input is not None:
            os.close(self._input)
        self._input, self._held = None, b""


def _closing(stack: ExitStack, file: int) -> int:
    stack.callback(os.close, file)
    return file


def _connect(address: tuple[str, int], request: ShepherdRequest, opened: ExitStack) -> list[int]:
    # A firewall, and a server that asks who connects, must see the owner and not root.
    with as_owner(request):
        connection = opened.enter_context(
            socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        )
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(BlockingIOError):
        # As bytes, the address needs no codec to be loaded.
        connection.connect((address[0].encode(), address[1]))
    return [connection.fileno()] * 2


def _open_streams(
    spec: CommandRequest, request: ShepherdRequest, opened: ExitStack
) -> tuple[list[int], list[int]]:
    """Return the command's three streams, and the shepherd's ends of them."""
    if size := spec["terminal"]:
        master, terminal = (_closing(opened, file) for file in os.openpty())
        _set_size(master, size)
        theirs, ends = [terminal] * 3, [master] * 2
    else:
        stdin, stdout, stderr = ([_closing(opened, file) for file in os.pipe()] for _ in range(3))
        theirs, ends = [stdin[0], stdout[1], stderr[1]], [stdin[1], stdout[0], stderr[0]]
    if user := request["user"]:
        # Only the owner of a pipe or a terminal can open it again, as /dev/stdout.
        for file in theirs:
            os.fchown(file, user[0], -1)
    return theirs, ends


def _set_size(terminal: int, size: tuple[int, int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def _fork(name: str, spec: CommandRequest, request: ShepherdRequest, job: int, streams: list[int]) -> int:
    shepherd = os.getpid()
    if child := fork():
        return child
    status, action = 1, "can't join the job"
    try:
        for target, file in enumerate(streams):
            os.dup2(file, target)
        # Should it hang on its folder, it must not hold the files of other commands open.
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        join_cgroups(request, os.getpid())
        enter_job(request, shepherd)
        if spec["terminal"]:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if plan := request["confinement"]:
            confine_with(job, plan)
        set_limits(request)
        os.umask(request["umask"])
        folder = os.path.join(request["folder"], spec["folder"] or ".")
        action = f"can't chdir to {os.path.normpath(folder)}"
        os.chdir(folder)
        action = "can't start the command"
        status = run_program(spec["argv"], _environment(name, spec, request["environment"]))
    except (OSError, ValueError) as error:
        os.write(2, os.fsencode(f"gpuyard: {action}: {getattr(error, 'strerror', error)}\n"))
    finally:
        os._exit(status)


def _environment(name: str, spec: CommandRequest, of_job: dict[str, str]) -> dict[str, str]:
    chosen, pinned = (of_job if spec["inherit_environment"] else {}) | spec["environment"], spec["pinned"]
    environment = {key: value for key, value in chosen.items() if key not in (*pinned, COMMAND_VARIABLE)}
    environment |= {key: of_job[key] for key in pinned if key in of_job}
    return environment | spec["imposed"] | ({} if spec["is_in_container"] else {COMMAND_VARIABLE: name})
