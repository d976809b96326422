"""Samples GPUs whose driver shows their load in sysfs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.sampling.samples import Extras, GpuSample, ProcessUse, Sensor
from gpuyard.hardware.snapshot.tree import FileTree
from gpuyard.hardware.sysfs import Gauges, read_load

ProcessReader = Callable[[FileTree], Mapping[str, Sequence[ProcessUse]]]
"""Gives the processes on each GPU, by its address."""

_SENSORS: dict[Sensor, tuple[str, int]] = {
    "memory_busy_percent": ("mem_busy_percent", 1),
    "memory_temperature_c": ("hwmon/temp3_input", 1000),
    "compute_clock_mhz": ("hwmon/freq1_input", 1_000_000),
    "memory_clock_mhz": ("hwmon/freq2_input", 1_000_000),
    "pcie_replays": ("pcie_replay_count", 1),
}


class SysfsSampler:
    def __init__(self, tree: FileTree, _root: Path | None, processes: ProcessReader = lambda _: {}) -> None:
        self._tree, self._processes = tree, processes

    def read(self, gpus: Sequence[Gpu], extras: Extras) -> dict[str, GpuSample]:
        processes, samples = self._processes(self._tree) if extras.processes else {}, {}
        for gpu in gpus:
            gauges = Gauges(self._tree, gpu.id)
            load = read_load(gauges)
            sensors = {
                name: gauges.read(file, per=per) for name, (file, per) in _SENSORS.items() if extras.sensors
            }
            if extras.sensors and gpu.memory_mib and load.memory_used_mib is not None:
                sensors["memory_free_mib"] = max(0, gpu.memory_mib - load.memory_used_mib)
            samples[gpu.id] = GpuSample(
                load,
                gauges.read("hwmon/energy1_input", per=1_000_000),
                processes.get(gpu.id, ()),
                {name: value for name, value in sensors.items() if value is not None},
            )
        return samples

    def close(self) -> None:
        pass
