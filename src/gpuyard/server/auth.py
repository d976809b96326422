"""Authentication and the size limit, which every request passes before its body is read."""

import os
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gpuyard.batch.state.attempt import CREDENTIAL_PREFIX
from gpuyard.common.errors import ForbiddenError, GpuyardError
from gpuyard.common.peers import user_name
from gpuyard.server.app_state import AppState
from gpuyard.server.dashboard.auth import BrowserAuthMiddleware, bearer, is_from_the_dashboard, refusal
from gpuyard.server.user_resolver import UserResolver

MAX_BODY_BYTES = 8 << 20


class AuthMiddleware:
    """Finds a request's user. A private server runs jobs as its owner, so it serves nobody else."""

    def __init__(self, app: ASGIApp, state: AppState, users: UserResolver) -> None:
        self.last_request, self._state = time.monotonic(), state
        self._app, self._tokens, self._is_shared, self._users = (
            app,
            state.tokens,
            state.home.is_shared,
            users,
        )
        self._browser_auth = BrowserAuthMiddleware(state.logins, pages=app, data=self._admit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/healthz" and (problem := self._state.problem):
            await refusal(503, problem)(scope, receive, send)
        elif scope["path"] in ("/healthz", "/livez"):
            await JSONResponse({})(scope, receive, send)
        elif scope["state"]["peer_uid"] is None and is_from_the_dashboard(scope):
            await self._browser_auth(scope, receive, send)
        else:
            await self._admit(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refused = await self._refusal(scope)
        except GpuyardError as error:
            refused = 403 if isinstance(error, ForbiddenError) else 503, str(error)
        if refused:
            await refusal(*refused)(scope, receive, send)
            return
        self.last_request = time.monotonic()
        await self._app(scope, receive, send)

    async def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        who, job_owner = scope["state"]["peer_uid"], None
        if who is None:
            login = scope["state"].get("login")
            token = (login.token if login else bearer(Headers(scope=scope))).encode()
            if token.startswith(CREDENTIAL_PREFIX.encode()):
                if not (job_owner := self._users.find_job_owner(token)):
                    return 401, "the token is that of a job which no longer runs"
                who = job_owner.name
            elif scope["path"] == "/v1/join":
                if not (who := self._state.accounts.invited_user(token)):
                    return 401, "this invitation has been used or has expired; ask for a new one"
            elif token:
                who = self._tokens.user_of(token) or await self._users.review(token)
            if not who:
                remedy = f"make one with `{self._users.token_command}`"
                invitation = ", or ask for an invitation" if self._is_shared else ""
                return 401, f"the token is missing or revoked; {remedy}{invitation}"
        elif b"origin" in headers or b"sec-fetch-site" in headers:
            # `ssh -L` can lead a port to the socket, and every site could then act as its user.
            return 403, "the socket does not serve browsers; use `gpuyard dashboard`"
        if not self._is_shared and who not in (os.geteuid(), owner := user_name(os.geteuid())):
            return 403, f"this is the private server of {owner}; unset GPUYARD_HOME to use your own"
        scope["state"]["user"] = job_owner or self._users.find(who if self._is_shared else os.geteuid())
        if b"transfer-encoding" in headers:
            return 411, "send the request with a Content-Length"
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            return 413, f"the request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
        return None
