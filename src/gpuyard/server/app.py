"""The application: its routes under /v1, and how errors are answered."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as StarletteError

from gpuyard import __version__
from gpuyard.batch.events import StoppingError
from gpuyard.batch.runner import NotReadyError
from gpuyard.common.errors import FolderNeededError, ForbiddenError, GpuyardError, NotFoundError, StorageError
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.server.app_state import AppState
from gpuyard.server.dashboard import routes as dashboard
from gpuyard.server.routes import (
    cluster,
    commands,
    folders,
    jobs,
    nodes,
    repairs,
    reservations,
    slurm,
    stats,
    steps,
    streams,
    users,
)


def _describe(problem: Json) -> str:
    """A validation error, after its field. In a bulk submission that includes the job's place in the list."""
    location = problem["loc"][1:]
    depth = {"jobs": 3, "defaults": 2}.get(location[0], 1) if location else 0
    field, message = ".".join(map(str, location[:depth])), problem["msg"].removeprefix("Value error, ")
    return f"{field}: {message}" if field else str(message)


async def _error_response(_: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():
            status, message = 422, "; ".join(map(_describe, error.errors()[:5]))
        case StoppingError() | NotReadyError():
            status, message = 503, str(error)
        case StarletteError():
            status, message = error.status_code, error.detail
        case FolderNeededError():
            status, message = 428, str(error)
        case NotFoundError():
            status, message = 404, str(error)
        case ForbiddenError():
            status, message = 403, str(error)
        case StorageError() | OSError():
            status, message = 507, str(error)
        case _:
            status, message = 409, str(error)
    return JSONResponse({"error": printable(message)}, status)


def create_app(state: AppState) -> FastAPI:
    # FastAPI's own pages load scripts from other sites.
    app = FastAPI(
        title="gpuyard", version=__version__, openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None
    )
    app.state.shared = state
    for module in (
        jobs,
        streams,
        commands,
        steps,
        folders,
        nodes,
        repairs,
        reservations,
        slurm,
        stats,
        users,
        cluster,
    ):
        app.include_router(module.routes)
    app.add_api_route("/metrics", cluster.show_metrics, include_in_schema=False)
    dashboard.install(app)
    app.add_middleware(GZipMiddleware, minimum_size=4096, compresslevel=1)
    for kind in (RequestValidationError, StarletteError, GpuyardError, OSError):
        app.add_exception_handler(kind, _error_response)
    return app
