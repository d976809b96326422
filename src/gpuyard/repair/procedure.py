"""Carries out the repair that the record names. After a crash or a reboot, it goes on where that left off."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gpuyard.common.errors import GpuyardError, HostError
from gpuyard.common.files import try_lock
from gpuyard.common.retry import Retrier
from gpuyard.common.text import listed
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.sampling.pause import sampling_paused
from gpuyard.hardware.source import scan
from gpuyard.hardware.vendors.nvidia.fabric import NVLINK
from gpuyard.hardware.vendors.nvidia.faults import FABRIC
from gpuyard.health.monitor import HealthMonitor
from gpuyard.health.record import state_folder
from gpuyard.health.repairs import EndedOrder, Repair
from gpuyard.repair import cases, gpu_settings
from gpuyard.repair.cases import Failure
from gpuyard.repair.holders import holders_of
from gpuyard.repair.programs import on_host
from gpuyard.repair.proof import prove
from gpuyard.repair.remedies import REBOOT, cards_of, diagnose, reset_command

_LET_GO_S = 30
_RESET_S = 300
_SHUT_DOWN_S = 900
_JOIN_FABRIC_S = 300


@contextmanager
def sole_repairer(wait_s: float = 0) -> Iterator[bool]:
    """Yield whether this process may act. The kernel frees the lock of one that has died."""
    (folder := state_folder(None)).mkdir(parents=True, exist_ok=True)
    lock = os.open(folder / "repair.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        yield Retrier(wait_s, first_pause_s=0.01, longest_pause_s=0.05).until(lambda: try_lock(lock))
    finally:
        os.close(lock)


class Procedure:
    """Its caller is the `sole_repairer`, and the monitor is for this machine itself."""

    def __init__(self, monitor: HealthMonitor) -> None:
        self._monitor = monitor

    @property
    def _repair(self) -> Repair:
        repair = self._monitor.record.repairs.current
        assert repair
        return repair

    @property
    def _has_rebooted(self) -> bool:
        return self._repair.boot_id != self._monitor.record.boot.id

    def _gpus(self, addresses: Sequence[str]) -> list[Gpu]:
        return [gpu for gpu in self._monitor.gpus if gpu.id in addresses]

    def _read_again(self) -> None:
        self._monitor.scan = scan(None)
        self._monitor.poll()

    def run(self) -> None:
        if self._repair.stage == "acting":
            self._act()
        failures = self._restore()
        verdicts: dict[str, Failure | None] = {}
        if error := self._repair.error:
            verdicts = dict.fromkeys(self._repair.cards, Failure(error))
        elif tested := self._tested():
            verdicts = self._test([each for each in tested if each not in failures])
        with self._monitor.editing() as record:
            if self._repair.is_ordered:
                record.repairs.ended_order = EndedOrder(self._repair.id, error)
                # An order that failed has told nothing about any card.
                verdicts = {} if error else verdicts
            cases.conclude(record, cards_of(self._monitor), failures | verdicts, time.time())

    def _act(self) -> None:
        error = None
        if not self._has_rebooted:
            self._save_settings()
            try:
                self._reset() if self._repair.step == "reset" else _reboot()
            except HostError as failure:
                error = str(failure)
        with self._monitor.editing() as record:
            self._repair.stage, self._repair.error = "testing", error
            if self._has_rebooted:
                record.repairs.add_event("HostRebooted", "the host has rebooted")
            elif error and self._repair.is_ordered:
                record.repairs.add_event("GPURepairFailed", f"the host did not reboot: {error}")
            elif not error:
                for gpu in self._gpus(self._repair.affected):
                    record.boot.forget_cured(gpu)

    def _save_settings(self) -> None:
        # What was stored before a crash is what the GPU had before anything was changed.
        gpus = [gpu for gpu in self._gpus(self._repair.affected) if gpu.id not in self._repair.settings]
        settings = {
            gpu.id: gpu_settings.read_settings(gpu, self._monitor.gpus)
            for gpu in gpus
            if gpu.vendor == "nvidia"
        }
        holders = holders_of(self._gpus(self._repair.affected)) if self._repair.step == "reset" else []
        with self._monitor.editing():
            self._repair.settings |= settings
            units = {*self._repair.stopped_units, *(each.unit for each in holders if each.unit)}
            self._repair.stopped_units = sorted(units)

    def _reset(self) -> None:
        repair, gpus = self._repair, self._gpus(self._repair.affected)
        if not (faulty := self._gpus(repair.cards)):
            raise HostError("the GPU has left the PCI bus")
        with sampling_paused():
            if repair.stopped_units:
                on_host("systemctl", "stop", *repair.stopped_units)
            for gpu in gpus:
                if gpu.id in repair.settings and repair.settings[gpu.id].is_persistent:
                    # If this fails, the reset says what is wrong.
                    with suppress(HostError):
                        gpu_settings.set_persistence(gpu, False)
            Retrier(_LET_GO_S, first_pause_s=0.05, longest_pause_s=1).until(lambda: not holders_of(gpus))
            # AMD's driver would reset a GPU in use.
            if users := [each for each in holders_of(gpus) if each.must_be_awaited]:
                raise HostError(f"{listed(users)} has opened the GPU meanwhile")
            on_host(*reset_command(faulty[0], gpus), timeout_s=_RESET_S)

    def _restore(self) -> dict[str, Failure | None]:
        """Put back what the GPUs have forgotten, also after a step that failed."""
        failures: dict[str, Failure | None] = {}
        self._read_again()
        has_new_devices = has_new_instances = False
        for gpu in self._gpus(list(self._repair.settings)):
            saved = self._repair.settings[gpu.id]
            if gpu.view.is_lost:
                continue
            has_new_devices |= list(gpu.view.device_nodes) != saved.device_nodes
            try:
                if saved.is_persistent:
                    gpu_settings.set_persistence(gpu, True)
                # After a reboot, the layout that `apply` has planned may be a new one.
                if not (self._has_rebooted and gpu_settings.is_mig_set_at_boot(gpu)):
                    has_new_instances |= gpu_settings.restore_mig(gpu, saved.mig_devices)
                    # A crash may have come between the layout and the spec.
                    has_new_devices |= bool(saved.mig_devices)
            except GpuyardError as error:
                # A further step would no longer know the layout.
                layout = f" ({listed(saved.mig_devices)})" if saved.mig_devices else ""
                failures[gpu.id] = Failure(
                    f"its settings{layout} could not be restored: {error}", is_final=True
                )
        if has_new_instances:
            self._read_again()
        try:
            if self._repair.stopped_units:
                on_host("systemctl", "start", "--no-block", *self._repair.stopped_units)
            if has_new_devices:
                gpu_settings.rewrite_cdi_specs(self._monitor.gpus)
        except HostError as error:
            failure = Failure(f"the host's set-up could not be restored: {error}", is_final=True)
            failures = dict.fromkeys(self._repair.cards, failure) | failures
        return failures

    def _tested(self) -> list[str]:
        """A reset has disturbed the linked GPUs too. After a reboot, those that had a fault are tested."""
        repairs = self._monitor.record.repairs
        states = {case.address: case.state for case in repairs.cases}
        if self._repair.step == "reboot":
            return [address for address, state in states.items() if state == "open"]
        return [each for each in self._repair.affected if states.get(each) != "needs_service"]

    def _test(self, addresses: list[str]) -> dict[str, Failure | None]:
        def has_joined_the_fabric() -> bool:
            faults = (fault for gpu in self._gpus(addresses) for fault in gpu.view.faults)
            if is_joining := any(fault.kind in (FABRIC, NVLINK) for fault in faults):
                self._read_again()
            return not is_joining

        Retrier(_JOIN_FABRIC_S, first_pause_s=1).until(has_joined_the_fabric)
        with self._monitor.editing() as record:
            for gpu in self._gpus(addresses):
                record.repairs.add_event("GPUTestStarted", f"testing {gpu.label} at {gpu.id}")
                if self._repair.step == "reset":
                    record.boot.accept_counters(gpu)
        verdicts = {address: self._remaining_fault(address) for address in addresses}
        for gpu in self._gpus([address for address, fault in verdicts.items() if not fault]):
            verdicts[gpu.id] = prove(gpu)
        # The test itself may bring a fault to light.
        self._read_again()
        return {address: failure or self._remaining_fault(address) for address, failure in verdicts.items()}

    def _remaining_fault(self, address: str) -> Failure | None:
        card = cards_of(self._monitor).get(address)
        found = diagnose(card, self._monitor.record) if card else None
        return Failure(cases.summary(found[1].text), found[0] == "service") if found else None


def _reboot() -> None:
    """Return only by an error. The shutdown ends this process."""
    try:
        on_host(*REBOOT)
    except HostError:
        # The shutdown may have cut it off, or may have begun before a restart of this process.
        if not _is_shutting_down():
            raise
    time.sleep(_SHUT_DOWN_S)
    raise HostError(f"the host is still up {_SHUT_DOWN_S // 60} minutes after `{' '.join(REBOOT)}`")


def _is_shutting_down() -> bool:
    try:
        on_host("systemctl", "is-system-running")
    except HostError as error:
        return str(error).endswith("stopping")
    return False
