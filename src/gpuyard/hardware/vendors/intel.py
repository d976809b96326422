"""Support for Intel's GPUs, under the drivers i915 and xe."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.hardware.inventory import DriverReport, DriverView, Gpu
from gpuyard.hardware.pci import PciFunction
from gpuyard.hardware.sampling.sysfs import SysfsSampler
from gpuyard.hardware.snapshot.collect import Snapshot
from gpuyard.hardware.sysfs import Gauges, drm_nodes, read_load
from gpuyard.hardware.vendors.support import Variables, VendorSupport

_COMPUTE_COUNTERS = ("drm-engine-compute", "drm-cycles-ccs")


def _read_driver(snapshot: Snapshot, bound: list[PciFunction]) -> DriverReport:
    drm, report = drm_nodes(snapshot), DriverReport()
    # They come in order of address, as Level Zero numbers them under ZE_ENABLE_PCI_ID_DEVICE_ORDER.
    for index, function in enumerate(bound):
        report.views[function.address] = DriverView(
            version=snapshot.text(f"sys/module/{function.driver}/version"),
            indices=(index,),
            device_nodes=tuple(drm.get(function.address, ())),
            load=read_load(Gauges(snapshot, function.address)),
        )
    return report


def _processes(gpus: Sequence[Gpu], root: Path) -> dict[str, set[int]]:
    users = set(_computing(root / "proc"))
    return {gpu.id: {pid for address, pid in users if address == gpu.address} for gpu in gpus}


def _computing(proc: Path) -> Iterator[tuple[str, int]]:
    """Yield the address and pid of each open DRM file that has computed. Only root sees other users'."""
    for process in filter(str.isdigit, os.listdir(proc)):
        with suppress(OSError):
            for file in os.scandir(proc / process / "fd"):
                with suppress(OSError, KeyError):
                    if os.readlink(file).startswith("/dev/dri/"):
                        lines = (proc / process / "fdinfo" / file.name).read_text().splitlines()
                        facts = {row[0].rstrip(":"): row[1] for row in map(str.split, lines) if row[1:]}
                        if any(facts.get(counter, "0") != "0" for counter in _COMPUTE_COUNTERS):
                            yield facts["drm-pdev"], int(process)


def _show(indices: list[str], _uuids: list[str] | None, _: Mapping[str, str]) -> Variables:
    # By default an index means a tile, and integrated GPUs are numbered last.
    order = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE", "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}
    return {"ZE_AFFINITY_MASK": ",".join(indices), **order}


# Level Zero takes an empty mask for no mask, and skips an index that is out of range.
INTEL = VendorSupport(_read_driver, _processes, SysfsSampler, _show, hide={"ZE_AFFINITY_MASK": "-1"})
