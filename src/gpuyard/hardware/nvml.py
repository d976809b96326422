"""The program that reads NVML and prints a report and a link matrix in nvidia-smi's forms."""

import ctypes
import json
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element, SubElement

import pynvml

from gpuyard.hardware import nvidia_topo, nvidia_xml
from gpuyard.hardware.nvml_process import failure_report
from gpuyard.hardware.pci import parse_address

# Without persistence mode GPUs start one after another, so only a silence of the whole driver counts.
_SILENCE_S = 15

# Errors that say something about the GPU, not merely that it lacks a feature.
_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN)
_PCIE_LINKS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}
_VIRTUALIZATION_MODES = {
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU: "VGPU",
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU: "Host VGPU",
}
_SWITCH = "switch"


_last_answer = time.monotonic()


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    global _last_answer
    try:
        return call(*arguments)
    finally:
        _last_answer = time.monotonic()


def _optional(call: Callable[..., Any], *arguments: object, unless: tuple[int, ...] = ()) -> Any:
    """The call's result, or None on any NVML error but those in `unless`."""
    try:
        return _ask(call, *arguments)
    except pynvml.NVMLError as error:
        if error.value in unless:
            raise
        return None


def _put(element: Element, path: str, value: object) -> None:
    if value is None:
        return
    for tag in path.split("/"):
        child = element.find(tag)
        element = SubElement(element, tag) if child is None else child
    element.text = str(value)


class _Device:
    """One GPU, read in a thread of its own. Whatever was read before a fault or a hang is kept."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.element = Element("gpu")
        self.handle: Any = None
        self.address: str | None = None
        self.nvlink_peers: Counter[str] = Counter()
        self.pcie_links: dict[int, str] = {}

    @property
    def has_failed(self) -> bool:
        return self.element.find("nvml_error") is not None

    def read(self) -> None:
        try:
            self.handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, self.index)
            self._read_identity()
            self._read_features()
            self._read_mig()
            self._read_nvlinks()
        except pynvml.NVMLError as error:
            _put(self.element, "nvml_error", error)

    def _read_identity(self) -> None:
        put = partial(_put, self.element)
        pci = _ask(pynvml.nvmlDeviceGetPciInfo, self.handle)
        self.address = parse_address(pci.busId)
        put("pci/pci_bus_id", pci.busId)
        put("pci/pci_device_id", f"{pci.pciDeviceId:08X}")
        put("pci/pci_sub_system_id", f"{pci.pciSubSystemId:08X}")
        put("uuid", _ask(pynvml.nvmlDeviceGetUUID, self.handle))
        put("product_name", _optional(pynvml.nvmlDeviceGetName, self.handle, unless=_FAULTS))
        put("minor_number", _optional(pynvml.nvmlDeviceGetMinorNumber, self.handle))
        put("fb_memory_usage/total", _memory(self.handle))

    def _read_features(self) -> None:
        put, handle = partial(_put, self.element), self.handle
        if capability := _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle):
            put("compute_capability", "{}.{}".format(*capability))
        link = "pci/pci_gpu_link_info"
        put(f"{link}/pcie_gen/max_link_gen", _optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle))
        put(
            f"{link}/link_widths/current_link_width", _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
        )
        mode = _optional(pynvml.nvmlDeviceGetVirtualizationMode, handle)
        put("gpu_virtualization_mode/virtualization_mode", _VIRTUALIZATION_MODES.get(mode))
        fabric = pynvml.c_nvmlGpuFabricInfo_t()
        _optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
        if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
            put("fabric/state", "Completed")
            put("fabric/cliqueId", fabric.cliqueId)
            put("fabric/clusterUuid", uuid.UUID(bytes=bytes(fabric.clusterUuid)))

    def _read_mig(self) -> None:
        if (modes := _optional(pynvml.nvmlDeviceGetMigMode, self.handle)) is None:
            return
        _put(self.element, "mig_mode/current_mig", "Enabled" if modes[0] else "Disabled")
        if not modes[0]:
            return
        devices = SubElement(self.element, "mig_devices")
        for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, self.handle) or 0):
            if (handle := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self.handle, index)) is None:
                continue
            put = partial(_put, SubElement(devices, "mig_device"))
            put("uuid", _optional(pynvml.nvmlDeviceGetUUID, handle))
            put("profile", (_optional(pynvml.nvmlDeviceGetName, handle) or "").partition(" MIG ")[2] or None)
            put("fb_memory_usage/total", _memory(handle))
            if attributes := _optional(pynvml.nvmlDeviceGetAttributes, handle):
                put("device_attributes/shared/multiprocessor_count", attributes.multiprocessorCount)

    def _read_nvlinks(self) -> None:
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if not _optional(pynvml.nvmlDeviceGetNvLinkState, self.handle, link):
                continue
            kind = _optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, self.handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                self.nvlink_peers[_SWITCH] += 1
            elif peer := _optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, self.handle, link):
                self.nvlink_peers[parse_address(peer.busId) or ""] += 1

    def read_pcie_links(self, others: "list[_Device]") -> None:
        for other in others:
            if other is not self:
                level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, self.handle, other.handle)
                self.pcie_links[other.index] = _PCIE_LINKS.get(level, nvidia_topo.UNKNOWN)

    def link_to(self, other: "_Device") -> str:
        if other is self:
            return "X"
        switched = min(self.nvlink_peers[_SWITCH], other.nvlink_peers[_SWITCH])
        nvlinks = switched + (self.nvlink_peers[other.address] if other.address else 0)
        return f"NV{nvlinks}" if nvlinks else self.pcie_links.get(other.index, nvidia_topo.UNKNOWN)


def _memory(handle: Any) -> str | None:
    # The second version's total includes what the driver reserves, as nvidia-smi's does.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle, unless=_FAULTS
    )
    return f"{memory.total >> 20} MiB" if memory else None


def _each_in_a_thread(devices: list[_Device], work: Callable[[_Device], None]) -> list[_Device]:
    """Returns the devices whose work did not end in time."""
    threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in devices]
    for thread in threads:
        _ask(thread.start)
    for thread in threads:
        while thread.is_alive() and (remaining := _last_answer + _SILENCE_S - time.monotonic()) > 0:
            thread.join(remaining)
    return [device for device, thread in zip(devices, threads, strict=True) if thread.is_alive()]


def _read() -> tuple[str, str]:
    try:
        pynvml.nvmlInit()
        devices = [_Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        return failure_report(str(error)), ""
    root = Element(nvidia_xml.ROOT)
    _put(root, "driver_version", _optional(pynvml.nvmlSystemGetDriverVersion))
    if cuda := _optional(pynvml.nvmlSystemGetCudaDriverVersion):
        _put(root, "cuda_version", f"{cuda // 1000}.{cuda % 1000 // 10}")
    for stuck in _each_in_a_thread(devices, _Device.read):
        _put(stuck.element, "nvml_error", f"no answer in {_SILENCE_S} s")
    working = [device for device in devices if not device.has_failed]
    _each_in_a_thread(working, lambda device: device.read_pcie_links(working))
    root.extend([device.element for device in devices])
    cells = [[first.link_to(second) for second in devices] for first in devices]
    return nvidia_xml.serialize(root), nvidia_topo.write_matrix(cells) if devices else ""


if __name__ == "__main__":
    print("\n" + json.dumps(_read()), flush=True)
    # A thread may still be inside the driver, where an orderly exit would wait for it.
    os._exit(0)
