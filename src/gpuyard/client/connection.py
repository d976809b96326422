"""Finding the server, and making one connection to it for each request."""

from __future__ import annotations

import _socket
import os
import time

from gpuyard.client import embedded
from gpuyard.client.http import (
    QUIET_S,
    TIMEOUT_S,
    HungUpError,
    OutageError,
    ServerGoneError,
    SilenceError,
    UnknownOutcomeError,
    encode,
    exchange,
    query,
    say,
    send,
)
from gpuyard.client.saved_logins import read_logins
from gpuyard.common.environment import (
    ATTEMPT_VARIABLE,
    HOME_VARIABLE,
    SERVER_VARIABLE,
    SNAPSHOT_VARIABLE,
    TOKEN_VARIABLE,
    pretend_source,
)
from gpuyard.common.errors import FolderNeededError, GpuyardError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.jobs.home import Home

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Iterable, Iterator, Mapping

    from gpuyard.client.relayed import Relayed
    from gpuyard.client.remote import Remote

LOGIN_OVERRIDES = (SERVER_VARIABLE, HOME_VARIABLE, SNAPSHOT_VARIABLE, ATTEMPT_VARIABLE)
"""With any of these, a command does not use the saved login. The last keeps a job to its own server."""

_TRIES = 3
_RETRY_S = 0.2
_WAIT_S = 30
_RECONNECT_S = 60
_WAITING = "the server does not answer; waiting for it"
_PAGE = 5000
_REQUEST_ID = "X-Request-Id"


