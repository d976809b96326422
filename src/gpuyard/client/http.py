"""Just enough HTTP/1.0 for JSON. Importing http.client would double the start-up time of a short command."""

import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gpuyard.model.errors import GpuyardError

# Longer than a poll for output, and than a server's first scan of a slow driver.
TIMEOUT_S = 120


class ServerGoneError(GpuyardError):
    """No whole answer came. The request may or may not have taken effect."""


def exchange(
    connection: socket.socket, method: str, target: str, body: object, headers: Mapping[str, str]
) -> Any:
    payload = b"" if body is None else json.dumps(body).encode()
    fields = {**headers, "Content-Type": "application/json", "Content-Length": len(payload)}
    head = "".join(
        [f"{method} {target} HTTP/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in fields.items())]
    )
    try:
        response = _send_and_receive(connection, f"{head}\r\n".encode() + payload)
        status = int(response[9:12])
        answer = json.loads(response.partition(b"\r\n\r\n")[2])
    except (OSError, ValueError) as error:
        raise ServerGoneError("the server gave no whole answer; see its log") from error
    if status < 400:
        return answer
    message = answer.get("error") if isinstance(answer, dict) else None
    raise (ServerGoneError if status == 503 else GpuyardError)(message or f"the server answered {status}")


def _send_and_receive(connection: socket.socket, request: bytes) -> bytes:
    # A server that refuses a request by its head answers, and hangs up, while the body is on its way.
    with suppress(ConnectionError):
        connection.sendall(request)
    parts = []
    with suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            parts.append(part)
    return b"".join(parts)
