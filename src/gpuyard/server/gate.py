"""What every request passes before its body is read: who sent it, and how large it is."""

import asyncio
import os
import socket
import time

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuyard.model.peers import peer_uid, user_name
from gpuyard.server.tokens import Tokens

MAX_BODY_BYTES = 8 << 20


class PeerProtocol(H11Protocol):
    """Passes a Unix socket's peer on to requests. `app_state` is one of uvicorn's internals."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        connection = transport.get_extra_info("socket")
        uid = peer_uid(connection) if connection.family == socket.AF_UNIX else None
        self.app_state = {**self.app_state, "peer_uid": uid}
        super().connection_made(transport)


class Gate:
    """A private server runs jobs as its owner, so it serves nobody else."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self.last_request = time.monotonic()
        self._app = app
        self._tokens = tokens
        self._owner = user_name(os.geteuid())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope):
            status, message = refusal
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            await JSONResponse({"error": message}, status, headers)(scope, receive, send)
            return
        self.last_request = time.monotonic()
        scope["state"]["user"] = self._owner
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        uid = scope["state"]["peer_uid"]
        if uid is None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or self._tokens.user_of(token.strip()) != self._owner:
                return 401, "the token is missing or revoked; make one with `gpuyard token create`"
        elif uid != os.geteuid():
            return 403, f"this is the private server of {self._owner}; unset GPUYARD_HOME to use your own"
        if b"transfer-encoding" in headers:
            return 411, "send the request with a Content-Length"
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return 413, f"the request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
        return None
