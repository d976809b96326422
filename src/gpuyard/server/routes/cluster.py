"""Routes for the server itself, accounting, metrics and tokens."""

import os
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from gpuyard import __version__
from gpuyard.batch.views.usage_rows import ALLOCATION_COLUMNS, COLUMNS, usage_csv
from gpuyard.common.text import printable
from gpuyard.jobs.types import AttemptId
from gpuyard.server.app_state import MAX_NUMBER, AppStateDep, CallerDep, Id, PeriodDep
from gpuyard.server.routes.schemas import NewToken

routes = APIRouter(prefix="/v1")


async def _on_socket(request: Request) -> None:
    if request.state.peer_uid is None:
        raise HTTPException(
            403, "a token does not allow this; do it on the server's machine, without GPUYARD_SERVER"
        )


_SOCKET_ONLY = [Depends(_on_socket)]


@routes.get("/server")
async def describe_server(app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """`snapshot` names the capture that stands in for the machine, if one does."""
    return JSONResponse(
        {
            "version": __version__,
            "pid": os.getpid(),
            "slots": sum(node.shape.slots for node in app.nodes.hosts()),
            "snapshot": app.snapshot and printable(app.snapshot),
            "shared": app.home.is_shared,
            "engine": app.engine,
            "user": caller.name,
            "manager": caller.is_manager,
        }
    )


@routes.post("/server/stop", status_code=202, dependencies=_SOCKET_ONLY)
async def stop_server(app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Running jobs go on, and the next server adopts them."""
    caller.require_manager("stop the server")
    app.stop()
    return JSONResponse({}, 202)


@routes.post("/server/reload")
async def reload_server(app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Read config.toml and the GPUs again."""
    caller.require_manager("reload the settings")
    await app.reload()
    return JSONResponse({"config": printable(str(app.home.config))})


@routes.get("/usage")
async def show_usage(app: AppStateDep, caller: CallerDep, period: PeriodDep) -> JSONResponse:
    """Hours by project and user. `entitled` and `used` are parts of the whole, as fair share sees them."""
    return JSONResponse(app.usage.report(period, caller))


@routes.get("/usage.csv", response_class=Response)
async def export_usage(app: AppStateDep, period: PeriodDep, readings: bool = False) -> Response:
    """The same rows, for a spreadsheet. `readings` adds the columns on used hours and energy."""
    columns = COLUMNS if readings else ALLOCATION_COLUMNS
    return Response(usage_csv(app.usage.rows(period), columns), media_type="text/csv")


@routes.get("/accounting")
async def list_attempts(
    app: AppStateDep,
    caller: CallerDep,
    job: Annotated[int | None, Query(ge=0, le=MAX_NUMBER)] = None,
    since: Annotated[float, Query(ge=0, le=MAX_NUMBER)] = 0,
    owner: str | None = None,
    name: str | None = None,
    after: Annotated[str | None, Query(pattern=r"^[0-9]{1,18}(\.[0-9]{1,18}){2}$")] = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> JSONResponse:
    """A record for each attempt that has ended. `after` takes the last page's `next`."""
    last = AttemptId(*map(int, after.split("."))) if after else None
    records = app.accounting.attempts(caller, limit, job, last, since, owner, name)
    following = "{job}.{task}.{attempt}".format_map(records[-1]) if len(records) == limit else None
    return JSONResponse({"records": records, "next": following})


@routes.get("/metrics")
async def show_metrics(app: AppStateDep) -> Response:
    registry = CollectorRegistry()
    registry.register(app.metrics)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


@routes.post("/tokens", status_code=201, dependencies=_SOCKET_ONLY)
async def create_token(body: NewToken, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    return JSONResponse(app.tokens.create(caller.name, body.name), 201)


@routes.get("/tokens", dependencies=_SOCKET_ONLY)
async def list_tokens(app: AppStateDep, caller: CallerDep) -> JSONResponse:
    return JSONResponse({"tokens": app.tokens.of_user(caller.name)})


@routes.delete("/tokens/{token}", dependencies=_SOCKET_ONLY)
async def revoke_token(token: Id, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    app.tokens.revoke(caller.name, token)
    return JSONResponse({})
