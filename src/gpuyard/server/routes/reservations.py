"""Routes for advance reservations."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import Field

from gpuyard.batch.admission.request import Label, Value
from gpuyard.server.app_state import AppStateDep, CallerDep, Id
from gpuyard.server.routes.schemas import Body

routes = APIRouter(prefix="/v1")


class Reservation(Body):
    nodes: list[Label] = Field(
        min_length=1, max_length=10_000, description="Names, patterns, ranges or @groups."
    )
    start: float | None = Field(default=None, ge=0, le=2**34, description="Seconds since 1970, or else now.")
    duration_s: float = Field(gt=0, le=2**30)
    users: list[Label] = Field(default=[], max_length=10_000, description="Whose jobs may still run there.")
    projects: list[Label] = Field(default=[], max_length=1000)
    reason: Value = ""


@routes.get("/reservations")
async def list_reservations(app: AppStateDep) -> JSONResponse:
    """Those that have not ended, the earliest first."""
    return JSONResponse({"reservations": app.nodes.reservations()})


@routes.post("/reservations")
async def reserve(body: Reservation, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """Keep nodes free for a time. Running jobs go on."""
    made = await app.window_service_for(caller).reserve(
        body.nodes, body.start, body.duration_s, body.users, body.projects, body.reason
    )
    return JSONResponse(made)


@routes.delete("/reservations/{reservation}")
async def end_reservation(reservation: Id, app: AppStateDep, caller: CallerDep) -> JSONResponse:
    """End a reservation now, whether or not it has begun."""
    return JSONResponse(await app.window_service_for(caller).end(reservation))
