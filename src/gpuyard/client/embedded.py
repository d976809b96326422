"""Connecting to the server on this machine, and starting a private one if none runs."""

import _socket
import os
import sys

from gpuyard.client.http import TIMEOUT_S, ServerGoneError
from gpuyard.common.environment import ATTEMPT_VARIABLE, HOME_VARIABLE, SNAPSHOT_VARIABLE
from gpuyard.common.errors import GpuyardError
from gpuyard.common.peers import peer_uid, user_name
from gpuyard.common.retry import Retrier
from gpuyard.jobs.home import Home

READY = "ready"
_RESTART_S = 2


def polling(limit_s: float) -> Retrier:
    return Retrier(limit_s, longest_pause_s=0.02)


def connect(home: Home) -> _socket.socket | None:
    """Connect to the home's server, after checking who owns it. Return None if no server listens."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        home.at_socket(connection.connect)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        connection.close()
        return None
    except OSError as error:
        connection.close()
        raise GpuyardError(f"can't reach {home.socket}: {error.strerror}; check {HOME_VARIABLE}") from error
    # A job's environment is about to go down this socket.
    if (owner := peer_uid(connection)) != (0 if home.is_system else os.geteuid()):
        connection.close()
        raise GpuyardError(
            f"the server in {home.path} belongs to {user_name(owner)}; set {HOME_VARIABLE} to your own"
        )
    connection.settimeout(TIMEOUT_S)
    return connection


def connect_or_start(home: Home, snapshot: str | None) -> _socket.socket:
    if connection := connect(home):
        return connection
    if home.is_system:
        return _await_restart(home)
    import fcntl

    home.prepare()
    # Of many clients that arrive together, one starts the server.
    with open(os.open(home.start_lock, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in polling(TIMEOUT_S):
            if not home.has_server():
                _start(home, snapshot)
            if connection := connect(home):
                return connection
    raise GpuyardError(f"the server in {home.path} runs but does not answer; see {home.log}")


def _await_restart(home: Home) -> _socket.socket:
    for _ in polling(_RESTART_S):
        if connection := connect(home):
            return connection
    raise ServerGoneError(
        f"the system service is not running; `systemctl start gpuyard`, or remove {home.socket} "
        "to go back to private servers"
    )


def _start(home: Home, snapshot: str | None) -> None:
    import subprocess  # Only this rare path pays for the import.

    environment = {**os.environ, HOME_VARIABLE: str(home.path), SNAPSHOT_VARIABLE: snapshot or ""}
    environment.pop(ATTEMPT_VARIABLE, None)
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", "gpuyard", "serve", "--on-demand"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env=environment,
        start_new_session=True,
    )
    assert server.stdout is not None
    # The server moves its output to its log once it is ready; until then, errors come here.
    with server.stdout as output:
        last_line = os.fsdecode(output.read()).strip().rpartition("\n")[2]
    if last_line != READY:
        server.wait()
        if not home.has_server():
            raise GpuyardError(last_line.removeprefix("gpuyard: ") or "the server died; try `gpuyard serve`")
