"""The node's GPUs under the names and labels of NVIDIA's DCGM exporter, for dashboards that know those."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuyard.agent.devices import GpuUnit, all_units, is_mig
from gpuyard.agent.offer import Offer
from gpuyard.hardware.sampling.samples import GpuSample, Sensor
from gpuyard.health.monitor import HealthMonitor


class _Field(NamedTuple):
    meaning: str
    read: Callable[[GpuSample], float | None]
    of_instance: bool = False
    """A MIG instance has its own value. For any other field, it is given its GPU's."""


def _sensor(name: Sensor) -> Callable[[GpuSample], float | None]:
    return lambda sample: sample.sensors.get(name)


_FIELDS = {
    "GPU_UTIL": _Field("Percent of the time that it computes.", lambda each: each.load.busy_percent, True),
    "MEM_COPY_UTIL": _Field(
        "Percent of the time that its memory is busy.", _sensor("memory_busy_percent"), True
    ),
    "ENC_UTIL": _Field("Percent of the time that it encodes video.", _sensor("encoder_percent"), True),
    "DEC_UTIL": _Field("Percent of the time that it decodes video.", _sensor("decoder_percent"), True),
    "FB_USED": _Field("MiB of its memory in use.", lambda each: each.load.memory_used_mib, True),
    "FB_FREE": _Field("MiB of its memory that are free.", _sensor("memory_free_mib"), True),
    "FB_RESERVED": _Field("MiB of its memory that the driver keeps.", _sensor("memory_reserved_mib"), True),
    "GPU_TEMP": _Field("Its temperature in degrees Celsius.", lambda each: each.load.temperature_c),
    "MEMORY_TEMP": _Field("Its memory's temperature in degrees Celsius.", _sensor("memory_temperature_c")),
    "POWER_USAGE": _Field("The watts that it draws.", lambda each: each.load.power_w),
    "TOTAL_ENERGY_CONSUMPTION": _Field(
        "Millijoules since its driver was loaded.", lambda each: each.energy_j and each.energy_j * 1000
    ),
    "SM_CLOCK": _Field("Its processors' clock in MHz.", _sensor("compute_clock_mhz")),
    "MEM_CLOCK": _Field("Its memory's clock in MHz.", _sensor("memory_clock_mhz")),
    "PCIE_REPLAY_COUNTER": _Field("PCIe packets that it has sent again.", _sensor("pcie_replays")),
    "CORRECTABLE_REMAPPED_ROWS": _Field(
        "Rows remapped after correctable errors.", _sensor("correctable_remapped_rows")
    ),
    "UNCORRECTABLE_REMAPPED_ROWS": _Field(
        "Rows remapped after other errors.", _sensor("uncorrectable_remapped_rows")
    ),
    "ROW_REMAP_FAILURE": _Field("1 if a row could not be remapped.", _sensor("remap_failed")),
}


def _family(name: str, meaning: str) -> Metric:
    # The library would put `_total` after a counter's name, so DCGM's counters go out as gauges too.
    return Metric(f"DCGM_FI_DEV_{name}", meaning, "gauge")


class DcgmMetrics(Collector):
    def __init__(
        self,
        node: str,
        offer: Callable[[], Offer],
        samples: Callable[[], Mapping[str, GpuSample]],
        health: HealthMonitor,
    ) -> None:
        self._node, self._offer, self._samples, self._health = node, offer, samples, health

    def collect(self) -> Iterator[Metric]:
        offer, samples, xids = self._offer(), self._samples(), self._health.record.boot.xids
        if not offer.settings.dcgm_names:
            return
        families = {name: _family(name, field.meaning) for name, field in _FIELDS.items()}
        xid_family = _family("XID_ERRORS", "The number of the Xid that it is out of service for, or 0.")
        for position, gpu in enumerate(offer.health.gpus):
            whole, *instances = all_units(gpu)
            for unit in instances if instances and is_mig(gpu) else [whole]:
                own = f"{gpu.id}/{unit.partition.index}" if unit.partition else gpu.id
                for labels in self._labels(unit, position, offer):
                    for name, field in _FIELDS.items():
                        sample = samples.get(own if field.of_instance else gpu.id)
                        # A reading that the GPU does not give is left out, never zero.
                        if sample and (value := field.read(sample)) is not None:
                            families[name].add_sample(families[name].name, labels, value)
                    if gpu.vendor == "nvidia":
                        xid_family.add_sample(
                            xid_family.name, labels, xids[gpu.id].xid if gpu.id in xids else 0
                        )
        yield from (*families.values(), xid_family)

    def _labels(self, unit: GpuUnit, position: int, offer: Offer) -> Iterator[dict[str, str]]:
        """Yield a set of labels for each container that holds it."""
        gpu, address = unit.gpu, (unit.gpu.address or "").upper()
        labels = {
            "gpu": str(gpu.view.indices[0] if gpu.vendor == "nvidia" and gpu.view.indices else position),
            "UUID": gpu.view.uuid or "",
            "pci_bus_id": address and address.zfill(len("00000000:00:00.0")),
            "device": next(iter(gpu.view.device_nodes), "").rpartition("/")[2],
            "modelName": gpu.view.name or gpu.label,
            # The exporter has changed the label's case, and there are dashboards for each.
            "Hostname": self._node,
            "hostname": self._node,
        }
        holdings = offer.holdings.get(gpu.id, [])
        if part := unit.partition:
            labels |= {"GPU_I_PROFILE": part.profile or "", "GPU_I_ID": part.details.get("gpu_instance", "")}
            names = (unit.dra_name, unit.plugin_device_id)
            holdings = [each for each in holdings if each.device_id.partition("::")[0] in names]
        holders = sorted({(each.namespace, each.pod, each.container) for each in holdings if each.pod})
        for namespace, pod, container in holders:
            yield labels | {"namespace": namespace, "pod": pod, "container": container}
        if not holders:
            yield labels
