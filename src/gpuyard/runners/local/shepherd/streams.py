"""The standard streams of a job: their files, and the pipes that the shepherd copies."""

from __future__ import annotations

import fcntl
import os
import select
import stat
import termios
import time

from gpuyard.runners.local.shepherd.errors import setup_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

_FRAME_BYTES = 4096
# The most that a job can make a pipe hold without privilege.
_PIPE_BYTES = 1 << 20


class Streams:
    """The pipes between the shepherd and a job, and the files that are closed when the attempt ends."""

    def __init__(self, request: ShepherdRequest) -> None:
        self._request, self._files = request, list[int]()
        self.input: Input | None = None
        self.outputs: dict[str, Output] = {}

    def open(self) -> None:
        request = self._request
        for name in request["kept"]:
            self.outputs[name] = Output(self.file(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), *self.pipe())
        if request["stdin_stream"] or (request["stdin"] and not request["terminal"]):
            frames = self.file("input", os.O_RDWR | os.O_NONBLOCK) if request["stdin_stream"] else None
            self.input = Input(frames, *self.pipe(), request["input_timeout_s"])

    @property
    def job_ends(self) -> dict[str, int]:
        """The job's end of each pipe, by the name of its stream."""
        ends = {name: output.writer for name, output in self.outputs.items()}
        return ends | {"stdin": self.input.reader} if self.input else ends

    def file(self, name: str, flags: int) -> int:
        self._files.append(os.open(f"{self._request['spool']}/{name}", flags, 0o600))
        return self._files[-1]

    def pipe(self) -> tuple[int, int]:
        self._files += (ends := os.pipe())
        if user := self._request["user"]:
            # Only a pipe's owner can open it again, as /dev/stdin or /dev/stderr.
            os.fchown(ends[0], user[0], user[1])
        return ends

    def close(self) -> None:
        for file in self._files:
            if not (self.input and self.input.has_ended and file == self.input.writer):
                os.close(file)


class Output:
    """Copies a pipe to a spool file. If the job had the file, `echo x > /dev/stderr` would truncate it."""

    def __init__(self, file: int, reader: int, writer: int) -> None:
        self.file, self.reader, self.writer = file, reader, writer
        os.set_blocking(reader, False)
        self.held = b""
        """What has found no room yet. The pipe is not read meanwhile, which makes the job wait."""
        self.held_since = 0.0
        self.dropped_bytes = 0

    def read(self) -> bool:
        """Return whether there is something to store."""
        if not self.held:
            try:
                self.held, self.held_since = os.read(self.reader, _PIPE_BYTES), time.monotonic()
            except BlockingIOError:
                return False
        return True

    def store(self) -> None:
        try:
            self.held = self.held[os.write(self.file, self.held) :]
        except OSError:
            return

    def drop(self) -> None:
        self.dropped_bytes, self.held = self.dropped_bytes + len(self.held), b""

    @property
    def is_whole(self) -> bool:
        status = os.fstat(self.file)
        return not self.dropped_bytes and bool(status.st_nlink or not status.st_size)


