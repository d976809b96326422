"""Routes for nodes and queues: their state, and taking them out of service."""

from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse
from pydantic import Field, model_validator

from gpuyard.batch.admission.request import Label, Labels, Value
from gpuyard.server.app_state import AppStateDep, NodeServiceDep, ServiceDep, Wait
from gpuyard.server.routes.schemas import Body

routes = APIRouter(prefix="/v1")


class NodeAction(Body):
    action: Literal["drain", "resume"]
    nodes: list[Label] = Field(
        min_length=1, max_length=10_000, description="Names, patterns, ranges or @groups."
    )
    gpu: Label | None = Field(default=None, description="The id of one GPU or MIG instance on those nodes.")
    reason: Value = ""
    reboot: bool = Field(default=False, description="Reboot each node once it is empty, and then resume it.")

    @model_validator(mode="after")
    def _has_reason(self) -> Self:
        if self.action == "drain" and not self.reason.strip():
            raise ValueError("a drain needs a reason, which users see while their jobs wait")
        if self.reboot and (self.action != "drain" or self.gpu):
            raise ValueError("a reboot goes with the drain of a whole node")
        return self


class QueueAction(Body):
    queues: Labels = Field(description="Each is a queue, a node, or queue@node.")
    disabled: bool


@routes.get("/cluster")
async def describe_cluster(app: AppStateDep) -> JSONResponse:
    """The nodes with what is free on them, the queues, and the settings."""
    return JSONResponse(app.nodes.cluster())


@routes.get("/nodes")
async def list_nodes(app: AppStateDep) -> JSONResponse:
    """Each node's state, and who last drained or resumed it."""
    return JSONResponse({"nodes": app.nodes.nodes()})


@routes.get("/nodes/{node}")
async def show_node(node: str, app: AppStateDep, wait: Wait = 0, gpu: str | None = None) -> JSONResponse:
    """One node with its history. Waits up to `wait` seconds until no task runs on it, or on its `gpu`."""
    status = await app.nodes.wait_until_empty(node, wait, gpu)
    return JSONResponse({**status, "history": app.nodes.history(node)})


@routes.post("/nodes/actions")
async def act_on_nodes(body: NodeAction, app: AppStateDep, service: NodeServiceDep) -> JSONResponse:
    """Drain or resume nodes, or one GPU on each. Running jobs go on."""
    results = await service.set_node_state(
        body.nodes, body.action == "resume", body.reason, body.gpu, body.reboot
    )
    return JSONResponse(
        {"nodes": [{**app.nodes.status(each["node"]), "changed": each["changed"]} for each in results]}
    )


@routes.post("/queues/actions")
async def act_on_queues(body: QueueAction, service: NodeServiceDep) -> JSONResponse:
    """Stop or resume new starts in queues. Running jobs go on."""
    results = await service.set_queue_state(body.queues, not body.disabled)
    return JSONResponse({"user": service.caller.name, "results": results})


@routes.get("/queues/hosts")
async def match_hosts(
    service: ServiceDep, resources: Annotated[str, Query(description="A list, as for `qsub -l`.")]
) -> JSONResponse:
    """For each queue, the hosts that have these resources, whether or not they are free."""
    return JSONResponse({"queues": service.hosts_with(resources)})
