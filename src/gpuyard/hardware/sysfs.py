"""Reads PCI functions, DRM nodes and sensors from a snapshot's sys/."""

import posixpath
import re

from gpuyard.hardware.inventory import GpuReading
from gpuyard.hardware.numbers import decimal, hexadecimal, measure
from gpuyard.hardware.pci import PciFunction, link_generation, parse_address
from gpuyard.hardware.snapshot.collect import DRM_NODES, PCI_DEVICES, Snapshot
from gpuyard.hardware.snapshot.tree import FileTree

_DRM_NODE = re.compile(r"(card|renderD)[0-9]+")


def read_functions(snapshot: Snapshot) -> list[PciFunction]:
    devices = snapshot.resolve(PCI_DEVICES)
    return [
        _read_function(snapshot, address, snapshot.resolve(name, devices))
        for name in snapshot.names(PCI_DEVICES)
        if (address := parse_address(name))
    ]


def _read_function(snapshot: Snapshot, address: str, folder: str) -> PciFunction:
    def attribute(name: str) -> str:
        return snapshot.text(name, folder) or ""

    def hex_id(name: str, shift: int = 0) -> str | None:
        number = hexadecimal(attribute(name))
        return None if number is None else f"{number >> shift:04x}"

    uevent_driver = re.search(r"^DRIVER=(\S+)", attribute("uevent"), re.MULTILINE)
    return PciFunction(
        address=address,
        vendor_id=hex_id("vendor"),
        device_id=hex_id("device"),
        subsystem_id=hex_id("subsystem_device"),
        class_id=hex_id("class", shift=8),
        driver=snapshot.link_name("driver", folder) or (uevent_driver[1] if uevent_driver else None),
        numa_node=decimal(attribute("numa_node")),
        iommu_group=decimal(snapshot.link_name("iommu_group", folder)),
        total_vfs=decimal(attribute("sriov_totalvfs")),
        physical_function=parse_address(snapshot.link_name("physfn", folder) or ""),
        upstream=_upstream(folder),
        link_generation=link_generation(attribute("max_link_speed")),
        link_width=decimal(attribute("current_link_width")) or None,
    )


def _upstream(real: str) -> tuple[str, ...] | None:
    """Return a device's root bus and bridges, from the folders above it: `pci0000:00/0000:00:03.0`."""
    found = re.search(r"/pci([0-9a-f]{4,}:[0-9a-f]{2}(?:/.+)?)$", posixpath.dirname(real))
    return tuple(found[1].split("/")) if found else None


def drm_nodes(snapshot: Snapshot) -> dict[str, list[str]]:
    """Return the nodes under /dev/dri of each PCI address, and of each of AMD's partition devices."""
    owners = {
        posixpath.basename(entry): entry.split("/")[-3]
        for pattern in DRM_NODES
        for entry in snapshot.glob(pattern)
    }
    for name in snapshot.names("sys/class/drm"):
        if owner := snapshot.link_name(f"sys/class/drm/{name}/device"):
            owners.setdefault(name, owner)
    nodes: dict[str, list[str]] = {}
    for name in sorted(filter(_DRM_NODE.fullmatch, owners)):
        nodes.setdefault(owners[name], []).append(f"dri/{name}")
    return nodes


class Gauges:
    """The numbers that a driver shows for one GPU. `hwmon/NAME` is a file in its hwmon folder."""

    def __init__(self, tree: FileTree, address: str) -> None:
        self._tree, self._folder = tree, tree.resolve(f"{PCI_DEVICES}/{address}")
        self._hwmon = list(tree.glob("hwmon/*", self._folder))

    def read(self, *files: str, per: int = 1) -> float | None:
        """Return the first value that can be read, divided by `per`."""
        values = (
            measure(self._tree.text(file.removeprefix("hwmon/"), folder), per)
            for file in files
            for folder in (self._hwmon if file.startswith("hwmon/") else [self._folder])
        )
        return next((value for value in values if value is not None), None)


def read_load(gauges: Gauges) -> GpuReading:
    return GpuReading(
        busy_percent=gauges.read("gpu_busy_percent"),
        memory_used_mib=gauges.read("mem_info_vram_used", per=1 << 20),
        temperature_c=gauges.read("hwmon/temp1_input", "hwmon/temp2_input", per=1000),
        power_w=gauges.read("hwmon/power1_average", "hwmon/power1_input", per=1_000_000),
    )
