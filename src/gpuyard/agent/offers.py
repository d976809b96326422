"""Which GPUs a node offers to pods, and which device nodes go with each."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuyard.catalog.vendors import COMPUTE_DRIVERS, Vendor
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.links import Links
from gpuyard.kube.names import resource_name

# Nodes that every container with one of the vendor's GPUs gets, where they exist.
SHARED_NODES: dict[Vendor, tuple[str, ...]] = {
    "nvidia": ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"),
    "amd": ("kfd",),
    "intel": (),
}


@dataclass(frozen=True)
class Offer:
    """The GPUs of one resource, by the id that the kubelet knows them by."""

    gpus: dict[str, Gpu] = field(default_factory=dict)
    links: Links = field(default_factory=dict)


def withheld_because(gpu: Gpu, existing_nodes: frozenset[str] | None) -> str | None:
    """`existing_nodes` is None for a capture without dev/, whose GPUs are offered with no nodes."""
    if gpu.problem:
        return gpu.problem
    if gpu.driver not in COMPUTE_DRIVERS[gpu.vendor]:
        return "the capture does not show its driver"
    if existing_nodes is None:
        return None
    if not gpu.view.device_nodes:
        return "its driver gives it no device node"
    # Card nodes serve displays; computing needs only the others.
    needed = [node for node in gpu.view.device_nodes if not node.startswith("dri/card")]
    needed += SHARED_NODES["amd"] if gpu.vendor == "amd" else ()
    return next((f"/dev/{node} is missing" for node in needed if node not in existing_nodes), None)


def offers(gpus: Sequence[Gpu], links: Links) -> dict[str, Offer]:
    by_resource: dict[str, Offer] = {}
    for gpu in gpus:
        # The ids that the vendors' plugins use, so that the kubelet's record of who holds what carries over.
        if gpu.vendor == "intel":
            card = next((node for node in gpu.view.device_nodes if node.startswith("dri/card")), None)
            device_id = f"{card.removeprefix('dri/')}-0" if card else gpu.id
        else:
            device_id = (gpu.view.uuid if gpu.vendor == "nvidia" else None) or gpu.id
        by_resource.setdefault(resource_name(gpu), Offer(links=links)).gpus[device_id] = gpu
    return by_resource
