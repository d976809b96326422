"""Reaching the server that GPUYARD_SERVER or a login names."""

import errno
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from urllib.parse import urlsplit

from gpuyard.client.http import QUIET_S, TIMEOUT_S, OutageError, ServerGoneError, SilenceError
from gpuyard.common.environment import SERVER_VARIABLE, TOKEN_VARIABLE
from gpuyard.common.errors import GpuyardError

CONNECT_TIMEOUT_S = 10
_PORTS = {"http": 80, "https": 443}


class Remote:
    def __init__(
        self, address: str, token: str, certificate: str | None = None, is_login: bool = False
    ) -> None:
        """With a `certificate`, only a server that has that very one is trusted, under any name."""
        self._certificate, self._is_login = certificate, is_login
        self._remedy = "check the network, or `gpuyard logout`" if is_login else f"check {SERVER_VARIABLE}"
        try:
            self._url = urlsplit(address if "://" in address else f"http://{address}")
            self._port = self._url.port or _PORTS.get(self._url.scheme)
        except ValueError:
            self._port = None
        if not (self._port and self._url.hostname and self._url.scheme in _PORTS) or " " in address:
            source = "the server's address" if is_login else SERVER_VARIABLE
            raise GpuyardError(f"{source} is {address}; give a URL such as http://127.0.0.1:8750")
        if not token or not token.isascii() or not token.isprintable():
            raise GpuyardError(
                f"{SERVER_VARIABLE} needs {TOKEN_VARIABLE}; make one with `gpuyard token create`"
            )
        self.prefix = self._url.path.rstrip("/")
        self.headers = {"Host": self._url.netloc, "Authorization": f"Bearer {token}"}

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        if not self._certificate:
            return ssl.create_default_context()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(cadata=self._certificate)
        return context

    def connect(self, on_quiet: Callable[[], None], limit_s: float) -> socket.socket:
        """A new connection may lead to another server, so one that stays silent is not kept for long."""
        deadline, patience_s = time.monotonic() + limit_s, 2 * QUIET_S
        while True:
            try:
                return self._connect(on_quiet, min(patience_s, deadline - time.monotonic()))
            except SilenceError:
                if time.monotonic() >= deadline:
                    raise
                patience_s += QUIET_S

    def _may_pass(self, error: Exception) -> bool:
        """A closed port on this machine is more likely a mistake, or a tunnel that has ended."""
        is_local = self._url.hostname in ("localhost", "::1") or f"{self._url.hostname}".startswith("127.")
        if isinstance(error, ConnectionRefusedError):
            return self._is_login or not is_local
        is_cut = isinstance(error, ConnectionError | TimeoutError | ssl.SSLEOFError)
        return is_cut or (isinstance(error, OSError) and error.errno == errno.EHOSTUNREACH)

    def _connect(self, on_quiet: Callable[[], None], limit_s: float) -> socket.socket:
        try:
            connection = socket.create_connection((self._url.hostname, self._port or 0), CONNECT_TIMEOUT_S)
            if self._url.scheme == "https":
                connection.settimeout(QUIET_S)
                connection = self._tls.wrap_socket(
                    connection, server_hostname=self._url.hostname, do_handshake_on_connect=False
                )
                _shake_hands(connection, on_quiet, limit_s)
            elif not connection.getpeername()[0].startswith("127.") and connection.getpeername()[0] != "::1":
                connection.close()
                raise GpuyardError(
                    f"the token would reach {self._url.netloc} unencrypted; use https or an SSH tunnel"
                )
        except (OSError, UnicodeError) as error:
            if self._certificate and isinstance(error, ssl.SSLCertVerificationError):
                raise GpuyardError(
                    f"{self._url.netloc} does not have the certificate that you logged in with "
                    f"({error.verify_message}); check the clock, or ask for a new invitation"
                ) from error
            kind = OutageError if self._may_pass(error) else ServerGoneError
            raise kind(f"can't reach {self._url.netloc}: {error}; {self._remedy}") from error
        connection.settimeout(TIMEOUT_S)
        return connection


def _shake_hands(connection: ssl.SSLSocket, on_quiet: Callable[[], None], limit_s: float) -> None:
    """The kernel accepts connections for a frozen server, so that the wait for one begins here."""
    deadline = time.monotonic() + limit_s
    try:
        while True:
            with suppress(TimeoutError):
                return connection.do_handshake()
            if time.monotonic() >= deadline:
                raise SilenceError()
            on_quiet()
    except BaseException:
        connection.close()
        raise
