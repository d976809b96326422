"""Routes for a working folder that a cluster does not share: its way to the job, and the files' way back."""

import base64
import json
from typing import Annotated

from fastapi import APIRouter, Path, Query
from fastapi.responses import JSONResponse, Response
from pydantic import Base64Bytes, Field

from gpuyard.jobs.folders import KEY_PATTERN
from gpuyard.jobs.types import AttemptId
from gpuyard.server.app_state import MAX_NUMBER, AppStateDep, CallerDep, Id
from gpuyard.server.routes.schemas import Body

routes = APIRouter(prefix="/v1")

Key = Annotated[str, Path(pattern=f"^{KEY_PATTERN}$")]
Number = Annotated[int, Field(ge=0, le=MAX_NUMBER)]


class ArchivePart(Body):
    upload: str = Field(pattern="^[0-9a-f]{16}$", description="Random, and the same for each part.")
    offset: Number
    data: Base64Bytes = b""
    end: bool = False


@routes.get("/folders")
async def show_folder_rules(app: AppStateDep) -> JSONResponse:
    """The largest folder that travels with a job, and the folders that need not."""
    return JSONResponse(app.folders.rules())


@routes.get("/folders/{key}")
async def find_folder(key: Key, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Whether the server has the caller's archive with this key."""
    return JSONResponse({"stored": app.folders.has_archive(caller, key)})


@routes.post("/folders/{key}")
async def send_folder(key: Key, body: ArchivePart, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """A part of a folder's tar archive. A job then names it in `folder_key`."""
    await app.folders.add_to_archive(caller, key, body.upload, body.offset, body.data, body.end)
    return JSONResponse({})


@routes.get("/deliveries")
async def list_deliveries(
    app: AppStateDep, caller: CallerDep, job: Annotated[int | None, Query(ge=0, le=MAX_NUMBER)] = None
) -> Response:
    """The files that wait on the server, for each attempt of the caller's ended tasks."""
    deliveries = await app.folders.waiting(caller, [] if job is None else [job])
    # Paths can hold bytes that are not UTF-8.
    return Response(json.dumps({"deliveries": deliveries}), media_type="application/json")


@routes.get("/deliveries/{job}/{task}/{attempt}/{name}")
async def read_delivery(
    job: Id,
    task: Id,
    attempt: Id,
    name: str,
    app: AppStateDep,
    caller: CallerDep,
    offset: Annotated[int, Query(ge=0, le=MAX_NUMBER)] = 0,
) -> JSONResponse:
    """A part of one of a delivery's `archives` or `outputs`, in base64. It is empty at the end."""
    data = app.folders.read(caller, AttemptId(job, task, attempt), name, offset)
    return JSONResponse({"data": base64.b64encode(data).decode()})


@routes.delete("/deliveries/{job}/{task}/{attempt}")
async def close_delivery(job: Id, task: Id, attempt: Id, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """The caller has stored these files, so the server may delete them."""
    await app.folders.mark_delivered(caller, AttemptId(job, task, attempt))
    return JSONResponse({})
