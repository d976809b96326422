"""The client: finds the server, and makes one connection for each request."""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from gpuyard.client import embedded
from gpuyard.client.http import TIMEOUT_S, ServerGoneError, exchange
from gpuyard.model.errors import GpuyardError
from gpuyard.model.home import Home
from gpuyard.model.settings import SERVER_VARIABLE, TOKEN_VARIABLE, pretend_source

Json = dict[str, Any]

_TRIES = 3
_RETRY_S = 0.2


class Client:
    """For the server at `url` if one is given, and otherwise the embedded server of `home`."""

    def __init__(
        self, home: Home, snapshot: str | None = None, url: str | None = None, token: str = ""
    ) -> None:
        self.home = home
        self.snapshot = snapshot
        self.remote = None
        if url:
            from gpuyard.client.remote import Remote  # Importing ssl is slow.

            self.remote = Remote(url, token)

    @classmethod
    def from_environment(cls) -> "Client":
        url, token = (os.environ.get(name, "").strip() for name in (SERVER_VARIABLE, TOKEN_VARIABLE))
        return cls(Home.find(), pretend_source(), url, token)

    def request_once(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] = {},
        *,
        start: bool = True,
    ) -> Json:
        """`start` says whether an embedded server is started if there is none."""
        connection: socket.socket | None
        if self.remote:
            connection = self.remote.connect()
            path, headers = self.remote.prefix + path, {**self.remote.headers, **headers}
        elif start:
            connection = embedded.connect_or_start(self.home, self.snapshot)
        elif not (connection := embedded.connect(self.home)):
            raise ServerGoneError("no server is running")
        with connection:
            answer: Json = exchange(connection, method, path, body, headers)
        return answer

    def request(self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}) -> Json:
        """Tries again if the server went away, as an idle one may just when a request arrives."""
        for _ in range(_TRIES - 1):
            try:
                return self.request_once(method, path, body, headers)
            except ServerGoneError:
                time.sleep(_RETRY_S)
        return self.request_once(method, path, body, headers)

    def submit(self, job: Json) -> Json:
        return self.request("POST", "/v1/jobs", job, {"Idempotency-Key": os.urandom(16).hex()})

    def cancel(self, job: int, signal: str = "TERM") -> Json:
        return self.request("POST", f"/v1/jobs/{job}/cancel", {"signal": signal})


def stop_server(home: Home) -> bool:
    """Returns once the server has ended; False if there was none."""
    deadline = time.monotonic() + TIMEOUT_S
    # A server that is starting, or already stopping, holds the lock without listening.
    while not (connection := embedded.connect(home)):
        if not home.has_server():
            return False
        _wait(home, deadline)
    with connection:
        try:
            exchange(connection, "POST", "/v1/server/stop", None, {})
        except ServerGoneError:
            return stop_server(home)
    while home.has_server():
        _wait(home, deadline)
    return True


def _wait(home: Home, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise GpuyardError(f"the server in {home.path} does not stop; see {home.log}")
    time.sleep(embedded.POLL_S)
