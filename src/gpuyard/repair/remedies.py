"""Finds the least step that cures a GPU's faults, the GPUs that it disturbs, and its command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gpuyard.catalog.recovery import recovery_numbered
from gpuyard.catalog.xids import xid_action
from gpuyard.common.versions import parse_version
from gpuyard.hardware.inventory import LOST, Fault, Gpu
from gpuyard.hardware.links import Links, nvlinks_in
from gpuyard.hardware.vendors.nvidia.fabric import NVLINK
from gpuyard.hardware.vendors.nvidia.faults import FABRIC
from gpuyard.health.faults import DISABLED
from gpuyard.health.kernel_log import RECOVERY_XID
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import FAILED_CHECK, RAS_ERRORS, LoggedXid, Record
from gpuyard.health.repair_policy import Step

Remedy = Step | Literal["service"]
"""`service` takes a person: no software cures the fault."""
REBOOT = ("systemctl", "reboot")

_ORDER: tuple[Remedy, ...] = ("test", "reset", "reboot", "service")
# The other kinds are not the card's: a network port, or the fabric manager.
_BY_KIND: dict[str, Remedy] = {
    **dict.fromkeys(("MemoryErrors", "ResetNeeded", FAILED_CHECK, RAS_ERRORS, NVLINK), "reset"),
    **dict.fromkeys(("RebootNeeded", "Hung", LOST), "reboot"),
    "MemoryFailed": "service",
}
_NO_POWER_XID = 54
_BUS_RESET = 6
_RESETS_ALONE_FROM = (8,)


@dataclass(frozen=True)
class Card:
    """A GPU with its faults. Of one that has left the PCI bus, only the address may be known."""

    address: str
    model: str
    gpu: Gpu | None
    faults: tuple[Fault, ...]

    def __str__(self) -> str:
        return f"{self.model} at {self.address}"

    @property
    def uuid(self) -> str | None:
        return self.gpu.view.uuid if self.gpu else None

    @property
    def is_disabled(self) -> bool:
        return any(fault.kind == DISABLED for fault in self.faults)


def cards_of(monitor: HealthMonitor) -> dict[str, Card]:
    gpus = {gpu.id: gpu for gpu in monitor.gpus}
    return {
        address: Card(address, monitor.record.boot.seen[address], gpus.get(address), faults)
        for address, faults in monitor.faults.items()
    }


def diagnose(card: Card, record: Record) -> tuple[Remedy, Fault] | None:
    """Return what the card's worst fault calls for, with that fault."""
    found = [(remedy, fault) for fault in card.faults if (remedy := _remedy(fault, card, record))]
    return max(found, key=lambda each: _ORDER.index(each[0]), default=None)


def _remedy(fault: Fault, card: Card, record: Record) -> Remedy | None:
    if fault.kind == "Xid":
        return _xid_remedy(record.boot.xids[card.address])
    if fault.kind == FABRIC:
        # Only a switch's failure comes from the log.
        return "reboot" if fault == record.boot.logged.get(card.address) else None
    if fault.kind == LOST and card.gpu and card.gpu.view.is_hidden:
        return None
    return _BY_KIND.get(fault.kind)


def _xid_remedy(logged: LoggedXid) -> Remedy | None:
    recovery = recovery_numbered(logged.recovery)
    if logged.xid == _NO_POWER_XID:
        return "service"
    if xid_action(logged.xid) == "reboot" or recovery.needs_reboot or logged.recovery == _BUS_RESET:
        return "reboot"
    return None if logged.xid == RECOVERY_XID and recovery.fault_kind == FABRIC else "reset"


def next_remedy(card: Card, record: Record) -> Remedy:
    """Return the least remedy that the faults call for, and that has not failed since the boot."""
    failed, found = record.boot.failed_steps.get(card.address), diagnose(card, record)
    least = max(_ORDER.index(found[0]) if found else 0, _ORDER.index(failed) + 1 if failed else 0)
    return "reboot" if _ORDER[least] == "reset" and not _can_reset(card.gpu) else _ORDER[least]


def _can_reset(gpu: Gpu | None) -> bool:
    # A virtual GPU's card belongs to the hypervisor.
    is_virtual = gpu and (gpu.is_virtual_function or "vgpu_guest" in gpu.view.details)
    return bool(gpu and gpu.vendor in ("nvidia", "amd") and not is_virtual)


def reset_together(gpu: Gpu, cards: Mapping[str, Card], links: Links) -> list[str]:
    """List the GPUs that a reset of this one disturbs: an XGMI hive, or what NVLink joins before Ampere."""
    if gpu.vendor == "nvidia" and parse_version(gpu.compute_capability or "0") >= _RESETS_ALONE_FROM:
        return [gpu.id]
    group = {gpu.id}
    pairs = [pair for pair, link in links.items() if link == "XGMI" or nvlinks_in(link)]
    while more := {each for pair in pairs if pair & group for each in pair} - group:
        group |= more
    return [address for address in cards if address in group]


def reset_command(faulty: Gpu, group: Sequence[Gpu]) -> tuple[str, ...]:
    if faulty.vendor == "amd":
        # The driver resets the whole hive.
        return "amd-smi", "reset", "--gpureset", "--gpu", faulty.id
    return "nvidia-smi", "--gpu-reset", "-i", ",".join(each.view.uuid or each.id for each in group)
