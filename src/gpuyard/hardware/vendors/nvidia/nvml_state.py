"""Reads what changes while an NVIDIA GPU runs: its load, its memory errors and its fabric state."""

import ctypes
import uuid
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import pynvml

from gpuyard.catalog.recovery import NO_RECOVERY, recovery_numbered
from gpuyard.hardware.vendors.nvidia.nvml_calls import FAULTS, note, optional

_FABRIC_STATES = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "Not Started",
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "In Progress",
    pynvml.NVML_GPU_FABRIC_STATE_COMPLETED: "Completed",
}
_FABRIC_SUMMARIES = {
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_HEALTHY: "Healthy",
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY: "Unhealthy",
    pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY: "Limited Capacity",
}


def read_state(handle: Any, element: Element) -> None:
    for read in (read_load, _read_memory_errors, _read_repairs, _read_fabric, _read_recovery_action):
        read(handle, element)


def read_load(handle: Any, element: Element) -> None:
    if rates := optional(pynvml.nvmlDeviceGetUtilizationRates, handle):
        note(element, "utilization/gpu_util", f"{rates.gpu} %")
        note(element, "utilization/memory_util", f"{rates.memory} %")
    if degrees := optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU):
        note(element, "temperature/gpu_temp", f"{degrees} C")
    if milliwatts := optional(pynvml.nvmlDeviceGetPowerUsage, handle):
        note(element, "power_readings/power_draw", f"{milliwatts / 1000:.2f} W")


def read_memory(handle: Any, element: Element) -> None:
    # The second version's total includes what the driver reserves, as nvidia-smi's does.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle, unless=FAULTS
    )
    for name in ("total", "reserved", "used", "free") if memory else ():
        if (size := getattr(memory, name, None)) is not None:
            note(element, f"fb_memory_usage/{name}", f"{size >> 20} MiB")


def _yes_no(flag: int | None) -> str | None:
    return None if flag is None else "Yes" if flag else "No"


def _read_memory_errors(handle: Any, element: Element) -> None:
    put = partial(note, element)
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    put("ecc_errors/volatile/double_bit/total", optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind))
    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    if optional(pynvml.nvmlDeviceGetSramEccErrorStatus, handle, ctypes.byref(sram)) is not None:
        put("ecc_errors/aggregate/sram_threshold_exceeded", _yes_no(sram.bThresholdExceeded))
    # NVML refuses this while there are MIG instances. A failed remapping then shows as Xid 64.
    if rows := optional(pynvml.nvmlDeviceGetRemappedRows, handle):
        *_, is_pending, has_failed = rows
        put("remapped_rows/remapped_row_pending", _yes_no(is_pending))
        put("remapped_rows/remapped_row_failure", _yes_no(has_failed))
    pending = optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    put("retired_pages/pending_retirement", _yes_no(pending))


def _read_repairs(handle: Any, element: Element) -> None:
    put = partial(note, element)
    if pending := optional(pynvml.nvmlDeviceGetRepairStatus, handle):
        put("ecc_errors/channel_repair_pending", _yes_no(pending[0]))
        put("ecc_errors/tpc_repair_pending", _yes_no(pending[1]))
    # The oldest bindings that gpuyard accepts do not have this call.
    if read_flag := getattr(pynvml, "nvmlDeviceGetUnrepairableMemoryFlag_v1", None):
        put("ecc_errors/unrepairable_memory", _yes_no(optional(read_flag, handle)))


def _read_fabric(handle: Any, element: Element) -> None:
    put = partial(note, element)
    fabric = pynvml.c_nvmlGpuFabricInfo_v3_t()
    if optional(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(fabric)) is None:
        # Drivers before R580 have no summary of the fabric's health.
        fabric = pynvml.c_nvmlGpuFabricInfo_t()
        optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
    put("fabric/state", _FABRIC_STATES.get(fabric.state))
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        put("fabric/status", f"NVML error {fabric.status}" if fabric.status else "Success")
        put("fabric/cliqueId", fabric.cliqueId)
        put("fabric/clusterUuid", uuid.UUID(bytes=bytes(fabric.clusterUuid)))
        put("fabric/health/summary", _FABRIC_SUMMARIES.get(getattr(fabric, "healthSummary", None)))


def _read_recovery_action(handle: Any, element: Element) -> None:
    fields = optional(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
        action = fields[0].value.uiVal
        note(element, "gpu_recovery_action", recovery_numbered(action).name if action else NO_RECOVERY)
