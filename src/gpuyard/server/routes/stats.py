"""Routes for what jobs do with their GPUs."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse

from gpuyard.server.app_state import MAX_NUMBER, AppStateDep, CallerDep, Id

routes = APIRouter(prefix="/v1")

Number = Annotated[int | None, Query(ge=0, le=MAX_NUMBER)]


@routes.get("/jobs/{job}/stats")
async def show_stats(
    job: Id, app: AppStateDep, caller: CallerDep, task: Number = None, attempt: Number = None
) -> JSONResponse:
    """What a run has used; by default the latest of the first task that runs. Unknown figures are null."""
    return JSONResponse(app.stats.stats(caller, job, task, attempt))


@routes.get("/gpu-holders")
async def list_gpu_holders(node: str, app: AppStateDep) -> JSONResponse:
    """The job that holds each of a node's GPUs, or each part of one."""
    return JSONResponse({"holders": app.stats.holders(node)})
