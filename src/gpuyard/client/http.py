"""Just enough HTTP/1.0 for JSON. Importing http.client would double the start-up time of a short command.

Even `socket` would add a tenth, so a request uses the sockets of `_socket`, on which that module is built.
"""

from __future__ import annotations

import _socket
import os
import sys
import time

from gpuyard.common import quick_json
from gpuyard.common.errors import FolderNeededError, ForbiddenError, GpuyardError, NotFoundError, RefusedError
from gpuyard.common.json_types import Json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

# Longer than a poll for output, and than a server's first scan of a slow driver.
TIMEOUT_S = 120
QUIET_S = 3
"""After so long without a byte, a client checks whether the server answers at all."""


class ServerGoneError(GpuyardError):
    """No complete answer came. The request may or may not have taken effect."""

    def __init__(self, message: str = "the server gave no whole answer; see its log") -> None:
        super().__init__(message)


class HungUpError(ServerGoneError):
    """The server closed the connection without a word."""


class OutageError(ServerGoneError):
    """No server has taken the request, as while a standby takes over. That may pass within a minute."""


class SilenceError(ServerGoneError):
    """The server keeps the connection open, and does not answer."""

    def __init__(self) -> None:
        super().__init__("the server does not answer; it may be frozen or overloaded, so see its log")


class UnknownOutcomeError(GpuyardError):
    """A submission was sent, and the server went away before it said whether it had stored it."""


_ERRORS = {
    403: ForbiddenError,
    404: NotFoundError,
    409: RefusedError,
    428: FolderNeededError,
    503: ServerGoneError,
}


def encode(method: str, target: str, body: object, headers: Mapping[str, str]) -> bytes:
    payload = b"" if body is None else quick_json.dumps(body).encode()
    fields = {**headers, "Content-Type": "application/json", "Content-Length": len(payload)}
    head = "".join(
        [f"{method} {target} HTTP/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in fields.items())]
    )
    return f"{head}\r\n".encode() + payload


def say(message: str) -> None:
    try:
        if sys.stderr:
            print(f"gpuyard: {message}", file=sys.stderr, flush=True)
    except OSError:
        return


def exchange(
    connection: _socket.socket,
    request: bytes,
    on_quiet: Callable[[], None] = lambda: None,
    limit_s: float = TIMEOUT_S,
) -> Json:
    """Send a request, read its answer, and close the connection. See `send` for the other arguments."""
    try:
        return read_answer(connection, send(connection, request, on_quiet, limit_s))
    finally:
        connection.close()


def send(connection: _socket.socket, request: bytes, on_quiet: Callable[[], None], limit_s: float) -> bytes:
    """Send a request, and return the first byte of its answer.

    `on_quiet` is called after each quiet spell, until nothing has moved for `limit_s`.
    """
    unsent, moved_at = memoryview(request), time.monotonic()
    connection.settimeout(min(QUIET_S, limit_s))
    try:
        while True:
            try:
                if not unsent:
                    return connection.recv(1)
                unsent, moved_at = unsent[connection.send(unsent) :], time.monotonic()
            except TimeoutError as error:
                # With an error number it is the kernel's, which has given the connection up.
                if error.errno or time.monotonic() - moved_at >= limit_s:
                    raise SilenceError() from error
                on_quiet()
            except OSError:
                if not unsent:
                    return b""
                # A server that refuses a request for its headers answers and hangs up during the body.
                unsent = unsent[:0]
    finally:
        connection.settimeout(TIMEOUT_S)


def read_answer(connection: _socket.socket, start: bytes) -> Json:
    if not start:
        raise HungUpError()
    try:
        response = b"".join([start, *_until_closed(connection)])
        status = int(response[9:12])
        answer: Json = quick_json.loads(response.partition(b"\r\n\r\n")[2].decode())
    except TimeoutError as error:
        raise SilenceError() from error
    except (OSError, ValueError) as error:
        raise ServerGoneError() from error
    if status < 400:
        return answer
    message = answer.get("error") if isinstance(answer, dict) else None
    if message and answer.get("standby"):
        raise OutageError(message)
    raise _ERRORS.get(status, GpuyardError)(message or f"the server answered {status}")


def _until_closed(connection: _socket.socket) -> Iterator[bytes]:
    try:
        while part := connection.recv(1 << 20):
            yield part
    except ConnectionError:
        return


def query(**values: object) -> str:
    """Build a query string from the values that are not None. urllib would be slow to import."""
    return "?" + "&".join(f"{name}={_quote(value)}" for name, value in values.items() if value is not None)


def _quote(value: object) -> str:
    data = os.fsencode(str(value))
    return "".join(chr(byte) if bytes([byte]).isalnum() else f"%{byte:02X}" for byte in data)