class Input:
    """Copies the frames that a server writes to a job's pipe, which closes only at the last frame.

    Input that is cut off must not fail a job that never reads it. So the pipe then gets one NUL byte,
    and the job has read past the cut when that has gone. With no frames, it is cut off from the start.
    """

    def __init__(self, frames: int | None, reader: int, writer: int, timeout_s: float) -> None:
        self._frames, self.reader, self.writer, self._timeout_s = frames, reader, writer, timeout_s
        os.set_blocking(writer, False)
        self._held, self._offset, self._heard_at = b"", 0, time.monotonic()
        self.has_ended = self._is_cut_off = False
        if frames is None:
            self._cut_off()
            self.advance()

    def advance(self) -> None:
        # A bounded turn, so that endless input can't keep the shepherd from signals and output.
        for _ in range(64):
            try:
                if self._held:
                    self._heard_at = time.monotonic()
                    self._held = self._held[os.write(self.writer, self._held) :]
                elif self._frames is None:
                    return
                else:
                    self._take(os.read(self._frames, _FRAME_BYTES))
            except BlockingIOError:
                if time.monotonic() > self._heard_at + self._timeout_s:
                    self._cut_off()
                return

    def _take(self, frame: bytes) -> None:
        offset, size, is_last = int.from_bytes(frame[:8]), int.from_bytes(frame[8:10]), frame[10]
        self._heard_at = time.monotonic()
        if offset > self._offset:
            self._cut_off()
        elif is_last:
            self._frames, self.has_ended = None, True
            os.close(self.writer)
        else:
            self._held = frame[11 : 11 + size][self._offset - offset :]
            self._offset += len(self._held)

    def _cut_off(self) -> None:
        self._frames, self._held, self._is_cut_off = None, b"\0", True

    def events(self) -> list[tuple[int, int]]:
        if self._held:
            return [(self.writer, select.POLLOUT)]
        return [] if self._frames is None else [(self._frames, select.POLLIN)]

    @property
    def was_read_past_cut(self) -> bool:
        is_marked = self._is_cut_off and not self._held
        return is_marked and not any(fcntl.ioctl(self.reader, termios.FIONREAD, bytes(4)))


def open_input(source: dict[str, int] | None, mode: int, pipe: int | None = None) -> int:
    """Open the client's standard input through /proc. Failing that, give the pipe, or else /dev/null."""
    if source:
        try:
            # Opened as a path first: by now the pid may be another process's, with a device as its input.
            path = os.open(f"/proc/{source['pid']}/fd/{source.get('fd', 0)}", os.O_PATH)
            status = os.fstat(path)
            is_used_up = stat.S_ISFIFO(status.st_mode) and source.get("was_read")
            if (status.st_dev, status.st_ino) == (source["device"], source["inode"]) and not is_used_up:
                file = os.open(f"/proc/self/fd/{path}", mode | os.O_NONBLOCK | os.O_NOCTTY)
                os.set_blocking(file, True)
                if source["offset"]:
                    os.lseek(file, source["offset"], os.SEEK_SET)
                return file
        except OSError:
            pass
    return os.dup(pipe) if pipe else os.open(os.devnull, mode)


def _move(file: int, target: int) -> None:
    os.dup2(file, target)
    os.close(file)


def open_files(request: ShepherdRequest, pipes: dict[str, int]) -> None:
    if request["terminal"]:
        terminal = open_input(request["stdin"], os.O_RDWR)
        try:
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        except OSError as error:
            raise setup_error("files", "can't open the terminal", error) from error
        for target in range(3):
            os.dup2(terminal, target)
        return
    path, source = request["input"], request["stdin"]
    try:
        _move(os.open(path, os.O_RDONLY) if path else open_input(source, os.O_RDONLY, pipes.get("stdin")), 0)
    except OSError as error:
        raise setup_error("files", f'can\'t open input file "{path}"', error) from error
    paths = {"stdin": path}
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    flags |= 0 if request["append_output"] else os.O_TRUNC
    for target, stream in enumerate(("stdout", "stderr"), 1):
        if stream in request["outputs"]:
            path, name = request["outputs"][stream]
            path = os.path.join(path, name) if os.access(f"{path}/", os.F_OK) else path
            try:
                if request["makes_folders"] and not os.path.lexists(folder := os.path.dirname(path)):
                    os.makedirs(folder, exist_ok=True)
                _move(os.open(path, flags, 0o666), target)
            except OSError as error:
                raise setup_error("files", f'can\'t open output file "{path}"', error) from error
        else:
            os.dup2(pipes.get(stream, 1), target)
            path = None if stream in pipes else path
        paths[stream] = path
    for stream, variable in request["path_variables"].items():
        if path := paths[stream]:
            request["environment"][variable] = path
