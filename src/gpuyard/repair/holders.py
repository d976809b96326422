"""Finds the processes that have a GPU's device nodes open, and so stand in the way of its reset."""

import os
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuyard.common import paths
from gpuyard.hardware.inventory import Gpu
from gpuyard.health.monitor import HealthMonitor

# The vendors' monitors. A reset stops those that hold the GPU, and starts them again.
_MONITOR_UNIT = re.compile(
    r"/((?:(?:nvidia-)?dcgm(?:-exporter)?|nvsm(?:-\w+)?|amd-metrics-exporter|gpuagent|rdc)\.service)$",
    re.MULTILINE,
)
# These work with the driver during a reset. The kernel cuts names at 15 letters.
_DRIVER_SERVICES = ("nvidia-persiste", "nv-fabricmanage", "nvidia-imex")
# Work on a dead GPU may be stuck in the driver, where only the repair ends it.
_STUCK_S = 600
_OWN_READER = b"gpuyard.hardware.vendors.nvidia."


@dataclass(frozen=True)
class Holder:
    pid: int
    name: str
    gpu: str
    unit: str | None
    """The systemd unit, if it is one of the vendors' monitors."""
    is_leaving: bool
    """It only reads the GPU for gpuyard, or has been killed and may be stuck in the driver."""

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"

    @property
    def must_be_awaited(self) -> bool:
        return not (self.unit or self.is_leaving)


def users_of(monitor: HealthMonitor, given_to: Mapping[str, str], now: float) -> dict[str, list[str]]:
    """Name what a repair must wait for on each GPU: the job or pod that was given it, or else processes."""
    stuck = {
        given_to.get(case.address)
        for case in monitor.record.repairs.cases
        if case.state != "closed" and now > case.opened_at + _STUCK_S
        if any(fault.is_fatal for fault in monitor.faults.get(case.address, ()))
    }
    users = {address: [name] for address, name in given_to.items() if name not in stuck}
    for holder in holders_of(gpu for gpu in monitor.gpus if gpu.id not in users):
        if holder.must_be_awaited:
            users.setdefault(holder.gpu, []).append(str(holder))
    return users


def holders_of(gpus: Iterable[Gpu]) -> list[Holder]:
    # A console or a login manager may keep a card node, which no computation needs.
    nodes = {
        node: gpu.id for gpu in gpus for node in gpu.view.device_nodes if not node.startswith("dri/card")
    }
    holders: list[Holder] = []
    for process in paths.on_host("/proc").glob("[0-9]*") if nodes else ():
        with suppress(OSError):
            if held := {nodes[node] for node in _open_nodes(process) & nodes.keys()}:
                holders += [_describe(process, gpu) for gpu in sorted(held)]
    return [each for each in holders if each.name not in _DRIVER_SERVICES]


def _open_nodes(process: Path) -> set[str]:
    nodes = set()
    for name in os.listdir(folder := f"{process}/fd"):
        with suppress(OSError):
            nodes.add(os.readlink(f"{folder}/{name}").removesuffix(" (deleted)").rpartition("/dev/")[2])
    return nodes


def _describe(process: Path, gpu: str) -> Holder:
    def text(name: str) -> str:
        return (process / name).read_text(errors="replace")

    unit = _MONITOR_UNIT.search(text("cgroup"))
    pending = re.findall(r"^S(?:ig|hd)Pnd:\s*([0-9a-f]+)", text("status"), re.MULTILINE)
    is_killed = any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending)
    # Reading the command line of a process that is stuck may hang.
    is_leaving = is_killed or _OWN_READER in (process / "cmdline").read_bytes()
    return Holder(int(process.name), text("comm").strip(), gpu, unit[1] if unit else None, is_leaving)
