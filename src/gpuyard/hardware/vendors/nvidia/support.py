"""NVIDIA's entry in the table of vendors."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.vendors.nvidia.inventory import read_nvidia
from gpuyard.hardware.vendors.nvidia.nvml_process import compute_processes
from gpuyard.hardware.vendors.nvidia.samples import NvidiaSampler
from gpuyard.hardware.vendors.support import Variables, VendorSupport


def _processes(gpus: Sequence[Gpu], root: Path) -> dict[str, set[int]]:
    pids = compute_processes(root)
    return {gpu.id: pids[gpu.view.uuid] for gpu in gpus if gpu.view.uuid in pids}


def _show(indices: list[str], uuids: list[str] | None, _: Mapping[str, str]) -> Variables:
    # Left alone, CUDA numbers GPUs fastest first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids or indices), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


NVIDIA = VendorSupport(
    read_nvidia,
    _processes,
    NvidiaSampler,
    _show,
    hide={"CUDA_VISIBLE_DEVICES": ""},
    shared_nodes=("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"),
)
