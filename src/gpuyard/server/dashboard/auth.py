"""Authentication of browsers, on the server's own port and on the relay's.

A login's key travels in a header. A cookie would also go to every other port of the host, which on a shared
machine can be another user's, and along with requests that other sites make.
"""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpuyard.server.dashboard.logins import KEY_PREFIX, Logins, host_of

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PAGES = re.compile(r"GET /dashboard/([a-z]+\.(css|js|svg))?")
# Unlike a token, a login can't submit or alter a job, so it can't run a command.
_WITH_A_LOGIN = re.compile(
    r"GET /dashboard/data/[a-z0-9/]+|GET /v1/(server|usage(\.csv)?|jobs/[0-9]+/(output|files|tasks|stats))"
    r"|POST /v1/(jobs|nodes)/actions"
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_REMEDY = "`gpuyard dashboard` gives a new link"


def bearer(headers: Headers) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def refusal(status: int, message: str) -> ASGIApp:
    return JSONResponse({"error": message}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def is_from_the_dashboard(scope: Scope) -> bool:
    secret, path = bearer(Headers(scope=scope)), scope["path"]
    is_a_page = path == "/" or path.startswith("/dashboard")
    return secret.startswith(KEY_PREFIX) or path == "/dashboard/login" or (is_a_page and not secret)


class BrowserAuthMiddleware:
    """Serves `pages`, which hold no data, to anyone. Only a signed-in browser reaches `data`."""

    def __init__(self, logins: Logins, pages: ASGIApp, data: ASGIApp) -> None:
        self._logins, self._pages, self._data = logins, pages, data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self._app_for(scope)(scope, receive, send_with_headers)

    def _app_for(self, scope: Scope) -> ASGIApp:
        headers, route = Headers(scope=scope), f"{scope['method']} {scope['path']}"
        address, secret = headers.get("host", ""), bearer(headers)
        # Another site's name can be made to point at this machine.
        if (host := host_of(f"//{address}") or "") not in _LOOPBACK and not self._logins.knows_host(host):
            return refusal(421, f"no link was made for this host's name; {_REMEDY}")
        login, origin = self._logins.find(secret), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != address:
            return refusal(403, "the request comes from another site; a proxy must pass the Host header on")
        if route in ("GET /", "GET /dashboard"):
            return RedirectResponse("dashboard/")
        if _PAGES.fullmatch(route):
            return self._pages
        if route == "POST /dashboard/login":
            key = self._logins.redeem(secret)
            used = refusal(401, f"this link has been used or has expired; {_REMEDY}")
            return JSONResponse({"key": key}) if key else used
        if not login or host not in (login.host, *_LOOPBACK):
            return refusal(401, f"you are not signed in; {_REMEDY}")
        if route == "DELETE /dashboard/login":
            self._logins.end(secret)
            return JSONResponse({})
        if not _WITH_A_LOGIN.fullmatch(route):
            return refusal(403, "a dashboard's login does not allow this; use `gpuyard token create`")
        scope["state"]["login"] = login
        return self._data
