"""Locking the server's home, and opening the sockets on which the server listens."""

import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuyard.common.errors import GpuyardError
from gpuyard.jobs.home import Home

_BACKLOG = 1024


@contextmanager
def lock_home(home: Home) -> Iterator[None]:
    home.prepare()
    with home.server_lock.open("ab") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            command = "systemctl stop gpuyard" if home.is_system else "gpuyard stop"
            raise GpuyardError(
                f"a server is already running in {home.path}; end it with `{command}`"
            ) from None
        yield


@contextmanager
def claim_home(home: Home) -> Iterator[socket.socket]:
    """Lock the home, and only then replace its socket: an old one may belong to a live server."""
    if home.is_system:
        if os.geteuid():
            raise GpuyardError(
                "the system service runs jobs as their owners, so it needs root; or drop --system"
            )
        for folder in (home.path.parent, home.socket.parent):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)
    with lock_home(home):
        home.socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            home.at_socket(listener.bind)
            if home.is_system:
                home.socket.chmod(0o666)
            listener.listen(_BACKLOG)
            try:
                yield listener
            finally:
                if not home.is_system:
                    home.socket.unlink(missing_ok=True)


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise GpuyardError(
            f"can't use {certificate} and {key or 'its key'}: {error.strerror}; "
            "give a certificate and its unencrypted key, as PEM"
        ) from error
    return context


def listen_on_tcp(host: str, port: int, has_tls: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_tls and not ipaddress.ip_address(address[0]).is_loopback:
            raise GpuyardError(
                f"{host} is not a loopback address, and tokens would cross the network unencrypted; "
                f"give --tls-cert and --tls-key, or listen on 127.0.0.1:{port} behind a TLS proxy"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        # Connections inherit it. Without it, an answer's body waits 40 ms for its head to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        raise GpuyardError(f"can't listen on {host}:{port}: {error}; choose another address") from error
