"""An attempt's record: the sums, peaks and curves that its samples come to, and their stored form."""

import json
from dataclasses import dataclass, field

from gpuyard.batch.stats.curve import Curve
from gpuyard.batch.stats.totals import GpuTotals
from gpuyard.common.errors import StorageError
from gpuyard.common.json_types import Json
from gpuyard.hardware.sampling.samples import GpuUse, HolderSample

FORMAT_VERSION = 1


def longest_span_s(interval_s: float) -> float:
    """The most time that one sample stands for. If samples are further apart, there is a gap."""
    return 3 * interval_s + 1


@dataclass(slots=True, eq=False)
class GpuRecord:
    id: str
    card: str
    """The scheduler's name for it, which under a device plugin is only a number."""
    share: float
    model: str | None
    pci_ids: str | None
    mig: str | None
    memory_mib: int | None
    measured_s: float = 0
    busy_s: float = 0
    peak_busy_percent: float | None = None
    peak_memory_mib: float | None = None
    powered_s: float = 0
    energy_j: float | None = None
    last: GpuUse | None = None
    curves: dict[str, Curve] = field(default_factory=dict)

    def add(self, use: GpuUse, begin_s: float, end_s: float, since_last_s: float, totals: GpuTotals) -> None:
        seconds, curves = end_s - begin_s, self.curves
        if (busy := use.busy_percent) is not None:
            self.measured_s += seconds
            self.busy_s += seconds * busy / 100
            self.peak_busy_percent = max(busy, self.peak_busy_percent or 0)
            totals.measured_s += seconds * self.share
            totals.busy_s += seconds * min(busy / 100, self.share)
            curves["busy_percent"].add(begin_s, end_s, busy)
        if use.memory_mib is not None:
            self.peak_memory_mib = max(use.memory_mib, self.peak_memory_mib or 0)
            curves["memory_mib"].add(begin_s, end_s, use.memory_mib)
        power_w, counted_j = use.power_w, self.last and self.last.energy_j
        # The counter misses nothing between samples, or while no server ran. A new driver starts it anew.
        if counted_j and use.energy_j and use.energy_j > counted_j:
            power_w, seconds = (use.energy_j - counted_j) / since_last_s, since_last_s
        if power_w is not None:
            self.powered_s += seconds
            self.energy_j = (self.energy_j or 0) + power_w * seconds
            totals.energy_j = (totals.energy_j or 0) + power_w * seconds
            curves["power_w"].add(begin_s, end_s, power_w)
        self.last = use


@dataclass(slots=True)
class HostRecord:
    interval_s: float
    until_s: float = 0
    """The time of the last sample, from the attempt's start."""
    cpu_s: float | None = None
    peak_memory_mib: float | None = None
    idle_s: float = 0
    """For how long every sample has shown all of its GPUs here unused."""
    gpus: dict[str, GpuRecord] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)

    def add(
        self, sample: HolderSample, start: float, interval_s: float, idle_below: float, totals: GpuTotals
    ) -> None:
        """Take a sample, into `totals` too. It is later than the last, and its GPUs are in `gpus`."""
        end_s = sample.time - start
        since_last_s = end_s - self.until_s
        if not self.until_s:
            # A pod may have taken long to start.
            begin_s = max(0, end_s - 2 * interval_s)
        elif since_last_s > longest_span_s(max(interval_s, self.interval_s)):
            begin_s, self.idle_s = end_s - interval_s, 0
        else:
            begin_s = self.until_s
        self.until_s, self.interval_s = end_s, interval_s
        totals.first_at, totals.last_at = min(totals.first_at, start + begin_s), sample.time
        is_idle = 0 < len(sample.gpus) == len(self.gpus)
        for use in sample.gpus:
            self.gpus[use.id].add(use, begin_s, end_s, since_last_s, totals)
            is_idle &= use.busy_percent is not None and use.busy_percent < idle_below
        if len(sample.gpus) < len(self.gpus):
            # The next reading of a missing GPU's counter would be taken for that of one interval.
            for missing in self.gpus.keys() - {use.id for use in sample.gpus}:
                self.gpus[missing].last = None
        self.idle_s = self.idle_s + end_s - begin_s if is_idle else 0
        if sample.cpu_cores is not None:
            self.cpu_s = (self.cpu_s or 0) + sample.cpu_cores * (end_s - begin_s)
            self.curves["cpu_cores"].add(begin_s, end_s, sample.cpu_cores)
        if sample.memory_mib is not None:
            self.peak_memory_mib = max(sample.memory_mib, self.peak_memory_mib or 0)
            self.curves["memory_mib"].add(begin_s, end_s, sample.memory_mib)

    def extend_to(self, start: float, ended_at: float) -> GpuTotals:
        """Let the GPUs' last sample stand for the rest of the attempt, unless that is too long."""
        begin_s, end_s = self.until_s, ended_at - start
        totals = GpuTotals(min(start + begin_s, ended_at), ended_at)
        if 0 < end_s - begin_s <= longest_span_s(self.interval_s):
            self.until_s = end_s
            for gpu in self.gpus.values():
                if gpu.last:
                    gpu.add(gpu.last, begin_s, end_s, end_s - begin_s, totals)
        return totals


def gpu_curves(step_s: float) -> dict[str, Curve]:
    return {
        "busy_percent": Curve(step_s),
        "memory_mib": Curve(step_s, is_peak=True),
        "power_w": Curve(step_s),
    }


def host_curves(step_s: float) -> dict[str, Curve]:
    return {"cpu_cores": Curve(step_s), "memory_mib": Curve(step_s, is_peak=True)}


@dataclass(slots=True)
class AttemptRecord:
    hosts: dict[str, HostRecord] = field(default_factory=dict)
    warned_at_idle_s: float | None = None
    """How long its GPUs had been idle when its owner was warned."""

    def encode(self) -> str:
        hosts = {
            name: _encoded(host) | {"gpus": [*map(_encoded, host.gpus.values())]}
            for name, host in self.hosts.items()
        }
        stored = {"warned_at_idle_s": self.warned_at_idle_s, "hosts": hosts}
        return json.dumps({"version": FORMAT_VERSION, **stored}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "AttemptRecord":
        stored = json.loads(text)
        if stored["version"] > FORMAT_VERSION:
            raise StorageError("a newer gpuyard has stored this job's figures; upgrade gpuyard")
        record = cls(warned_at_idle_s=stored["warned_at_idle_s"])
        for name, host in stored["hosts"].items():
            gpus = {}
            for gpu in host["gpus"]:
                last = gpu["last"] and GpuUse(*gpu["last"])
                gpus[gpu["id"]] = GpuRecord(**gpu | {"last": last, "curves": _restored(gpu_curves(1), gpu)})
            record.hosts[name] = HostRecord(
                **host | {"gpus": gpus, "curves": _restored(host_curves(1), host)}
            )
        return record


def _encoded(record: GpuRecord | HostRecord) -> Json:
    values = {name: getattr(record, name) for name in record.__dataclass_fields__}
    return values | {"curves": {name: curve.encode() for name, curve in record.curves.items()}}


def _restored(curves: dict[str, Curve], stored: Json) -> dict[str, Curve]:
    for name, curve in curves.items():
        curve.restore(stored["curves"][name])
    return curves
