"""Works out each GPU's faults from a scan, the kernel's log and the record, without touching the machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpuyard.catalog.recovery import recovery_numbered
from gpuyard.catalog.xids import XID_FIXES, xid_action, xid_title
from gpuyard.hardware.inventory import LOST, Fault, Gpu
from gpuyard.hardware.vendors.nvidia.fabric import NVLINK
from gpuyard.hardware.vendors.nvidia.faults import FABRIC
from gpuyard.health.kernel_log import OFF_THE_BUS, RECOVERY_XID, LogEvent
from gpuyard.health.record import RAS_ERRORS, Boot, LoggedXid, Record

DISABLED = "Disabled"
IN_SERVICE = "it is back in service"
GONE = Fault(
    LOST,
    "it is lost: it has gone from the PCI bus; reboot, or have `gpuyard gpu enable` forget it",
    is_fatal=True,
)

_HUNG = Fault(
    "Hung", "it has hung, and the driver could not reset it; power the host off and on", is_fatal=True
)
_WORN_OUT = Fault("MemoryFailed", "it has reached its limit of bad memory pages; have the card replaced")
# NVIDIA's catalogue gives these no standard action: auxiliary power is missing, and an NVLink has failed.
_FATAL_TO_LOOK_UP = (54, 74)


@dataclass(frozen=True)
class FaultChange:
    """The faults that a GPU has after a change. With none, it is back in service."""

    address: str
    faults: tuple[Fault, ...]

    @property
    def text(self) -> str:
        return "; ".join(fault.text for fault in self.faults) or IN_SERVICE


@dataclass(frozen=True)
class Evidence:
    """What the machine shows of its GPUs at one moment."""

    gpus: Sequence[Gpu]
    boot_id: str | None
    events: Sequence[LogEvent]
    log_position: int
    """How far the kernel's log has been read."""
    can_prove_reset: bool = True
    """False if the scan is older than the record, or if the driver as a whole gave it no answer."""


def update_record(record: Record, evidence: Evidence) -> None:
    """Add new faults from the log to the record, and remove the Xids whose GPU has been reset."""
    if record.boot.id != evidence.boot_id:
        record.boot = Boot(evidence.boot_id)
        record.repairs.end_draining()
    boot = record.boot
    boot.seen |= {gpu.id: gpu.label for gpu in evidence.gpus}
    record.repairs.follow_cards(evidence.gpus)
    # A card that did not come back from a reboot is still missed.
    boot.seen = {
        each.address: each.model for each in record.repairs.cases if each.state != "closed"
    } | boot.seen
    before = dict(boot.xids), dict(boot.logged)
    for event in evidence.events:
        if event.position > boot.log_position:
            _apply_event(record, event, evidence.gpus)
    boot.xids = {gpu: each for gpu, each in boot.xids.items() if each.xid not in record.ignored_xids}
    for gpu in evidence.gpus:
        if evidence.can_prove_reset and (logged := boot.xids.get(gpu.id)):
            kinds = {fault.kind for fault in gpu.view.faults} - {FABRIC, NVLINK}
            # A GPU that hung and answers again has not been reset. One that is back on the bus has.
            if kinds - {LOST} or (kinds and logged.xid == OFF_THE_BUS):
                logged.is_confirmed = True
            elif logged.is_confirmed and not kinds:
                del boot.xids[gpu.id]
    # Harmless events are simply read again, which saves writing the record for each.
    if (boot.xids, boot.logged) != before:
        boot.skip_log_to(evidence.log_position)


