"""The recovery actions that NVIDIA's driver can ask for, in NVML and in Xid 154. Source: nvml.h."""

from typing import NamedTuple


class Recovery(NamedTuple):
    name: str
    """As nvidia-smi prints it."""
    fault_kind: str
    fix: str

    @property
    def needs_reboot(self) -> bool:
        return self.fault_kind == "RebootNeeded"

    @property
    def is_fatal(self) -> bool:
        """The others let running work finish."""
        return self.needs_reboot or self.name in ("Reset", "Bus Reset")


NO_RECOVERY = "None"

_RESET = "reset it or reboot"
_RECOVERIES = {
    1: Recovery("Reset", "ResetNeeded", _RESET),
    2: Recovery("Reboot", "RebootNeeded", "reboot the host"),
    3: Recovery("Drain P2P", "ResetNeeded", "end the work that uses it together with other GPUs"),
    4: Recovery("Drain and Reset", "ResetNeeded", _RESET),
    5: Recovery("Recover IMEX Domain", "Fabric", "see nvidia-imex's log, and restart it on the rack's hosts"),
    6: Recovery("Bus Reset", "ResetNeeded", "reset its PCIe bus or reboot"),
    7: Recovery("System Reboot", "RebootNeeded", "reboot the host"),
}


def recovery_numbered(number: int) -> Recovery:
    return _RECOVERIES.get(number) or recovery_named(f"action {number}")


def recovery_named(name: str) -> Recovery:
    known = (each for each in _RECOVERIES.values() if each.name.lower() == name.lower())
    return next(known, Recovery(name, "ResetNeeded", _RESET))
