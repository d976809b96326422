"""The part of health.json that describes repairs. It outlasts a reboot, and keeps unproven GPUs from work."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.hardware.inventory import Fault, Gpu
from gpuyard.health.repair_policy import Policy, Step

REPAIR = "Repair"
NEEDS_SERVICE = "NeedsService"

Reason = Literal[
    "GPUResetStarted",
    "HostRebootStarted",
    "HostRebooted",
    "GPUTestStarted",
    "GPURepaired",
    "GPURepairFailed",
    "GPUNeedsService",
]

_EVENTS_KEPT = 100


@dataclass
class Case:
    """A card that has needed a repair. The case is opened again for its next fault."""

    address: str
    uuid: str | None
    model: str
    fault: str = ""
    state: Literal["open", "closed", "needs_service"] = "open"
    note: str = ""
    """Why the last step failed, or why the card needs service."""
    opened_at: float = 0
    incident: str = ""
    """Names the fault for the circuit breaker. Faults that one step cures have one name."""
    repaired_at: float = 0
    """When it last returned after a reset or a reboot."""
    tries: list[float] = field(default_factory=list)

    def is_about(self, address: str, uuid: str | None) -> bool:
        return self.uuid == uuid if self.uuid and uuid else self.address == address


@dataclass
class GpuSettings:
    """What a GPU forgets at a reset."""

    is_persistent: bool
    mig_devices: list[str | None]
    """Their profiles."""
    device_nodes: list[str]


@dataclass
class Repair:
    """The step that is under way on this machine. Each stage is stored before it begins."""

    id: str
    step: Step
    cards: list[str]
    """The GPUs that it is meant to cure. A reboot that a manager has ordered may have none."""
    affected: list[str]
    """All GPUs that it disturbs."""
    is_ordered: bool = False
    stage: Literal["draining", "acting", "testing"] = "draining"
    boot_id: str | None = None
    """The boot in which it began to act."""
    settings: dict[str, GpuSettings] = field(default_factory=dict)
    stopped_units: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Event:
    number: int
    time: float
    reason: Reason
    text: str

    @property
    def is_warning(self) -> bool:
        return self.reason in ("GPURepairFailed", "GPUNeedsService")


@dataclass(frozen=True)
class EndedOrder:
    """A manager's order to reboot, and why it was not carried out, if it was not."""

    id: str
    error: str | None


@dataclass
class Repairs:
    policy: Policy = field(default_factory=Policy)
    """A copy of the settings in force, for `gpuyard gpu status`."""
    cases: list[Case] = field(default_factory=list)
    current: Repair | None = None
    ended_at: dict[str, float] = field(default_factory=dict)
    """When a repair last let go of each GPU. An older scan shows it as it no longer is."""
    ended_order: EndedOrder | None = None
    events: list[Event] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)
    """How many events there have been, by reason."""

    @classmethod
    def from_json(cls, stored: Json) -> "Repairs":
        if current := stored["current"]:
            settings = {address: GpuSettings(**each) for address, each in current["settings"].items()}
            current = Repair(**current | {"settings": settings})
        return cls(
            Policy(**stored["policy"]),
            [Case(**each) for each in stored["cases"]],
            current,
            stored["ended_at"],
            stored["ended_order"] and EndedOrder(**stored["ended_order"]),
            [Event(**each) for each in stored["events"]],
            stored["totals"],
        )

    def case_of(self, address: str) -> Case | None:
        return next((each for each in self.cases if each.address == address), None)

    def add_event(self, reason: Reason, text: str) -> None:
        self.totals[reason] = self.totals.get(reason, 0) + 1
        event = Event(sum(self.totals.values()), time.time(), reason, text)
        self.events = [*self.events, event][-_EVENTS_KEPT:]

    @property
    def count_begun(self) -> int:
        return self.totals.get("GPUResetStarted", 0) + self.totals.get("HostRebootStarted", 0)

    def end_draining(self) -> None:
        """Free the GPUs that wait for a step. If that is still due, its repairer takes them again."""
        if self.current and self.current.stage == "draining":
            self.current = None

    def forget(self, address: str) -> None:
        self.end_draining()
        self.cases = [each for each in self.cases if each.address != address]

    def follow_cards(self, gpus: Sequence[Gpu]) -> None:
        """Keep each case with its card in another slot, and drop it when another card has replaced that."""
        for case in list(self.cases):
            if gpu := next((each for each in gpus if case.is_about(each.id, each.view.uuid)), None):
                case.address = gpu.id
            elif any(each.id == case.address for each in gpus):
                self.cases.remove(case)

    def faults(self, address: str, has_others: bool, scanned_at: float) -> Iterator[Fault]:
        """Yield what keeps a GPU from work on account of a repair."""
        case, repair = self.case_of(address), self.current
        if case and case.state == "needs_service":
            remedy = "`gpuyard gpu report` gathers what its vendor asks for"
            yield Fault(NEEDS_SERVICE, f"it needs service, since {case.note}; {remedy}")
        elif repair and address in repair.affected:
            yield Fault(REPAIR, _progress(repair, address))
        elif case and case.state == "open" and (case.note or not has_others):
            yield Fault(REPAIR, case.note or "it waits for a test")
        elif scanned_at <= self.ended_at.get(address, 0):
            yield Fault(REPAIR, "its repair has ended, and it is being read again")


def _progress(repair: Repair, address: str) -> str:
    if repair.stage == "testing":
        return (
            "it is being tested"
            if repair.step != "reboot" or address in repair.cards
            else "it is being set up"
        )
    if repair.step == "reboot":
        if repair.stage == "draining":
            return "its host reboots once it is empty"
        return (
            "its host is rebooting; afterwards the agent, the system service or `gpuyard gpu repair` goes on"
        )
    if repair.stage == "acting":
        return "it is being reset"
    return f"it is reset once all of {listed(repair.affected)} are free, since they are linked"
