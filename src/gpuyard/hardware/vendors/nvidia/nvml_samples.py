"""The NVML sampler: `python -m gpuyard.hardware.vendors.nvidia.nvml_samples ROOT`.

For each line on its input, which may name `processes` and `sensors`, it prints one line: a report in
nvidia-smi's form, with `total_energy` and each process's `sm_util` added. It stays, because starting NVML
costs far more than a reading. It ends with its input, or when sampling is paused.
"""

import os
import select
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, TextIO
from xml.etree.ElementTree import Element, SubElement, tostring

import pynvml

from gpuyard.hardware.sampling.pause import CHECK_S, may_sample
from gpuyard.hardware.vendors.nvidia.nvml_calls import (
    begin_child,
    compute_processes,
    mig_handles,
    note,
    optional,
)
from gpuyard.hardware.vendors.nvidia.nvml_state import read_load, read_memory

_PATIENCE_S = 5


class _Device:
    """One GPU. Each reading has a thread of its own, so that a GPU that hangs hides no other."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._handle: Any = None
        self._bus_id = ""
        self._seen_until_us = int((time.time() - 1) * 1e6)
        self.thread: threading.Thread | None = None

    def read(self, wanted: Collection[str], finished: list[Element]) -> None:
        with suppress(pynvml.NVMLError):
            if not self._bus_id:
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
                self._bus_id = pynvml.nvmlDeviceGetPciInfo(self._handle).busId
            finished.append(self._read(wanted))

    def _read(self, wanted: Collection[str]) -> Element:
        element, handle = Element("gpu", id=self._bus_id), self._handle
        read_load(handle, element)
        read_memory(handle, element)
        note(element, "total_energy", optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle))
        if "sensors" in wanted:
            _read_sensors(handle, element)
        if (optional(pynvml.nvmlDeviceGetMigMode, handle) or [False])[0]:
            _read_instances(handle, element, "processes" in wanted)
        elif "processes" in wanted:
            _list_processes(handle, element, {}, self._busy_by_pid())
        return element

    def _busy_by_pid(self) -> dict[int, float] | None:
        """Each process's mean use since the last reading. Those that are left out were idle."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, self._seen_until_us)
        except pynvml.NVMLError as error:
            return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
        percents = defaultdict(list)
        for each in samples:
            self._seen_until_us = max(self._seen_until_us, each.timeStamp)
            percents[each.pid].append(each.smUtil)
        return {pid: sum(values) / len(values) for pid, values in percents.items()}


def _read_instances(handle: Any, element: Element, with_processes: bool) -> None:
    devices = SubElement(element, "mig_devices")
    for instance in mig_handles(handle):
        ids = {
            "gpu_instance_id": optional(pynvml.nvmlDeviceGetGpuInstanceId, instance),
            "compute_instance_id": optional(pynvml.nvmlDeviceGetComputeInstanceId, instance),
        }
        read_memory(instance, device := SubElement(devices, "mig_device"))
        for tag, value in ids.items():
            note(device, tag, value)
        if with_processes:
            _list_processes(instance, element, ids, None)


def _list_processes(handle: Any, gpu: Element, ids: dict[str, Any], busy: dict[int, float] | None) -> None:
    drawing = optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or []
    listing = SubElement(gpu, "processes")
    for process in (*(optional(compute_processes, handle) or []), *drawing):
        put = partial(note, SubElement(listing, "process_info"))
        for tag, value in {**ids, "pid": process.pid}.items():
            put(tag, value)
        put("used_memory", process.usedGpuMemory and process.usedGpuMemory >> 20)
        put("sm_util", None if busy is None else round(busy.get(process.pid, 0), 1))


def _read_sensors(handle: Any, element: Element) -> None:
    put = partial(note, element)
    for tag, call in {
        "encoder_util": pynvml.nvmlDeviceGetEncoderUtilization,
        "decoder_util": pynvml.nvmlDeviceGetDecoderUtilization,
    }.items():
        put(f"utilization/{tag}", (optional(call, handle) or [None])[0])
    for tag, clock in {"sm_clock": pynvml.NVML_CLOCK_SM, "mem_clock": pynvml.NVML_CLOCK_MEM}.items():
        put(f"clocks/{tag}", optional(pynvml.nvmlDeviceGetClockInfo, handle, clock))
    put("pci/replay_counter", optional(pynvml.nvmlDeviceGetPcieReplayCounter, handle))
    fields = optional(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_MEMORY_TEMP])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        put("temperature/memory_temp", fields[0].value.uiVal or None)
    if rows := optional(pynvml.nvmlDeviceGetRemappedRows, handle):
        put("remapped_rows/remapped_row_corr", rows[0])
        put("remapped_rows/remapped_row_unc", rows[1])
        put("remapped_rows/remapped_row_failure", "Yes" if rows[3] else "No")


def _report(devices: list[_Device], wanted: Collection[str]) -> Element:
    finished, threads = list[Element](), []
    for device in devices:
        if not (device.thread and device.thread.is_alive()):
            device.thread = threading.Thread(target=device.read, args=(wanted, finished), daemon=True)
            device.thread.start()
            threads.append(device.thread)
    deadline = time.monotonic() + _PATIENCE_S
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    root = Element("nvidia_smi_log")
    root.extend(finished.copy())
    return root


def _serve(answers: TextIO) -> None:
    devices: list[_Device] = []
    while may_sample():
        if not select.select([0], [], [], CHECK_S)[0]:
            continue
        if not (request := os.read(0, 256)):
            return
        try:
            if not devices:
                pynvml.nvmlInit()
                devices = [_Device(index) for index in range(pynvml.nvmlDeviceGetCount())]
            report = _report(devices, request.decode().split())
        except pynvml.NVMLError as error:
            note(report := Element("nvidia_smi_log"), "nvml_error", error)
        print(tostring(report, encoding="unicode", short_empty_elements=False), file=answers, flush=True)


if __name__ == "__main__":
    _serve(begin_child(sys.argv[1]))
    # A thread may still be inside the driver, where an orderly exit would wait for it.
    os._exit(0)
