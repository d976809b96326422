"""Parses the report of `nvidia-smi -q -x`.

A live scan writes the same form from NVML, adding `nvml_error`, `nvml_warning`, `compute_capability`, and
each MIG device's `uuid` and `profile`.
"""

import re
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gpuyard.common.errors import CaptureError
from gpuyard.hardware.inventory import LOST, DriverView, Fault, GpuReading, Partition
from gpuyard.hardware.numbers import decimal, measure
from gpuyard.hardware.pci import parse_address
from gpuyard.hardware.vendors.nvidia.faults import FAULT_PATHS, read_faults

ROOT = "nvidia_smi_log"

# nvidia-smi's name for each kind of engine, and GFD's.
_ENGINES = {"copy_engine": "copy", "decoder": "decoder", "encoder": "encoder", "jpg": "jpeg", "ofa": "ofa"}
_POWER = (
    "gpu_power_readings/instant_power_draw",
    "gpu_power_readings/power_draw",
    "gpu_power_readings/average_power_draw",
    "power_readings/power_draw",
)
_STATES = {
    "mig": ("mig_mode/current_mig",),
    "pending_mig": ("mig_mode/pending_mig",),
    "ecc": ("ecc_mode/current_ecc",),
    "pending_ecc": ("ecc_mode/pending_ecc",),
    "persistence": ("persistence_mode",),
    "licence": ("vgpu_software_licensed_product/license_status", "grid_licensed_product/license_status"),
}
_READ_ELEMENTS = {
    *("driver_version", "kmd_version", "cuda_version", "cuda_umd_version", "attached_gpus", "nvml_error"),
    *("gpu", "product_name", "product_architecture", "compute_capability", "uuid", "minor_number"),
    *("fb_memory_usage", "total", "gpu_virtualization_mode", "virtualization_mode"),
    *("nvml_warning", "mig_devices", "mig_device", "profile"),
    *("device_attributes", "shared", "multiprocessor_count", "fabric", "state", "cliqueId", "clusterUuid"),
    *("pci", "pci_bus_id", "pci_device_id", "pci_sub_system_id", "pci_gpu_link_info"),
    *("pcie_gen", "max_link_gen", "max_device_link_gen", "link_widths", "current_link_width"),
    *("gpu_instance_id", "compute_instance_id", *(f"{name}_count" for name in _ENGINES)),
    *("used", "utilization", "gpu_util", "temperature", "gpu_temp"),
    *(tag for path in chain(_POWER, FAULT_PATHS, *_STATES.values()) for tag in path.split("/")),
}
_MAX_DEPTH = 6
# nvidia-smi prints an error where the value would stand.
_FAULT = re.compile(r"GPU is lost|GPU requires (reset|restart)|Unknown Error", re.IGNORECASE)
# A GPU that is only slow to answer may well be running a job.
_FATAL = re.compile(r"GPU is lost|GPU requires (reset|restart)", re.IGNORECASE)
_NO_VALUE = re.compile(r"N/A|\[.*]|Not Supported|Insufficient Permissions|.*[Dd]eprecated.*|")


@dataclass(frozen=True)
class NvidiaReport:
    gpus: list[tuple[str | None, DriverView]]
    """Address and view, in the driver's order."""
    attached: int | None
    error: str | None
    warnings: list[str]


def is_report(text: str) -> bool:
    return ROOT in text


def parse_report(text: str) -> Element:
    # Starting at the root element leaves out prompts, and any entities that a DOCTYPE would declare.
    start, end = text.find(f"<{ROOT}>"), text.find(f"</{ROOT}>")
    if text.count(f"<{ROOT}>") > 1:
        raise CaptureError("it holds several nvidia-smi reports; give each a file of its own")
    if not 0 <= start < end:
        raise CaptureError("its nvidia-smi report is cut off; save `nvidia-smi -q -x` again")
    try:
        return ElementTree.fromstring(f"{text[start:end]}</{ROOT}>")
    except ElementTree.ParseError as error:
        line = error.position[0] + text.count("\n", 0, start)
        raise CaptureError(f"its XML is broken in line {line}; save `nvidia-smi -q -x` again") from error


def essential_elements(text: str) -> str:
    """Return the report without serial numbers, processes and all else that is not read."""

    def copy(element: Element, depth: int) -> Element:
        kept = Element(element.tag, {"id": element.attrib["id"]} if "id" in element.attrib else {})
        kept.text = (element.text or "").strip()
        if depth < _MAX_DEPTH:
            kept.extend([copy(child, depth + 1) for child in element if child.tag in _READ_ELEMENTS])
        return kept

    return serialize(copy(parse_report(text), 0))


