"""The check of InfiniBand and RoCE, which jobs over several hosts depend on."""

from collections.abc import Iterator

from gpuyard.common.text import counted, listed
from gpuyard.hardware.rdma import RdmaPort
from gpuyard.hosts.doctor.driver_checks import APPLY
from gpuyard.hosts.doctor.findings import Finding, broken, ok, unknown, unused, warning
from gpuyard.hosts.plan import rdma
from gpuyard.hosts.survey.facts import Facts


def check_network(facts: Facts) -> Iterator[Finding]:
    ports = rdma.rdma_ports(facts)
    if not ports and not rdma.rdma_cards(facts):
        yield (
            unused("there is no InfiniBand or RoCE card")
            if facts.inventory.functions
            else unknown("the PCI devices")
        )
        return
    yield from _check_ports(facts, ports)
    if not facts.is_surveyed:
        yield unknown("the RDMA modules and limits")
        return
    if unloaded := [name for name in rdma.rdma_modules(facts) if not facts.has_module(name)]:
        yield warning(f"RDMA lacks the {'modules' if unloaded[1:] else 'module'} {listed(unloaded)}", APPLY)
    if runtime := rdma.limited_runtime(facts):
        yield warning(
            f"{runtime['name']} lets containers lock only {runtime['memlock']} bytes, too few for RDMA", APPLY
        )
    if facts.loaded_nvidia and not (rdma.has_dma_buf(facts) or facts.has_module(rdma.PEER_MEMORY)):
        fix = APPLY if facts.has_program("ofed_info") else rdma.GPUDIRECT_FIX
        yield warning("GPUDirect RDMA is off, so traffic between hosts is copied through main memory", fix)


def _check_ports(facts: Facts, ports: list[RdmaPort]) -> Iterator[Finding]:
    if not ports:
        yield unknown("the ports")
        return
    active = [port for port in ports if port.is_active]
    if waiting := [port.name for port in ports if port.state in ("INIT", "ARMED") and port.has_signal]:
        yield broken(
            f"no subnet manager has taken up {listed(waiting)}", "start one on a switch, or opensm on a host"
        )
    if down := [port for port in ports if port.state == "DOWN"]:
        # A spare port often has no cable, so it is a fault only if no InfiniBand port works.
        is_cut_off = any(port.is_infiniband for port in down) and not any(
            each.is_infiniband for each in active
        )
        yield (broken if is_cut_off else warning)(
            f"there is no link on {listed(port.name for port in down)}",
            "check the cable and the switch, unless the port is a spare",
        )
    models = {each.address: each.device_id for each in facts.inventory.functions}
    for port in active:
        kind = (models.get(port.address or ""), port.is_infiniband)
        like = (each for each in active if (models.get(each.address or ""), each.is_infiniband) == kind)
        best = max(each.rate_gbps or 0 for each in like)
        if port.rate_gbps and port.rate_gbps < best:
            yield warning(
                f"{port.name} runs at {port.rate_gbps:g} Gb/s, and like ports at {best:g}",
                "check its cable, and the switch's port",
            )
    yield ok(f"{len(active)} of {counted(len(ports), 'port')} active")
