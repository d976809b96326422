"""Builds the node's conditions. Each GPU in trouble gets a line, and each changed line an event."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpuyard.agent.offer import Offer
from gpuyard.common.text import counted, printable
from gpuyard.hardware.inventory import Fault
from gpuyard.health.links import LINK_FAULTS
from gpuyard.health.repairs import REPAIR
from gpuyard.kube.names import HEALTHY, LINKED, OFFERED, WORKING
from gpuyard.kube.node import Condition

_LINE = re.compile(r"^(\S+ at \S+): .*", re.MULTILINE)
_EVENT_REASONS = {
    HEALTHY: ("GPUUnhealthy", "GPURecovered", "is healthy again"),
    OFFERED: ("GPUWithheld", "GPUReleased", "is no longer withheld"),
}


@dataclass(frozen=True)
class NodeEvent:
    is_warning: bool
    reason: str
    message: str


def conditions(offer: Offer) -> dict[str, Condition | None]:
    """Return the conditions by their type. On a node without GPUs, each is None."""
    if not offer.health.gpus and not offer.health.faults:
        return dict.fromkeys((HEALTHY, WORKING, LINKED, OFFERED))
    return {
        HEALTHY: _healthy(offer),
        WORKING: _free_of(offer, "FatalFault", lambda fault: fault.is_fatal),
        LINKED: _free_of(offer, "LinkDown", lambda fault: fault.kind in LINK_FAULTS),
        OFFERED: _offered(offer),
    }


def _line(model: str, address: str, text: str) -> str:
    return printable(f"{model} at {address}: {text}")


def _healthy(offer: Offer) -> Condition:
    if faults := offer.health.faults:
        lines = [
            _line(model, address, "; also, ".join(each.text for each in gpu_faults))
            for address, (model, gpu_faults) in sorted(faults.items())
        ]
        kinds = {gpu_faults[0].kind for _, gpu_faults in faults.values()}
        return Condition("False", kinds.pop() if len(kinds) == 1 else "SeveralFaults", "\n".join(lines))
    if offer.reading.stale_reason:
        return Condition("Unknown", "NoReading", printable(offer.reading.stale_reason))
    return Condition("True", "NoFault", f"no fault on {counted(len(offer.health.gpus), 'GPU')}")


def _free_of(offer: Offer, reason: str, is_meant: Callable[[Fault], bool]) -> Condition:
    """The queue's server reads these lines, to save the jobs that hold those GPUs."""
    lines = [
        _line(model, address, fault.text)
        for address, (model, faults) in sorted(offer.health.faults.items())
        if (fault := next(filter(is_meant, faults), None))
    ]
    return Condition("False", reason, "\n".join(lines)) if lines else Condition("True", f"No{reason}", "")


def _offered(offer: Offer) -> Condition:
    withheld = {
        each.unit.gpu.id: each for each in offer.devices if each.withheld and not each.unit.gpu.faults
    }
    if lines := [
        _line(each.unit.gpu.label, address, str(each.withheld)) for address, each in withheld.items()
    ]:
        return Condition("False", "Withheld", "\n".join(lines))
    return Condition("True", "Offered", f"every healthy GPU is offered, in the mode {offer.settings.mode}")


def events(kind: str, old: Condition | None, new: Condition | None) -> Iterator[NodeEvent]:
    # A repair has events of its own, and holds healthy GPUs too.
    if kind not in _EVENT_REASONS or (new and new.reason == REPAIR):
        return
    before, after = (
        {found[1]: found[0] for found in _LINE.finditer(each.message if each else "")} for each in (old, new)
    )
    worse, better, recovery = _EVENT_REASONS[kind]
    yield from (NodeEvent(True, worse, line) for gpu, line in after.items() if before.get(gpu) != line)
    yield from (NodeEvent(False, better, f"{gpu} {recovery}") for gpu in before if gpu not in after)
