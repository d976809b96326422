"""Decides which devices new pods may have, without touching the machine."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from gpuyard.agent.devices import Device, all_units, devices_of
from gpuyard.agent.kubelet import Holding, vendor_of
from gpuyard.agent.scanner import Reading
from gpuyard.hardware.inventory import Fault, Gpu
from gpuyard.health.monitor import HealthMonitor
from gpuyard.spec.agent import AgentSettings


@dataclass(frozen=True)
class Health:
    """The GPUs that the agent looks after, and the model and faults of each faulty one by address."""

    gpus: list[Gpu]
    faults: dict[str, tuple[str, tuple[Fault, ...]]]
    repair_events: Mapping[str, int] = field(default_factory=dict)


def poll_health(monitor: HealthMonitor, reading: Reading, settings: AgentSettings) -> Health:
    monitor.scan, monitor.xid_rules = reading.scan, (settings.ignored_xids, settings.fatal_xids)
    monitor.poll()
    left_out = {gpu.id for gpu in monitor.gpus if gpu.integrated and not settings.integrated}
    faults = {
        address: (monitor.record.boot.seen[address], faults)
        for address, faults in monitor.faults.items()
        if faults and address not in left_out
    }
    return Health(
        [gpu for gpu in monitor.gpus if gpu.id not in left_out], faults, monitor.record.repairs.totals
    )


@dataclass(frozen=True)
class Offer:
    """The node's state at one moment, as the kubelet, the API server and Prometheus are told of it."""

    settings: AgentSettings
    reading: Reading
    health: Health
    devices: list[Device]
    holdings: Mapping[str, list[Holding]]
    """The pods that hold each GPU, by its address."""
    other_plugins: Set[str]
    """The GPU resources and DRA drivers that other plugins serve on this node."""

    @property
    def available(self) -> list[Device]:
        return [device for device in self.devices if not device.withheld]

    def refusal(self, resource: str, device_id: str, holdings: Iterable[Holding]) -> str | None:
        """Return why a pod may not have the device, if so, given the kubelet's `holdings` right now."""
        device = {(each.resource, each.kubelet_id): each for each in self.devices}.get((resource, device_id))
        if device is None:
            return f"this node has no device {device_id} of {resource}"
        gpu = device.unit.gpu
        held = _held_under_another_name(self.devices, _by_gpu(self.health.gpus, holdings))
        reason = device.withheld or held.get(gpu.id)
        return f"{gpu.label} at {gpu.id} can't be had: {reason}" if reason else None


def decide(
    settings: AgentSettings,
    reading: Reading,
    health: Health,
    holdings: Iterable[Holding],
    other_plugins: Set[str],
) -> Offer:
    devices = devices_of(health.gpus, settings, reading.scan.inventory.device_nodes)
    by_gpu = _by_gpu(health.gpus, holdings)
    held = _held_under_another_name(devices, by_gpu)
    served = {
        vendor_of(name): f"another plugin serves {name} here; remove it, and gpuyard takes over"
        for name in sorted(other_plugins)
    }

    def reason(device: Device) -> str | None:
        gpu = device.unit.gpu
        # A device plugin can name device nodes itself. A DRA driver has only CDI.
        needs_cdi = settings.mode == "dra" or reading.cdi.is_needed
        without_cdi = reading.cdi.problems.get(device.unit.dra_name) if needs_cdi else None
        return device.withheld or served.get(gpu.vendor) or held.get(gpu.id) or without_cdi

    devices = [replace(each, withheld=reason(each)) for each in devices]
    return Offer(settings, reading, health, devices, by_gpu, other_plugins)


def _by_gpu(gpus: Sequence[Gpu], holdings: Iterable[Holding]) -> dict[str, list[Holding]]:
    """Group holdings by GPU. A pod may hold one by any id that the agent or a vendor's plugin gives it."""
    owners = {
        alias: gpu.id
        for gpu in gpus
        for unit in all_units(gpu)
        for alias in (unit.dra_name, unit.plugin_device_id)
    }
    indices = {str(index): gpu.id for gpu in gpus if gpu.vendor == "nvidia" for index in gpu.view.indices}
    by_gpu: dict[str, list[Holding]] = {}
    for holding in holdings:
        vendor = vendor_of(holding.resource.removesuffix(".shared"))
        # A network card or a VM's GPU may go by a PCI address too.
        if vendor or "gpuyard.io" in holding.resource or holding.resource.startswith("amd.com/"):
            # Shares of one GPU end in ::N, or in -N under Intel's plugin.
            unit_id = re.sub(r"^(card\d+)-\d+$", r"\1-0", holding.device_id.partition("::")[0])
            by_index = indices.get(unit_id.partition(":")[0]) if vendor == "nvidia" else None
            if address := owners.get(unit_id, by_index):
                by_gpu.setdefault(address, []).append(holding)
    return by_gpu


def _held_under_another_name(
    devices: Sequence[Device], by_gpu: Mapping[str, list[Holding]]
) -> dict[str, str]:
    """Find GPUs that a pod holds under an earlier name. Kubernetes would hand them out a second time."""
    current = {(device.resource, device.kubelet_id) for device in devices}
    return {
        address: f"{each.holder} still holds it as {each.resource}"
        for address, holdings in by_gpu.items()
        for each in holdings
        if (each.resource, each.device_id) not in current
    }
