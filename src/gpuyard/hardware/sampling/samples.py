"""The types of a sample. Throughout, None means that a figure could not be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gpuyard.hardware.inventory import Gpu, GpuReading

Sensor = Literal[
    "memory_busy_percent",
    "encoder_percent",
    "decoder_percent",
    "memory_free_mib",
    "memory_reserved_mib",
    "memory_temperature_c",
    "compute_clock_mhz",
    "memory_clock_mhz",
    "pcie_replays",
    "correctable_remapped_rows",
    "uncorrectable_remapped_rows",
    "remap_failed",
]


class ProcessUse(NamedTuple):
    pid: int
    busy_percent: float | None
    memory_mib: float | None


@dataclass(frozen=True)
class GpuSample:
    """One reading of a GPU or a MIG instance."""

    load: GpuReading = field(default_factory=GpuReading)
    energy_j: float | None = None
    """The GPU's own count of the energy that it has used since its driver was loaded."""
    processes: Sequence[ProcessUse] = ()
    """It is empty also if the driver does not tell."""
    sensors: Mapping[Sensor, float] = field(default_factory=dict)


class Extras(NamedTuple):
    """What a sample is to have besides the load. Each costs further calls of the driver."""

    processes: bool = False
    sensors: bool = False


class VendorSampler(Protocol):
    def read(self, gpus: Sequence[Gpu], extras: Extras) -> dict[str, GpuSample]:
        """Return samples by GPU id, and by `ID/INDEX` for MIG instances. What gave none is left out."""

    def close(self) -> None:
        """Let go of the driver, until the next reading."""


class GpuUse(NamedTuple):
    """What one job or pod did with one of its GPUs."""

    id: str
    """The GPU's address, with `/INDEX` for a partition."""
    part: float
    """How much of the GPU or partition it holds."""
    busy_percent: float | None = None
    memory_mib: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    """The GPU's counter, if nobody else has a part of it."""


class HolderSample(NamedTuple):
    """What one job or pod did on one host."""

    time: float
    gpus: list[GpuUse]
    cpu_cores: float | None = None
    """The mean since its last sample."""
    memory_mib: float | None = None
