"""The types that describe a machine's GPUs. Throughout, None means that a fact could not be read."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from gpuyard.catalog.kinds import Kind
from gpuyard.catalog.matching import matches
from gpuyard.catalog.vendors import VENDOR_IDS, VENDOR_NAMES, Vendor
from gpuyard.hardware.links import Links
from gpuyard.hardware.pci import PciFunction
from gpuyard.hardware.rdma import RdmaPort

JSON_VERSION = 1
MAX_GPUS = 256
LOST = "Lost"
"""The kind of fault of a GPU that has gone, or does not answer."""


@dataclass(frozen=True)
class Partition:
    """A MIG instance or an AMD compute partition."""

    index: int
    profile: str | None
    memory_mib: int | None
    compute_units: int | None
    uuid: str | None = None
    device_nodes: tuple[str, ...] = ()
    """The nodes that it needs, its own and its GPU's, relative to /dev."""
    details: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Facts that only one vendor has."""

    def to_json(self) -> dict[str, object]:
        return {
            key: getattr(self, key) for key in ("index", "profile", "memory_mib", "compute_units", "uuid")
        }


@dataclass(frozen=True)
class GpuReading:
    """How hard a GPU worked at the moment of the scan."""

    busy_percent: float | None = None
    memory_used_mib: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None


@dataclass(frozen=True)
class Fault:
    """A reason to give a GPU no new work."""

    kind: str
    """One word, which is also the reason in a Kubernetes node condition."""
    text: str
    is_fatal: bool = False
    """The work that runs on it can't go on."""


DEAD = Fault(
    LOST,
    "it does not answer on the PCI bus; power the host off and on, and check its power cables",
    is_fatal=True,
)


@dataclass(frozen=True)
class DriverView:
    """What the vendor's driver says of one GPU."""

    version: str | None = None
    device_id: str | None = None
    subsystem_id: str | None = None
    name: str | None = None
    architecture: str | None = None
    compute_capability: str | None = None
    memory_mib: int | None = None
    uuid: str | None = None
    numa_node: int | None = None
    link_generation: int | None = None
    link_width: int | None = None
    partition_mode: str | None = None
    partitions: tuple[Partition, ...] = ()
    indices: tuple[int, ...] = ()
    """Its numbers in the vendor's visibility variable: several if AMD partitions divide it."""
    device_nodes: tuple[str, ...] = ()
    """Its own nodes, relative to /dev."""
    problem: str | None = None
    details: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Facts that only one vendor has."""
    faults: tuple[Fault, ...] = ()
    """The faults that show in its counters and states."""
    is_hidden: bool = False
    """Whether it seems lost only because this container has not been given it."""
    load: GpuReading = field(default=GpuReading(), compare=False)

    @property
    def is_lost(self) -> bool:
        return any(fault.kind == LOST for fault in self.faults)


@dataclass
class DriverReport:
    """What one vendor's driver says of the machine. Views and links are keyed by GPU id."""

    views: dict[str, DriverView] = field(default_factory=dict)
    links: Links = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Gpu:
    """One physical GPU, with all that the PCI listing, the catalog and the driver say of it."""

    id: str
    """The address, or `GPU0` and so on where a link matrix is all that there is."""
    address: str | None
    vendor: Vendor
    device_id: str | None
    pci_class: str | None
    model: str | None
    names: tuple[str, ...]
    architecture: str | None
    family: str | None
    compute_capability: str | None
    memory_mib: int | None
    integrated: bool
    is_virtual_function: bool
    driver: str | None
    numa_node: int | None
    iommu_group: int | None
    virtual_functions: tuple[str, ...]
    total_vfs: int | None
    pcie_generation: int | None
    pcie_width: int | None
    view: DriverView
    problem: str | None
    """Why it can't be given to a job or a pod; None if it can."""
    faults: tuple[Fault, ...] = ()
    """Its faults from every source, as set by the health monitor. With any, no part of it gets work."""

    @property
    def label(self) -> str:
        """Its model or, if that is unknown, its vendor and device id."""
        return self.model or f"{VENDOR_NAMES[self.vendor]}-{self.device_id or 'GPU'}"

    @property
    def kind(self) -> Kind:
        device_ids = (self.device_id,) if self.device_id else ()
        return Kind(self.vendor, self.label, device_ids, self.architecture, self.compute_capability)

    def is_model(self, query: str) -> bool:
        """Whether a model name as people type it, or PCI ids such as `10de:20b0`, describe this GPU."""
        if re.fullmatch(r"[0-9a-fA-F]{4}:[0-9a-fA-F]{4}", query):
            return query.lower() == f"{VENDOR_IDS[self.vendor]}:{self.device_id}"
        return matches(query, (self.label, *self.names), self.memory_mib)

    def to_json(self) -> dict[str, object]:
        return {
            "id": self.id,
            "address": self.address,
            "vendor": self.vendor,
            "device_id": self.device_id,
            "model": self.model,
            "name": self.names[0] if self.names else None,
            "architecture": self.architecture,
            "compute_capability": self.compute_capability,
            "memory_mib": self.memory_mib,
            "uuid": self.view.uuid,
            "integrated": self.integrated,
            "driver": self.driver,
            "driver_version": self.view.version,
            "numa_node": self.numa_node,
            "iommu_group": self.iommu_group,
            "pcie_generation": self.pcie_generation,
            "pcie_width": self.pcie_width,
            "virtual_functions": list(self.virtual_functions),
            "total_virtual_functions": self.total_vfs,
            "partition_mode": self.view.partition_mode,
            "partitions": [partition.to_json() for partition in self.view.partitions],
            "problem": self.problem,
        }


@dataclass(frozen=True)
class Accelerator:
    """A device that computes but is not an NVIDIA, AMD or Intel GPU."""

    address: str
    vendor_id: str | None
    device_id: str | None
    name: str | None
    driver: str | None


@dataclass(frozen=True)
class Inventory:
    """Everything that a scan has found in one machine."""

    gpus: tuple[Gpu, ...]
    links: Links
    accelerators: tuple[Accelerator, ...]
    notes: tuple[str, ...]
    """What the source leaves open, each with the command that would show it."""
    functions: tuple[PciFunction, ...]
    machine: str | None
    """The maker's name for the machine's type."""
    device_nodes: frozenset[str] | None
    """The GPU nodes that exist under /dev; None if the source has no dev/."""
    rdma_ports: tuple[RdmaPort, ...] = ()

    def link(self, first: Gpu, second: Gpu) -> str | None:
        return self.links.get(frozenset((first.id, second.id)))

    def to_json(self) -> dict[str, object]:
        return {
            "version": JSON_VERSION,
            "gpus": [gpu.to_json() for gpu in self.gpus],
            "links": [
                {"between": [first.id, second.id], "type": link}
                for position, first in enumerate(self.gpus)
                for second in self.gpus[position + 1 :]
                if (link := self.link(first, second))
            ],
            "accelerators": [asdict(accelerator) for accelerator in self.accelerators],
            "notes": list(self.notes),
        }
