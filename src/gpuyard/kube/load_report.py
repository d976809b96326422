"""The report in which a node's agent tells the queue's server what its GPUs and pods do.

It travels as an annotation of a Lease beside the kubelets' own. So it needs no network path from the nodes to
the server, it wakes none of those who watch nodes, and no tenant of the cluster can forge it.
"""

from contextlib import suppress
from typing import Literal

from lightkube import ApiError, Client
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference
from lightkube.resources.coordination_v1 import Lease
from pydantic import BaseModel, ConfigDict, Field

from gpuyard.common.sample_times import QUICK_S
from gpuyard.hardware.sampling.samples import HolderSample
from gpuyard.jobs.types import WHOLE
from gpuyard.kube.client import explained

NAMESPACE = "kube-node-lease"
NAME_PREFIX = "gpuyard."
KEY = "gpuyard.io/load"
"""The label that selects the Leases, and the annotation that holds the report."""
SAMPLE_ANNOTATION = "gpuyard.io/sample-s"
"""On a pod: how often it is to be sampled."""
FRACTION_ANNOTATION = "gpuyard.io/gpu-fraction"
"""On a pod: how much of its GPU it has, where Kubernetes does not know."""
QUIET_REPORT_S = 60
"""How often a node reports while it has no pod to sample."""


class HostLoad(BaseModel):
    load: float
    used_memory_bytes: int
    swap_bytes: int
    used_swap_bytes: int


class LoadReport(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1] = 1
    time: float
    interval_s: float = Field(ge=0.01)
    host: HostLoad
    gpus: dict[str, tuple[float | None, float | None]]
    """How busy each GPU is, and its used MiB, by address."""
    pods: dict[str, list[HolderSample]]
    """The samples since the last report, by `NAMESPACE/NAME`."""


def sampling_annotations(sample_s: float, share: int) -> dict[str, str]:
    """What one of the queue's pods tells its node's agent."""
    if share == WHOLE:
        return {SAMPLE_ANNOTATION: f"{sample_s:g}"}
    return {SAMPLE_ANNOTATION: f"{min(sample_s, QUICK_S):g}", FRACTION_ANNOTATION: f"{share / WHOLE:g}"}


def lease_of(node: str, node_uid: str, report: LoadReport) -> Lease:
    # It goes when its node does.
    owner = OwnerReference(apiVersion="v1", kind="Node", name=node, uid=node_uid)
    return Lease(
        metadata=ObjectMeta(
            name=NAME_PREFIX + node,
            namespace=NAMESPACE,
            labels={KEY: "true"},
            annotations={KEY: report.model_dump_json()},
            ownerReferences=[owner],
        )
    )


def send_report(client: Client, node: str, node_uid: str, report: LoadReport) -> None:
    with explained(
        "report the node's load", f"the agent needs `create` and `patch` on leases in {NAMESPACE}"
    ):
        client.apply(lease_of(node, node_uid, report), field_manager="gpuyard-agent", force=True)


def withdraw_report(client: Client, node: str) -> None:
    # Without the rights for it, the agent has made none.
    with explained("remove the node's load", ""), suppress(ApiError):
        client.delete(Lease, NAME_PREFIX + node, namespace=NAMESPACE)
