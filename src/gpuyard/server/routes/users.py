"""Routes for admitting users, and for logging in and out."""

from typing import Annotated

from fastapi import APIRouter, Path, Request
from fastapi.responses import JSONResponse
from pydantic import Field

from gpuyard.batch.config.kubernetes import Folder, Id, Name, UserConfig
from gpuyard.common.errors import RefusedError
from gpuyard.server.app_state import AppStateDep, CallerDep
from gpuyard.server.dashboard.auth import bearer
from gpuyard.server.routes.schemas import Body
from gpuyard.spec.fields import USER_PATTERN

routes = APIRouter(prefix="/v1")

UserName = Annotated[str, Path(pattern=USER_PATTERN)]


class Admission(Body):
    uid: Id | None = Field(default=None, description="By default the one that the user has, or a new one.")
    gid: Id | None = None
    groups: dict[Name, Id] = Field(default_factory=dict, max_length=1024)
    home: Folder | None = None
    administrator: bool | None = Field(default=None, description="A manager who may also admit users.")


@routes.get("/users")
async def list_users(app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Those who have been admitted."""
    return JSONResponse({"users": app.accounts.describe_all(caller)})


@routes.post("/users/{name}/invitation", status_code=201)
async def admit_user(name: UserName, body: Admission, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Make or change the account. `code` is the bearer token for one `POST /v1/join`."""
    if body.uid is None and (body.gid is not None or body.groups or body.home):
        raise RefusedError("gid, groups and home need a uid beside them")
    identity = UserConfig(**body.model_dump(exclude={"administrator"}))
    return JSONResponse(await app.accounts.admit(caller, name, identity, body.administrator), 201)


@routes.delete("/users/{name}/tokens")
async def revoke_user(name: UserName, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """End the user's tokens and invitation. `jobs` counts the user's jobs, which stay."""
    return JSONResponse(await app.accounts.revoke(caller, name))


@routes.post("/join", status_code=201)
async def join(request: Request, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Trade an invitation's code for a token."""
    token = await app.accounts.join(bearer(request.headers).encode())
    return JSONResponse({"user": caller.name, "token": token}, 201)


@routes.post("/logout")
async def log_out(request: Request, app: AppStateDep) -> JSONResponse:
    """Revoke the token that this request carries."""
    await app.accounts.log_out(bearer(request.headers).encode())
    return JSONResponse({})
