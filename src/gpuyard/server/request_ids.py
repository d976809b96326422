"""Lets a client find out that its request is stuck with a frozen server, once another has taken over."""

from collections import OrderedDict

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_HEADER = b"x-request-id"
_KEPT, _MOST_BYTES = 50_000, 64


class RequestIdMiddleware:
    """`/livez?request=ID` answers whether this server has had the request with that `X-Request-Id`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._seen = app, OrderedDict[bytes, None]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/livez" and (asked := scope["query_string"].partition(b"request=")[2]):
            await JSONResponse({"has_request": asked in self._seen})(scope, receive, send)
            return
        if request_id := dict(scope["headers"]).get(_HEADER):
            self._seen[request_id[:_MOST_BYTES]] = None
            if len(self._seen) > _KEPT:
                self._seen.popitem(last=False)
        await self._app(scope, receive, send)
