"""Finds the NVLinks and the InfiniBand or RoCE ports that were up earlier in this boot, and are down now."""

from collections.abc import Iterator

from gpuyard.common.text import listed
from gpuyard.hardware.inventory import Fault, Gpu, Inventory
from gpuyard.hardware.links import link_score, nvlink_widths, pcie_link
from gpuyard.hardware.rdma import RdmaPort
from gpuyard.hardware.vendors.nvidia.fabric import NVLINK, nvlinks_down
from gpuyard.health.record import Boot

NETWORK = "Network"
LINK_FAULTS = (NVLINK, NETWORK)

_ON_ONE_SWITCH = ("PIX", "PXB")


def remember_links(boot: Boot, inventory: Inventory) -> None:
    boot.ports = sorted({*boot.ports, *(port.name for port in inventory.rdma_ports if port.is_active)})
    for gpu, width in nvlink_widths(inventory.links).items():
        boot.nvlinks[gpu] = max(width, boot.nvlinks.get(gpu, 0))


def forget_links(gpu: Gpu, boot: Boot, inventory: Inventory) -> None:
    """Accept the GPU's links as they are now."""
    boot.nvlinks.pop(gpu.id, None)
    while down := {port.name for port in _ports_down(gpu, boot, inventory)}:
        boot.ports = [name for name in boot.ports if name not in down]


def link_faults(boot: Boot, inventory: Inventory) -> Iterator[tuple[str, Fault]]:
    """Yield each fault with its GPU's address."""
    widths = nvlink_widths(inventory.links)
    # The links to a GPU that is lost, or has MIG on, go down without any fault of its peers.
    has_all_peers = set(boot.nvlinks) <= {
        gpu.id for gpu in inventory.gpus if not (gpu.view.is_lost or gpu.view.partition_mode)
    }
    for gpu in inventory.gpus:
        width, most = widths[gpu.id], boot.nvlinks.get(gpu.id, 0)
        if width < most and has_all_peers and all(fault.kind != NVLINK for fault in gpu.view.faults):
            yield gpu.id, nvlinks_down(width, most)
        if down := _ports_down(gpu, boot, inventory):
            fix = "check the cable and the switch, or have `gpuyard gpu enable` forget the port"
            yield (
                gpu.id,
                Fault(NETWORK, f"its network port {listed(each.name for each in down)} is down; {fix}"),
            )


def _ports_down(gpu: Gpu, boot: Boot, inventory: Inventory) -> list[RdmaPort]:
    """List the ports nearest to the GPU, through which NCCL sends its traffic, if none of them is active."""
    ports = [port for port in inventory.rdma_ports if port.name in boot.ports and port.state]
    if all(port.is_active for port in ports):
        return []
    functions = {each.address: each for each in inventory.functions}
    scores = {}
    for port in ports:
        if gpu.id in functions and port.address in functions:
            link = pcie_link(functions[gpu.id], functions[port.address])
            # Many cards for ordinary Ethernet can do RoCE. Only one on the GPU's own switch is there for it.
            if port.is_infiniband or link in _ON_ONE_SWITCH:
                scores[port] = link_score(link)
    nearest = [port for port, score in scores.items() if score == max(scores.values())]
    return [] if any(port.is_active for port in nearest) else nearest