def serialize(root: Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", short_empty_elements=False) + "\n"


def read_report(text: str) -> NvidiaReport:
    root = parse_report(text)
    return NvidiaReport(
        gpus=[(address_in(gpu), _read_gpu(root, gpu)) for gpu in root.findall("gpu")],
        attached=decimal(value_at(root, "attached_gpus")),
        error=root.findtext("nvml_error"),
        warnings=[each.text or "" for each in root.findall("gpu/nvml_warning")],
    )


def value_at(element: Element, *paths: str) -> str | None:
    texts = (" ".join(element.findtext(path, "").split()) for path in paths)
    return next((text for text in texts if not _NO_VALUE.fullmatch(text) and not _FAULT.search(text)), None)


def _device_half(text: str | None) -> str | None:
    """Return the device id from a pair that is written device first: `233010DE`."""
    found = re.fullmatch(r"(?:0x)?([0-9a-fA-F]{0,4})[0-9a-fA-F]{4}", text or "")
    return found[1].lower().zfill(4) if found else None


def _read_gpu(root: Element, gpu: Element) -> DriverView:
    minor = decimal(value_at(gpu, "minor_number"))
    mig = value_at(gpu, "mig_mode/current_mig")
    virtualization = (value_at(gpu, "gpu_virtualization_mode/virtualization_mode") or "").lower()
    cluster, clique = value_at(gpu, "fabric/clusterUuid"), value_at(gpu, "fabric/cliqueId")
    in_fabric = value_at(gpu, "fabric/state") == "Completed" and cluster and cluster.strip("0-") and clique
    details = {
        "cuda_version": value_at(root, "cuda_version", "cuda_umd_version"),
        "mig_capable": "true" if mig in ("Enabled", "Disabled") else None,
        "vgpu_guest": "true" if virtualization == "vgpu" else None,
        "clique": f"{cluster}.{clique}" if in_fabric else None,
        **{key: value_at(gpu, *paths) for key, paths in _STATES.items()},
    }
    link, loss = "pci/pci_gpu_link_info", _loss(gpu)
    return DriverView(
        version=value_at(root, "driver_version", "kmd_version"),
        device_id=_device_half(value_at(gpu, "pci/pci_device_id")),
        subsystem_id=_device_half(value_at(gpu, "pci/pci_sub_system_id")),
        name=value_at(gpu, "product_name"),
        architecture=value_at(gpu, "product_architecture"),
        compute_capability=value_at(gpu, "compute_capability"),
        memory_mib=decimal(value_at(gpu, "fb_memory_usage/total")),
        uuid=value_at(gpu, "uuid"),
        link_generation=decimal(
            value_at(gpu, f"{link}/pcie_gen/max_device_link_gen", f"{link}/pcie_gen/max_link_gen")
        ),
        link_width=decimal(value_at(gpu, f"{link}/link_widths/current_link_width")) or None,
        partition_mode="MIG" if mig == "Enabled" else None,
        partitions=tuple(starmap(_read_mig_device, enumerate(gpu.findall("mig_devices/mig_device")))),
        device_nodes=() if minor is None else (f"nvidia{minor}",),
        problem=loss or _other_use(gpu, mig, virtualization),
        details={key: value for key, value in details.items() if value},
        faults=(Fault(LOST, loss, bool(_FATAL.search(loss))),)
        if loss
        else tuple(read_faults(partial(value_at, gpu))),
        load=read_load(gpu),
    )


def address_in(gpu: Element) -> str | None:
    return parse_address(value_at(gpu, "pci/pci_bus_id") or gpu.get("id", ""))


def read_load(gpu: Element) -> GpuReading:
    return GpuReading(
        busy_percent=measure(value_at(gpu, "utilization/gpu_util")),
        memory_used_mib=measure(value_at(gpu, "fb_memory_usage/used")),
        temperature_c=measure(value_at(gpu, "temperature/gpu_temp")),
        power_w=measure(value_at(gpu, *_POWER)),
    )


def _read_mig_device(index: int, device: Element) -> Partition:
    details = {
        "gpu_instance": value_at(device, "gpu_instance_id"),
        "compute_instance": value_at(device, "compute_instance_id"),
        **{
            f"engines.{name}": value_at(device, f"device_attributes/shared/{tag}_count")
            for tag, name in _ENGINES.items()
        },
    }
    return Partition(
        index=index,
        profile=value_at(device, "profile"),
        memory_mib=decimal(value_at(device, "fb_memory_usage/total")),
        compute_units=decimal(value_at(device, "device_attributes/shared/multiprocessor_count")),
        uuid=value_at(device, "uuid"),
        details={
            key: str(number) for key, value in details.items() if (number := decimal(value)) is not None
        },
    )


def _loss(gpu: Element) -> str | None:
    vital = " ".join(gpu.findtext(path, "") for path in ("product_name", "uuid", "fb_memory_usage/total"))
    fault = _FAULT.search(vital)
    error = gpu.findtext("nvml_error") or (fault and fault[0])
    return f"the driver reports: {error}" if error else None


def _other_use(gpu: Element, mig: str | None, virtualization: str) -> str | None:
    if mig == "Enabled":
        return "MIG is on, so only its instances are handed out"
    if "DGX Display" in gpu.findtext("product_name", ""):
        return "it is there to drive the DGX Station's display"
    if virtualization == "host vgpu":
        return "its driver serves vGPUs to virtual machines"
    return None