class Connection:
    """A client of the server at `url` if one is given, and otherwise of the server of `home`."""

    def __init__(
        self, home: Home, snapshot: str | None = None, url: str | None = None, token: str = ""
    ) -> None:
        self.home = home
        self.snapshot = snapshot
        self.url = url
        self.login: Json | None = None
        self.remote: Remote | Relayed | None = None
        self._has_said_waiting = False
        if url and url.startswith("unix:/"):
            from gpuyard.client import relayed

            self.remote = relayed.Relayed(url.removeprefix("unix:"), token)
        elif url:
            from gpuyard.client import remote  # Importing ssl is slow.

            self.remote = remote.Remote(url, token)

    @classmethod
    def from_environment(cls) -> Connection:
        if not any(map(os.environ.get, LOGIN_OVERRIDES)) and (saved := read_logins())["current"]:
            return cls.from_login(saved["current"], saved["logins"][saved["current"]])
        url, token = (os.environ.get(name, "").strip() for name in (SERVER_VARIABLE, TOKEN_VARIABLE))
        return cls(Home.find(), pretend_source(), url, token)

    @classmethod
    def from_login(cls, url: str, login: Json) -> Connection:
        from gpuyard.client import remote

        server = cls(Home.private())
        server.url, server.login = url, login
        server.remote = remote.Remote(url, login["token"], login["certificate"], is_login=True)
        return server

    def request_once(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] = {},
        *,
        start: bool = True,
        limit_s: float = TIMEOUT_S,
    ) -> Json:
        """Send a request without retries. With `start`, a private server is started if none runs."""
        request = self.encode(method, path, body, headers)
        return self._exchange(self._connect(start, limit_s), request, limit_s)

    def _exchange(self, connection: _socket.socket, request: bytes, limit_s: float = TIMEOUT_S) -> Json:
        answer = exchange(connection, request, lambda: self._check_on_server(request), limit_s)
        self._has_said_waiting = False
        return answer

    def begin(self, connection: _socket.socket, path: str) -> bytes:
        """Ask for a stream, and return its first byte."""
        request = self.encode("GET", path)
        return send(connection, request, lambda: self._check_on_server(request), TIMEOUT_S)

    def _check_on_server(self, request: bytes) -> None:
        """Tell a request that waits for a job from a server that is frozen, and say so if it is."""
        if self._has_said_waiting and not self.remote:
            return
        request_id = request.partition(f"{_REQUEST_ID}: ".encode())[2][:16].decode() if self.remote else None
        try:
            probe = self.remote.connect(lambda: None, QUIET_S) if self.remote else self._connect(False)
            answer = exchange(
                probe, self.encode("GET", "/livez" + query(request=request_id)), limit_s=QUIET_S
            )
        except SilenceError:
            self._say_waiting()
        except GpuyardError:
            return
        else:
            if answer.get("has_request") is False:
                raise HungUpError("another server has taken over")

    def _say_waiting(self) -> None:
        if not self._has_said_waiting:
            say(_WAITING)
        self._has_said_waiting = True

    def open(self, start: bool = True, limit_s: float = TIMEOUT_S) -> socket.socket:
        """Connect for a stream."""
        import socket

        if isinstance(connection := self._connect(start, limit_s), socket.socket):
            return connection
        stream = socket.socket(fileno=connection.detach())
        stream.settimeout(TIMEOUT_S)
        return stream

    def _connect(self, start: bool = True, limit_s: float = TIMEOUT_S) -> _socket.socket:
        if self.remote:
            return self.remote.connect(self._say_waiting, limit_s)
        if start:
            return embedded.connect_or_start(self.home, self.snapshot)
        if not (connection := embedded.connect(self.home)):
            raise ServerGoneError("no server is running")
        return connection

    def encode(self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}) -> bytes:
        if self.remote:
            path, headers = (
                self.remote.prefix + path,
                {_REQUEST_ID: os.urandom(8).hex(), **self.remote.headers, **headers},
            )
        return encode(method, path, body, headers)

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: Mapping[str, str] = {},
        limit_s: float = TIMEOUT_S,
    ) -> Json:
        """Send a request, and again if the server goes away, as an idle one may just when it arrives."""
        failures, give_up_at = 0, time.monotonic() + min(limit_s, _RECONNECT_S)
        while True:
            try:
                return self.request_once(method, path, body, headers, limit_s=limit_s)
            except SilenceError:
                raise
            except ServerGoneError as error:
                may_pass = isinstance(error, (HungUpError, OutageError) if self.remote else OutageError)
                if (failures := failures + 1) < _TRIES:
                    time.sleep(_RETRY_S)
                elif may_pass and time.monotonic() < give_up_at:
                    self._say_waiting()
                    time.sleep(1)
                else:
                    raise

    def submit(self, job: Json, key: str | None = None, path: str = "/v1/jobs") -> Json:
        """Submit a job, and wait for as long as a server that may have received it is silent.

        The key makes the server store it once, however often it is sent. If the server goes away for good
        instead, this raises UnknownOutcomeError. If a cluster does not share the job's folder, that is sent.
        """
        jobs = (job, job.get("defaults", {}), *job.get("jobs", ())) if self.login else ()
        folders = {cwd for each in jobs if isinstance(cwd := each.get("cwd"), str)}
        # The server goes by a folder's path, and would take this machine's /home for the cluster's.
        if not any(map(self.has_only_here, folders)):
            try:
                return self._submit(job, key, path)
            except FolderNeededError:
                pass
        from gpuyard.client.folder import with_folders  # Importing tarfile is slow.

        return self._submit(with_folders(self, job), key, path)

    def has_only_here(self, folder: str) -> bool:
        """Whether the server's cluster can't have this folder, even if it shares one with the same path."""
        if not self.login:
            return False
        from gpuyard.client.disks import is_only_here

        return is_only_here(os.path.expanduser(folder))

    def _submit(self, job: Json, key: str | None, path: str) -> Json:
        if key is not None and not (key.isascii() and key.isprintable() and key.strip()):
            raise GpuyardError("an idempotency key must be printable ASCII")
        headers = {"Idempotency-Key": key or os.urandom(16).hex()}
        request = self.encode("POST", path + query(snapshot=self.snapshot), job, headers)
        was_sent, failures, give_up_at = False, 0, 0.0
        while True:
            connection = None
            try:
                connection, was_sent = self._connect(), True
                return self._exchange(connection, request)
            except KeyboardInterrupt:
                if was_sent:
                    say("the job may be queued all the same; see `gpuyard jobs` once the server answers")
                raise
            except SilenceError:
                failures, give_up_at = 0, time.monotonic() + _RECONNECT_S
            except GpuyardError as error:
                # The server looks the key up first, so its refusal holds for the earlier tries too.
                if not isinstance(error, ServerGoneError) and (connection or not was_sent):
                    raise
                if isinstance(error, HungUpError | OutageError) and not give_up_at:
                    give_up_at = time.monotonic() + _RECONNECT_S
                if (failures := failures + 1) < _TRIES:
                    time.sleep(_RETRY_S)
                elif time.monotonic() < give_up_at:
                    self._say_waiting()
                    time.sleep(1)
                elif was_sent:
                    raise UnknownOutcomeError(
                        f"the job may or may not be queued; see `gpuyard jobs --all` before you submit it "
                        f"again ({error})"
                    ) from error
                else:
                    raise

    def act(self, action: str, jobs: Iterable[object], **more: object) -> list[Json]:
        body = {"action": action, "jobs": [str(job) for job in jobs], **more}
        results: list[Json] = self.request("POST", "/v1/jobs/actions", body)["results"]
        return results

    def wait(self, job: int, timeout_s: float = float("inf")) -> Json:
        """Return the job once it has ended or has only tasks in the error state left, or at the timeout."""
        deadline, give_up_at = time.monotonic() + timeout_s, time.monotonic() + TIMEOUT_S
        while True:
            wait_s = max(0, min(_WAIT_S, deadline - time.monotonic()))
            try:
                view = self.request("GET", f"/v1/jobs/{job}?wait={wait_s:.3f}", limit_s=wait_s + _WAIT_S)
            except SilenceError:
                # The job is stored and may be running, so a frozen server is no reason to give up.
                if time.monotonic() > deadline:
                    raise
                give_up_at = time.monotonic() + TIMEOUT_S
                continue
            except ServerGoneError:
                if time.monotonic() > min(deadline, give_up_at):
                    raise
                continue
            give_up_at = time.monotonic() + TIMEOUT_S
            tasks = view["tasks"]
            is_stuck = tasks["error"] == tasks["pending"] + tasks["running"]
            if view["ended_at"] or is_stuck or time.monotonic() >= deadline:
                return view

    def pages(self, path: str, key: str, **filters: object) -> Iterator[Json]:
        after = None
        while True:
            page = self.request("GET", path + query(**filters, after=after, limit=_PAGE))
            yield from page[key]
            if (after := page["next"]) is None:
                return

    def extend(self, job: int, more_s: int) -> Json:
        """Add to the job's limit on its run time."""
        view = self.request("GET", f"/v1/jobs/{job}")
        if view["ended_at"]:
            raise RefusedError(f"job {job} has ended; `gpuyard rerun {job} --time T` queues it again")
        if not (limit_s := view["request"]["runtime_s"]):
            raise RefusedError(f"job {job} has no limit on its run time, so it needs no extension")
        return self.request("PATCH", f"/v1/jobs/{job}", {"runtime_s": limit_s + more_s})

    def cancel(self, job: int, signal: str = "TERM") -> Json:
        return self.request("POST", f"/v1/jobs/{job}/cancel", {"signal": signal})


def stop_server(home: Home) -> bool:
    """Stop the home's server and wait for its end. Return False if none was running."""
    from contextlib import suppress
    from functools import cache

    is_asked = False
    for _ in embedded.polling(TIMEOUT_S):
        # A server that is starting, or already stopping, holds the lock without listening.
        if not is_asked and (connection := embedded.connect(home)):
            with suppress(ServerGoneError):
                exchange(
                    connection, encode("POST", "/v1/server/stop", None, {}), cache(lambda: say(_WAITING))
                )
                is_asked = True
        elif not home.has_server():
            return is_asked
    raise GpuyardError(f"the server in {home.path} does not stop; see {home.log}")
