"""Finds tasks that compute on a GPU that is not theirs, where the kernel can't keep them from it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.paths import host_root
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.vendors.table import VENDORS
from gpuyard.runners.local.orphans import belongs_to


def find_foreign_use(attempts: Collection[Attempt], gpus: Sequence[Gpu]) -> list[tuple[Attempt, str]]:
    """Return each such attempt with that GPU's id. An open device proves nothing: CUDA opens them all."""
    return [
        (attempt, gpu.id)
        for gpu, pid in _computing(gpus)
        for attempt in attempts
        if gpu.id not in attempt.allocation.grants[0].cards and belongs_to(str(pid), attempt.nonce)
    ]


def _computing(gpus: Sequence[Gpu]) -> Iterator[tuple[Gpu, int]]:
    for vendor in {gpu.vendor for gpu in gpus}:
        own = {gpu.id: gpu for gpu in gpus if gpu.vendor == vendor}
        for card, pids in VENDORS[vendor].processes(list(own.values()), host_root()).items():
            yield from ((own[card], pid) for pid in pids if may_have_open(pid, own[card]))


def may_have_open(pid: int, gpu: Gpu) -> bool:
    """In a container a driver may give the host's pids, which belong to other processes here."""
    nodes = {f"/dev/{node}" for node in gpu.view.device_nodes if os.path.exists(f"/dev/{node}")}
    with suppress(OSError):
        return not nodes or any(os.readlink(file) in nodes for file in Path(f"/proc/{pid}/fd").iterdir())
    return False
