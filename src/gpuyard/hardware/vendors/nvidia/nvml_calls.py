"""Calls NVML in the child process, and writes its answers into a report as nvidia-smi would."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TextIO
from xml.etree.ElementTree import Element, SubElement

import pynvml

# Errors that say something about the GPU, not merely that it lacks a feature.
FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN)
# A driver that answers so will never list processes, and its GPUs must still be usable.
_NEVER_TOLD = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)

_last_answer = time.monotonic()


def silent_for_s() -> float:
    return time.monotonic() - _last_answer


def ask(call: Callable[..., Any], *arguments: object) -> Any:
    global _last_answer
    try:
        return call(*arguments)
    finally:
        _last_answer = time.monotonic()


def optional(call: Callable[..., Any], *arguments: object, unless: tuple[int, ...] = ()) -> Any:
    """Return the call's result, or None on any NVML error but those in `unless`."""
    try:
        return ask(call, *arguments)
    except pynvml.NVMLError as error:
        if error.value in unless:
            raise
        return None


def note(element: Element, path: str, value: object) -> None:
    if value is None:
        return
    for tag in path.split("/"):
        child = element.find(tag)
        element = SubElement(element, tag) if child is None else child
    element.text = str(value)


def begin_child(root: str) -> TextIO:
    """Return the stream for answers. In a pod, go to the host's root, for its library and nvidia-modprobe."""
    # The library may print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if root != "/":
        # The parts of the C library must all come from one release of it.
        for name in ("libpthread.so.0", "libm.so.6", "libdl.so.2", "librt.so.1"):
            with suppress(OSError):
                ctypes.CDLL(name)
        os.chroot(root)
        os.chdir("/")
        os.environ.pop("GPUYARD_HOST_MOUNT", None)
    return answers


def mig_handles(handle: Any) -> Iterator[Any]:
    for index in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if (instance := optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)) is not None:
            yield instance


def compute_processes(handle: Any) -> list[Any]:
    # Older drivers have only the second version of the call.
    for call in (
        pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
        pynvml.nvmlDeviceGetComputeRunningProcesses_v2,
    ):
        try:
            return list(ask(call, handle))
        except pynvml.NVMLError as error:
            if error.value not in _NEVER_TOLD:
                raise
    return []
