"""Finds the faults in the report of one NVIDIA GPU."""

from collections.abc import Callable, Iterator

from gpuyard.catalog.recovery import NO_RECOVERY, recovery_named
from gpuyard.hardware.inventory import Fault
from gpuyard.hardware.numbers import decimal

FABRIC = "Fabric"

_RESET = "reset it or reboot"
_REPLACE = "have the card replaced"
_FLAGS = {
    "remapped_rows/remapped_row_failure": Fault(
        "MemoryFailed", f"a memory row could not be remapped; {_REPLACE}"
    ),
    "ecc_errors/aggregate/sram_threshold_exceeded": Fault(
        "MemoryFailed", f"its SRAM has had too many errors; {_REPLACE}"
    ),
    "ecc_errors/unrepairable_memory": Fault("MemoryFailed", f"its memory can't be repaired; {_REPLACE}"),
    "remapped_rows/remapped_row_pending": Fault(
        "ResetNeeded", f"a memory row waits to be remapped; {_RESET}"
    ),
    **dict.fromkeys(
        ("retired_pages/pending_retirement", "retired_pages/pending_blacklist"),
        Fault("ResetNeeded", f"a memory page waits to be retired; {_RESET}"),
    ),
    **dict.fromkeys(
        ("ecc_errors/channel_repair_pending", "ecc_errors/tpc_repair_pending"),
        Fault("ResetNeeded", f"a repair waits to be made; {_RESET}"),
    ),
}
# Each generation has some of these. They count since the last reset; those for the card's whole life
# would keep it out of service after it has repaired itself.
_UNCORRECTABLE = tuple(
    f"ecc_errors/volatile/{name}"
    for name in (
        *("double_bit/total", "dram_uncorrectable"),
        *("sram_uncorrectable", "sram_uncorrectable_parity", "sram_uncorrectable_secded"),
    )
)
_RECOVERY = "gpu_recovery_action"
_FABRIC = ("fabric/state", "fabric/status", "fabric/health/summary")

FAULT_PATHS = (*_FLAGS, *_UNCORRECTABLE, _RECOVERY, *_FABRIC)


def read_faults(value: Callable[[str], str | None]) -> Iterator[Fault]:
    """Yield the faults. `value` gives the text at a path of the report, or None if there is none."""
    yield from dict.fromkeys(fault for path, fault in _FLAGS.items() if value(path) == "Yes")
    if errors := sum(decimal(value(path)) or 0 for path in _UNCORRECTABLE):
        yield Fault("MemoryErrors", f"uncorrectable memory errors since its last reset: {errors}; {_RESET}")
    if (action := value(_RECOVERY)) not in (None, NO_RECOVERY):
        recovery = recovery_named(str(action))
        text = f"the driver asks for a recovery ({action}); {recovery.fix}"
        yield Fault(recovery.fault_kind, text, recovery.is_fatal)
    state, status, summary = map(value, _FABRIC)
    if state not in (None, "Completed") or status not in (None, "Success"):
        detail = status if state == "Completed" else state or status
        yield Fault(FABRIC, f"it has not joined the NVLink fabric ({detail}); see the fabric manager's log")
    elif summary == "Unhealthy":
        yield Fault(FABRIC, "its NVLink fabric is unhealthy; see the fabric manager's log")
