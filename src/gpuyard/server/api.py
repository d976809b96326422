"""The routes under /v1."""

import asyncio
import base64
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import fastapi
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as StarletteError

from gpuyard import __version__
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.model.errors import GpuyardError, NotFoundError, StorageError
from gpuyard.model.jobs import ACTIVE_STATES, State
from gpuyard.model.spool import STREAMS, Spool
from gpuyard.model.text import printable
from gpuyard.server.schemas import Cancellation, NewJob, NewToken
from gpuyard.server.tokens import Tokens

_OUTPUT_POLL_S = 0.05
_MAX_NUMBER = 2**62


@dataclass
class Service:
    dispatcher: Dispatcher
    tokens: Tokens
    spool: Path
    snapshot: str | None
    stop: Callable[[], None]
    is_stopping: bool = False


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _user(request: Request) -> str:
    return str(request.state.user)


async def _on_socket(request: Request) -> None:
    if request.state.peer_uid is None:
        raise HTTPException(
            403, "a token does not allow this; do it on the server's machine, without GPUYARD_SERVER"
        )


Served = Annotated[Service, Depends(_service)]
User = Annotated[str, Depends(_user)]
Id = Annotated[int, fastapi.Path(ge=0, le=_MAX_NUMBER)]
Offset = Annotated[int, Query(ge=0, le=_MAX_NUMBER)]

routes = APIRouter(prefix="/v1")
socket_routes = APIRouter(prefix="/v1", dependencies=[Depends(_on_socket)])


@routes.get("/server")
async def describe_server(service: Served) -> JSONResponse:
    """`snapshot` names the capture that stands in for the machine, if one does."""
    snapshot = service.snapshot and printable(service.snapshot)
    slots = service.dispatcher.machine.slots
    return JSONResponse({"version": __version__, "pid": os.getpid(), "slots": slots, "snapshot": snapshot})


@routes.post("/jobs", status_code=201)
async def submit_job(
    body: NewJob,
    service: Served,
    user: User,
    idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
) -> JSONResponse:
    """Answers once the job is on disk. A key that was seen before gives the earlier job."""
    job = await service.dispatcher.submit(body.submission(user, idempotency_key))
    return JSONResponse(service.dispatcher.job(job), 201)


@routes.get("/jobs")
async def list_jobs(
    service: Served, finished_too: Annotated[bool, Query(alias="all")] = False
) -> JSONResponse:
    return JSONResponse({"jobs": service.dispatcher.jobs(finished_too)})


@routes.get("/jobs/{job}")
async def show_job(job: Id, service: Served) -> JSONResponse:
    return JSONResponse(service.dispatcher.job(job))


@routes.post("/jobs/{job}/cancel")
async def cancel_job(job: Id, service: Served, body: Cancellation | None = None) -> JSONResponse:
    """A pending job ends at once. A running one gets the signal, and SIGKILL after a grace period."""
    await service.dispatcher.cancel(job, (body or Cancellation()).signal)
    return JSONResponse(service.dispatcher.job(job))


@routes.get("/jobs/{job}/output")
async def read_output(
    job: Id,
    service: Served,
    stdout: Offset = 0,
    stderr: Offset = 0,
    state: State | None = None,
    wait: Annotated[float, Query(ge=0, le=60)] = 0,
) -> JSONResponse:
    """Output from the given offsets, in base64. Waits for some while the job stays in `state`."""
    deadline = time.monotonic() + wait
    offsets = {"stdout": stdout, "stderr": stderr}
    changed, view = service.dispatcher.next_change(job), service.dispatcher.job(job)
    while True:
        if service.is_stopping:
            raise HTTPException(503, "the server is stopping")
        # The state was read first: if it says ended, this is the last of the output.
        spool = Spool(service.spool, job, view["attempt"] or 0)
        if view["exit_status"] is not None and not spool.was_started():
            raise NotFoundError(
                f"the output of job {job} has been discarded; see keep_output_days in config.toml"
            )
        chunks = {stream: spool.read(stream, offsets[stream]) for stream in STREAMS}
        remaining = deadline - time.monotonic()
        if any(chunks.values()) or view["state"] != state or state not in ACTIVE_STATES or remaining <= 0:
            encoded = {stream: base64.b64encode(chunk).decode() for stream, chunk in chunks.items()}
            return JSONResponse({"job": view, **encoded})
        with suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), _OUTPUT_POLL_S if state == "running" else remaining)
            changed, view = service.dispatcher.next_change(job), service.dispatcher.job(job)


@socket_routes.post("/server/stop", status_code=202)
async def stop_server(service: Served) -> JSONResponse:
    """Running jobs go on, and the next server adopts them."""
    service.stop()
    return JSONResponse({}, 202)


@socket_routes.post("/tokens", status_code=201)
async def create_token(body: NewToken, service: Served, user: User) -> JSONResponse:
    return JSONResponse(service.tokens.create(user, body.name), 201)


@socket_routes.get("/tokens")
async def list_tokens(service: Served, user: User) -> JSONResponse:
    return JSONResponse({"tokens": service.tokens.of_user(user)})


@socket_routes.delete("/tokens/{token}")
async def revoke_token(token: Id, service: Served, user: User) -> JSONResponse:
    service.tokens.revoke(user, token)
    return JSONResponse({})


async def _error_response(_: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():
            status, message = (
                422,
                "; ".join(
                    ": ".join((*map(str, problem["loc"][1:2]), problem["msg"].removeprefix("Value error, ")))
                    for problem in error.errors()[:5]
                ),
            )
        case StarletteError():
            status, message = error.status_code, error.detail
        case NotFoundError():
            status, message = 404, str(error)
        case StorageError() | sqlite3.Error():
            status, message = 507, str(error)
        case _:
            status, message = 409, str(error)
    return JSONResponse({"error": printable(message)}, status)


def create_app(service: Service) -> FastAPI:
    # FastAPI's own pages load scripts from other sites.
    app = FastAPI(
        title="gpuyard", version=__version__, openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None
    )
    app.state.service = service
    app.include_router(routes)
    app.include_router(socket_routes)
    for kind in (RequestValidationError, StarletteError, GpuyardError, sqlite3.Error):
        app.add_exception_handler(kind, _error_response)
    return app
