"""Works out how much of each GPU each pod holds."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.agent.devices import GpuUnit, all_units, is_mig
from gpuyard.agent.kubelet import Holding
from gpuyard.hardware.inventory import Gpu


def parts_held(
    gpus: Sequence[Gpu], holdings: Iterable[Holding], shares: int, fractions: Mapping[str, float]
) -> dict[str, dict[str, float]]:
    """Return each pod's part, by the id under which a GPU or a MIG instance is sampled.

    `shares` is the agent's setting, and `fractions` are what the queue's pods say of themselves.
    """
    units = {
        alias: unit
        for gpu in gpus
        for unit in all_units(gpu)
        for alias in (unit.dra_name, unit.plugin_device_id)
    }
    held: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in holdings:
        if each.pod and (unit := units.get(each.device_id.partition("::")[0])):
            held[unit.dra_name][f"{each.namespace}/{each.pod}"].add(each.device_id)
    parts: dict[str, dict[str, float]] = {}
    for name, pods in held.items():
        sampled_as, size = _sampled_as(units[name])
        count = sum(map(len, pods.values()))
        if any("::" in device for devices in pods.values() for device in devices):
            count = max(count, shares, 2)
        own = parts.setdefault(sampled_as, {})
        for pod, devices in pods.items():
            own[pod] = round(own.get(pod, 0) + size * fractions.get(pod, len(devices) / count), 4)
    return parts


def _sampled_as(unit: GpuUnit) -> tuple[str, float]:
    """AMD's driver has one load for all of a GPU's partitions, so each counts as a share of that GPU."""
    gpu = unit.gpu
    if not unit.partition:
        return gpu.id, 1
    return (f"{gpu.id}/{unit.partition.index}", 1) if is_mig(gpu) else (gpu.id, 1 / len(gpu.view.partitions))