def _apply_event(record: Record, event: LogEvent, gpus: Sequence[Gpu]) -> None:
    boot = record.boot
    if event.address is None:
        boot.xids = {gpu: each for gpu, each in boot.xids.items() if _needs_reboot(each)}
        boot.logged = {gpu: each for gpu, each in boot.logged.items() if each.kind != FABRIC}
    elif event.message == "switch failed":
        # The log does not say which GPU is behind the link, and any pair's traffic may cross the switch.
        text = f"the NVSwitch {event.address} reported the fatal SXid {event.xid}; reboot the host"
        boot.logged = {
            gpu.id: Fault(FABRIC, text, is_fatal=True) for gpu in gpus if gpu.vendor == "nvidia"
        } | boot.logged
    elif event.message == "bad pages":
        boot.logged[event.address] = _WORN_OUT
    elif event.message == "uncorrectable":
        # With a count, the text is that of the GPU's counter, so that both are one fault.
        text = f"uncorrectable errors in its {event.block} block: {event.xid}; reboot"
        text = text if event.xid else "it reported an uncorrectable hardware error; reset it or reboot"
        if text not in boot.accepted.get(event.address, ()):
            boot.logged.setdefault(event.address, Fault(RAS_ERRORS, text, is_fatal=True))
    elif event.message == "reset failed":
        if boot.logged.get(event.address) != _WORN_OUT:
            boot.logged[event.address] = _HUNG
    elif event.message == "reset succeeded":
        if boot.logged.get(event.address) == _HUNG:
            del boot.logged[event.address]
    elif event.xid not in record.ignored_xids:
        _apply_xid(record, event.address, event)


def _apply_xid(record: Record, address: str, event: LogEvent) -> None:
    xids = record.boot.xids
    known = xids.get(address)
    if event.recovery:
        xids[address] = replace(known or LoggedXid(RECOVERY_XID), recovery=event.recovery)
    elif event.recovery is not None:
        # The driver has taken back its own request. That says nothing of another Xid.
        if known and known.xid == RECOVERY_XID:
            del xids[address]
    # A GPU's first Xid is the cause of those that follow, and is replaced only by one that needs a reboot.
    elif _is_fatal(event, record) and (
        not known or known.xid == RECOVERY_XID or xid_action(event.xid) == "reboot"
    ):
        xids[address] = LoggedXid(event.xid, recovery=known.recovery if known else 0)


def _is_fatal(event: LogEvent, record: Record) -> bool:
    action = xid_action(event.xid)
    if action == "look_up" and (event.is_fatal or event.xid in _FATAL_TO_LOOK_UP):
        return True
    return action in ("reset_gpu", "reboot") or event.xid in record.fatal_xids


def _needs_reboot(logged: LoggedXid) -> bool:
    return xid_action(logged.xid) == "reboot" or recovery_numbered(logged.recovery).needs_reboot


def _xid_fault(logged: LoggedXid) -> Fault:
    action = xid_action(logged.xid)
    if _needs_reboot(logged):
        fix = XID_FIXES["reboot"]
    elif action == "reset_gpu":
        fix = "reset it with `gpuyard gpu repair`, or reboot"
    elif logged.recovery:
        fix = f"{recovery_numbered(logged.recovery).fix}, then `gpuyard gpu enable` it"
    else:
        fix = f"{XID_FIXES.get(action, XID_FIXES['look_up'])}, then `gpuyard gpu enable` it"
    is_fatal = logged.xid != RECOVERY_XID or recovery_numbered(logged.recovery).is_fatal
    return Fault("Xid", f"it reported {xid_title(logged.xid)}; {fix}", is_fatal)


def faults_of(gpu: Gpu, record: Record) -> Iterator[Fault]:
    """Yield the GPU's faults: from an administrator, from the kernel's log, and from its driver."""
    for each in record.disabled:
        if each.is_about(gpu):
            yield Fault(DISABLED, f"it was disabled on {each.since}: {each.reason}")
    if logged := record.boot.xids.get(gpu.id):
        yield _xid_fault(logged)
    if (message := record.boot.logged.get(gpu.id)) and message not in gpu.view.faults:
        yield message
    yield from (fault for fault in gpu.view.faults if fault.text not in record.boot.accepted.get(gpu.id, ()))
