"""The NVML reader: `python -m gpuyard.hardware.vendors.nvidia.nvml ROOT QUERY [INDEX_TO_SKIP...]`.

It prints a report in nvidia-smi's form, or with the query `processes` only the pids that compute on each GPU.
It is started for each reading, so it imports little.
"""

import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import pynvml

from gpuyard.hardware.vendors.nvidia.nvml_calls import (
    FAULTS,
    ask,
    begin_child,
    compute_processes,
    mig_handles,
    note,
    optional,
    silent_for_s,
)
from gpuyard.hardware.vendors.nvidia.nvml_state import read_memory, read_state

# Without persistence mode GPUs start one after another, so only a silence of the whole driver counts.
_SILENCE_S = 15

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
_ENGINES = {
    "copy_engine_count": "sharedCopyEngineCount",
    "decoder_count": "sharedDecoderCount",
    "encoder_count": "sharedEncoderCount",
    "jpg_count": "sharedJpegCount",
    "ofa_count": "sharedOfaCount",
}


class _Device:
    """One GPU, read in a thread of its own. Whatever was read before a fault or a hang is kept."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.element = Element("gpu")
        self.handle: Any = None
        self.bus_id: str | None = None
        self.nvlink_peers: Counter[str] = Counter()
        self.pcie_links: dict[int, str | None] = {}

    @property
    def has_failed(self) -> bool:
        return self.element.find("nvml_error") is not None

    def read(self, only_processes: bool) -> None:
        try:
            self.handle = ask(pynvml.nvmlDeviceGetHandleByIndex, self.index)
            if only_processes:
                self._list_processes()
                return
            self._read_identity()
            self._read_features()
            self._read_mig()
            self._read_nvlinks()
            read_state(self.handle, self.element)
        except pynvml.NVMLError as error:
            note(self.element, "nvml_error", error)
        except Exception as error:
            note(self.element, "nvml_warning", f"NVIDIA's GPU {self.index} was read only in part: {error!r}")

    def _list_processes(self) -> None:
        for handle in (self.handle, *mig_handles(self.handle)):
            uuid, pids = (
                ask(pynvml.nvmlDeviceGetUUID, handle),
                [each.pid for each in compute_processes(handle)],
            )
            SubElement(self.element, "processes", uuid=uuid, pids=" ".join(map(str, pids)))

    def _read_identity(self) -> None:
        put = partial(note, self.element)
        pci = ask(pynvml.nvmlDeviceGetPciInfo, self.handle)
        self.bus_id = pci.busId
        put("pci/pci_bus_id", pci.busId)
        put("pci/pci_device_id", f"{pci.pciDeviceId:08X}")
        put("pci/pci_sub_system_id", f"{pci.pciSubSystemId:08X}")
        put("uuid", ask(pynvml.nvmlDeviceGetUUID, self.handle))
        put("product_name", optional(pynvml.nvmlDeviceGetName, self.handle, unless=FAULTS))
        put("minor_number", optional(pynvml.nvmlDeviceGetMinorNumber, self.handle))
        read_memory(self.handle, self.element)

    def _read_features(self) -> None:
        put, handle = partial(note, self.element), self.handle
        if capability := optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle):
            put("compute_capability", "{}.{}".format(*capability))
        link = "pci/pci_gpu_link_info"
        put(f"{link}/pcie_gen/max_link_gen", optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle))
        put(f"{link}/link_widths/current_link_width", optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle))
        mode = optional(pynvml.nvmlDeviceGetVirtualizationMode, handle)
        put("gpu_virtualization_mode/virtualization_mode", _VIRTUALIZATION_MODES.get(mode))

    def _read_mig(self) -> None:
        if (modes := optional(pynvml.nvmlDeviceGetMigMode, self.handle)) is None:
            return
        note(self.element, "mig_mode/current_mig", "Enabled" if modes[0] else "Disabled")
        if not modes[0]:
            return
        devices = SubElement(self.element, "mig_devices")
        for handle in mig_handles(self.handle):
            put = partial(note, device := SubElement(devices, "mig_device"))
            put("gpu_instance_id", optional(pynvml.nvmlDeviceGetGpuInstanceId, handle))
            put("compute_instance_id", optional(pynvml.nvmlDeviceGetComputeInstanceId, handle))
            put("uuid", optional(pynvml.nvmlDeviceGetUUID, handle))
            put("profile", (optional(pynvml.nvmlDeviceGetName, handle) or "").partition(" MIG ")[2] or None)
            read_memory(handle, device)
            if attributes := optional(pynvml.nvmlDeviceGetAttributes, handle):
                put("device_attributes/shared/multiprocessor_count", attributes.multiprocessorCount)
                for tag, field in _ENGINES.items():
                    put(f"device_attributes/shared/{tag}", getattr(attributes, field))

    def _read_nvlinks(self) -> None:
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if not optional(pynvml.nvmlDeviceGetNvLinkState, self.handle, link):
                continue
            kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, self.handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                self.nvlink_peers[_SWITCH] += 1
            elif peer := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, self.handle, link):
                self.nvlink_peers[peer.busId] += 1

    def read_pcie_links(self, others: "list[_Device]") -> None:
        for other in others:
            if other is not self:
                level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, self.handle, other.handle)
                self.pcie_links[other.index] = _PCIE_LINKS.get(level)

    def link_to(self, other: "_Device") -> str | None:
        if other is self:
            return "X"
        switched = min(self.nvlink_peers[_SWITCH], other.nvlink_peers[_SWITCH])
        nvlinks = switched + (self.nvlink_peers[other.bus_id] if other.bus_id else 0)
        return f"NV{nvlinks}" if nvlinks else self.pcie_links.get(other.index)


def _each_in_a_thread(devices: list[_Device], work: Callable[[_Device], None]) -> list[_Device]:
    """Run the work for all devices at once, and return those for which it did not end in time."""
    threads = [threading.Thread(target=work, args=(device,), daemon=True) for device in devices]
    for thread in threads:
        ask(thread.start)
    for thread in threads:
        while thread.is_alive() and (remaining := _SILENCE_S - silent_for_s()) > 0:
            thread.join(remaining)
    return [device for device, thread in zip(devices, threads, strict=True) if thread.is_alive()]


def _read(only_processes: bool, skipped: set[int]) -> tuple[Element, list[list[str | None]], list[int]]:
    """Return the report, the links, and the GPUs that were asked and gave no answer."""
    root = Element("nvidia_smi_log")
    try:
        pynvml.nvmlInit()
        devices = [_Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        note(root, "nvml_error", error)
        return root, [], []
    note(root, "driver_version", optional(pynvml.nvmlSystemGetDriverVersion))
    if cuda := optional(pynvml.nvmlSystemGetCudaDriverVersion):
        note(root, "cuda_version", f"{cuda // 1000}.{cuda % 1000 // 10}")
    asked = [device for device in devices if device.index not in skipped]
    silent = _each_in_a_thread(asked, lambda device: device.read(only_processes))
    for device in devices:
        if device in silent or device.index in skipped:
            note(device.element, "nvml_error", f"no answer in {_SILENCE_S} s")
    working = [device for device in devices if not device.has_failed and not only_processes]
    _each_in_a_thread(working, lambda device: device.read_pcie_links(working))
    root.extend([device.element for device in devices])
    links = [[first.link_to(second) for second in devices] for first in devices]
    return root, links, [device.index for device in silent]


if __name__ == "__main__":
    answer = begin_child(sys.argv[1])
    report, links, silent = _read(sys.argv[2] == "processes", set(map(int, sys.argv[3:])))
    print(json.dumps([tostring(report, encoding="unicode"), links, silent]), file=answer, flush=True)
    # A thread may still be inside the driver, where an orderly exit would wait for it.
    os._exit(0)
