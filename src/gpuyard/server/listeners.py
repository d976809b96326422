"""Claiming a home, and the sockets that the server listens on."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gpuyard.model.errors import GpuyardError
from gpuyard.model.home import Home

_BACKLOG = 1024


@contextmanager
def claim_home(home: Home) -> Iterator[socket.socket]:
    """Lock the home, and only then replace its socket: an old one may belong to a live server."""
    home.prepare()
    with home.server_lock.open("ab") as lock:
        try:
            os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise GpuyardError(
                f"a server is already running in {home.path}; end it with `gpuyard stop`"
            ) from None
        home.socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with home.socket_address() as address:
                listener.bind(address)
            listener.listen(_BACKLOG)
            try:
                yield listener
            finally:
                home.socket.unlink(missing_ok=True)


def listen_on_loopback(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback:
            raise GpuyardError(
                f"{host} is not a loopback address, and tokens would cross the network unencrypted; "
                f"listen on 127.0.0.1:{port} behind a TLS proxy or an SSH tunnel"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise GpuyardError(f"can't listen on {host}:{port}: {error}; choose another address") from error
