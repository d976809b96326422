"""Reads what an NVIDIA GPU forgets at a reset or a reboot, and puts that back."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import islice

from gpuyard.common import paths
from gpuyard.common.errors import HostError
from gpuyard.hardware.inventory import Gpu
from gpuyard.health.repairs import GpuSettings
from gpuyard.repair.programs import on_host, run
from gpuyard.solvers.mig import card_for, place

# Where `apply` and NVIDIA's toolkit put the spec for containers. The agent keeps its own up to date.
_CDI_SPECS = ("/run/cdi/nvidia.yaml", "/etc/cdi/nvidia.yaml")
_QUERY_S = 20
_CDI_S = 120


def _smi(gpu: Gpu, *words: str) -> str:
    return on_host("nvidia-smi", *words, "-i", gpu.view.uuid or gpu.id)


def _is_enabled(gpu: Gpu, field: str) -> bool:
    query = f"--query-gpu={field}", "--format=csv,noheader", "-i", gpu.view.uuid or gpu.id
    return on_host("nvidia-smi", *query, timeout_s=_QUERY_S).strip() == "Enabled"


def read_settings(gpu: Gpu, all_gpus: Sequence[Gpu]) -> GpuSettings:
    is_persistent = False
    healthy = (
        each for each in all_gpus if each.vendor == "nvidia" and each is not gpu and not each.view.faults
    )
    # A GPU that has hung may not say. Hosts have the mode on for all their GPUs, or for none.
    for asked in (gpu, *islice(healthy, 1)):
        with suppress(HostError):
            is_persistent = _is_enabled(asked, "persistence_mode")
            break
    profiles = [each.profile for each in gpu.view.partitions]
    return GpuSettings(is_persistent, profiles, list(gpu.view.device_nodes))


def set_persistence(gpu: Gpu, is_on: bool) -> None:
    _smi(gpu, "-pm", str(int(is_on)))


def is_mig_set_at_boot(gpu: Gpu) -> bool:
    with suppress(OSError):
        return f"mig_set {gpu.id} " in paths.on_host(paths.BOOT_SCRIPT).read_text(errors="replace")
    return False


def restore_mig(gpu: Gpu, profiles: Sequence[str | None]) -> bool:
    """Give the GPU MIG devices of these profiles, unless it has them. Return whether it was changed."""
    if not profiles or Counter(each.profile for each in gpu.view.partitions) == Counter(profiles):
        return False
    if len(names := list(filter(None, profiles))) < len(profiles):
        raise HostError("the profile of one of its MIG devices was not known")
    instances = place(card_for(gpu.kind, names), names)
    if gpu.view.partition_mode != "MIG":
        _smi(gpu, "-mig", "1")
        # nvidia-smi says "All done" whether or not the mode has changed.
        if not _is_enabled(gpu, "mig.mode.current"):
            raise HostError("it did not take MIG mode")
    # These fail where there is nothing to destroy.
    for option in ("-dci", "-dgi"):
        with suppress(HostError):
            _smi(gpu, "mig", option)
    for each in instances:
        made = _smi(gpu, "mig", "-cgi", f"{each.profile.name}:{each.start}", *([] if each.shares else ["-C"]))
        if each.shares and (number := re.search(r"GPU instance ID +(\d+)", made)):
            _smi(gpu, "mig", "-gi", number[1], "-cci", ",".join(each.devices))
    return True


def rewrite_cdi_specs(gpus: Sequence[Gpu]) -> None:
    """Describe the devices anew in each of the host's specs, since their UUIDs or nodes have changed."""
    working = [gpu for gpu in gpus if gpu.vendor == "nvidia" and not gpu.view.is_lost]
    uuids = " ".join(
        filter(None, (each.uuid for gpu in working for each in gpu.view.partitions or [gpu.view]))
    )
    library = (files("gpuyard.hardware.vendors.nvidia") / "cdi.sh").read_text(encoding="utf-8")
    script = f'{library}generate_nvidia_cdi "$@"'
    # Podman 4 and containerd 1.7 ignore a whole spec that names groups.
    variables = {"NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS": "no-additional-gids-for-device-nodes"}
    for spec in _CDI_SPECS:
        if os.access(paths.on_host(spec), os.W_OK):
            command = ["/bin/sh", "-c", script, "sh", str(paths.host_root()), uuids, f"--output={spec}"]
            run(command, "nvidia-ctk", _CDI_S, variables)
