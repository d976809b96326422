"""Carries out `gpuyard gpu status`, `disable` and `enable`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import date

from gpuyard.common.errors import GpuyardError, NotFoundError, RefusedError
from gpuyard.common.text import listed
from gpuyard.hardware.inventory import LOST, Fault, Gpu, GpuReading
from gpuyard.hardware.pci import parse_address
from gpuyard.hardware.source import scan
from gpuyard.health.links import forget_links
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import Disabled
from gpuyard.health.repairs import REPAIR

MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class GpuHealth:
    address: str
    model: str
    faults: tuple[Fault, ...]
    load: GpuReading
    gpu: Gpu | None = None
    """None if it was lost before anything else was known of it."""

    def to_json(self) -> dict[str, object]:
        faults = [asdict(fault) for fault in self.faults]
        return {
            "address": self.address,
            "model": self.model,
            "healthy": not faults,
            "faults": faults,
            **asdict(self.load),
        }


def health_report(monitor: HealthMonitor) -> list[GpuHealth]:
    gpus = {gpu.id: gpu for gpu in monitor.gpus}
    loads = {gpu.id: gpu.view.load for gpu in monitor.gpus}
    return [
        GpuHealth(
            address,
            monitor.record.boot.seen[address],
            faults,
            loads.get(address, GpuReading()),
            gpus.get(address),
        )
        for address, faults in monitor.faults.items()
    ]


@contextmanager
def _editing(snapshot: str | None) -> Iterator[HealthMonitor]:
    with closing(HealthMonitor(snapshot, scan(snapshot))) as monitor:
        try:
            with monitor.editing():
                yield monitor
        except (GpuyardError, PermissionError) as error:
            if isinstance(error.__cause__ or error, PermissionError):
                raise GpuyardError(f"can't write {monitor.record_file}; run this as root") from error
            raise


def _find(gpus: Sequence[Gpu], name: str) -> Gpu:
    wanted = parse_address(name) or name.lower()
    for number, gpu in enumerate(gpus):
        if wanted in (gpu.id.lower(), (gpu.view.uuid or gpu.id).lower(), str(number)):
            return gpu
    known = f"its GPUs are at {listed(gpu.id for gpu in gpus)}" if gpus else "it has none"
    raise NotFoundError(f"this machine has no GPU '{name[:80]}'; {known}")


def find_address(monitor: HealthMonitor, name: str) -> str:
    """Find a GPU as `_find` does, or one of which only the address is left."""
    address = parse_address(name.strip())
    return address if address and address in monitor.faults else _find(monitor.gpus, name.strip()).id


def disable(snapshot: str | None, name: str, reason: str) -> str:
    if len(reason) > MAX_REASON_LENGTH:
        raise RefusedError(
            f"the reason is longer than the limit of {MAX_REASON_LENGTH} characters; shorten it"
        )
    with _editing(snapshot) as monitor:
        gpu, record = _find(monitor.gpus, name.strip()), monitor.record
        record.disabled = [each for each in record.disabled if not each.is_about(gpu)]
        record.disabled.append(
            Disabled(gpu.id, gpu.view.uuid, " ".join(reason.split()), date.today().isoformat())
        )
    return f"{gpu.label} at {gpu.id} gets no new work; what runs on it goes on"


def enable(snapshot: str | None, name: str, force: bool) -> str:
    with _editing(snapshot) as monitor:
        address, record = find_address(monitor, name), monitor.record
        record.repairs.forget(address)
        record.boot.failed_steps.pop(address, None)
        if address not in {gpu.id for gpu in monitor.scan.inventory.gpus}:
            return f"{record.boot.seen.pop(address)} at {address} is gone, and now forgotten"
        gpu = _find(monitor.gpus, address)
        record.disabled = [each for each in record.disabled if not each.is_about(gpu)]
        record.boot.xids.pop(gpu.id, None)
        record.boot.logged.pop(gpu.id, None)
        forget_links(gpu, record.boot, monitor.scan.inventory)
        if force:
            record.boot.accepted[gpu.id] = [fault.text for fault in gpu.view.faults if fault.kind != LOST]
    if faults := monitor.faults[gpu.id]:
        overrule = (
            "" if faults[0].kind in (LOST, REPAIR) else "; --force overrules that until the next reboot"
        )
        raise RefusedError(
            f"{gpu.label} at {gpu.id} is enabled, but stays out of service: {faults[0].text}{overrule}"
        )
    return f"{gpu.label} at {gpu.id} is in service"
