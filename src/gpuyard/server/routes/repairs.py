"""Routes for the repair of GPUs."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from gpuyard.server.app_state import AppStateDep, CallerDep
from gpuyard.server.routes.schemas import Body

routes = APIRouter(prefix="/v1")


class RepairAction(Body):
    action: Literal["close_breaker"]


@routes.get("/repairs")
async def list_repairs(app: AppStateDep) -> JSONResponse:
    """The repairs that wait or are under way, the circuit breaker, and the GPUs that need service."""
    return JSONResponse(app.repair_queries.overview())


@routes.post("/repairs/actions")
async def act_on_repairs(body: RepairAction, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Close the circuit breaker, so that the waiting repairs go on."""
    await app.repairs.close_breaker(caller)
    return JSONResponse(app.repair_queries.overview())
