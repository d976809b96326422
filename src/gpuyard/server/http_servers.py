"""Serves an application on the server's sockets."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from gpuyard.server.protocol import Connection

Listeners = dict[socket.socket, ssl.SSLContext | None]


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handlers would leave long polls waiting, and end the process by the signal.
        yield


class HttpServers:
    def __init__(self, app: ASGIApp, listeners: Listeners) -> None:
        self._servers = {_Server(app, tls): listener for listener, tls in listeners.items()}

    async def serve(self) -> None:
        """Returns after `stop`, with the sockets closed."""
        await asyncio.gather(*(server.serve([listener]) for server, listener in self._servers.items()))

    def stop(self) -> None:
        for server in self._servers:
            server.should_exit = True
