"""Compares what a burn-in has measured, to find the cards and links that are slower than their like."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from gpuyard.hardware.inventory import Inventory
from gpuyard.health.kernel_test import Target
from gpuyard.health.probe import Outcome

# Each test's unit, and the share of its like's speed below which it is slow. Healthy cards differ by a few
# percent. A link that has lost a generation or half its lanes has half the speed.
_TESTS = {
    "compute": ("GFLOP/s", 0.9),
    "memory": ("GB/s", 0.9),
    "host": ("GB/s", 0.7),
    "peer": ("GB/s", 0.85),
}


@dataclass(frozen=True)
class Speed:
    test: str
    devices: tuple[str, ...]
    """One GPU or MIG device, or the two ends of a link."""
    kind: tuple[str | None, ...]
    """What its like have in common."""
    value: float
    error: str | None = None
    usual: float | None = None
    """The median of its like, if it has any."""

    @property
    def unit(self) -> str:
        return _TESTS[self.test][0]

    @property
    def is_slow(self) -> bool:
        return bool(self.error) or self.value < (self.usual or 0) * _TESTS[self.test][1]

    def __str__(self) -> str:
        subjects = {"host": "the link from the host to {}", "peer": "the link between {} and {}"}
        subject = subjects.get(self.test, f"the {self.test} of {{}}").format(*self.devices)
        if self.error:
            return f"{subject} failed: {self.error}"
        return f"{subject} is slow: {self.value:,.1f} {self.unit}, where its like reach {self.usual:,.1f}"

    def to_json(self) -> dict[str, object]:
        names = ("test", "devices", "value", "usual", "unit", "error")
        return {name: getattr(self, name) for name in names} | {"slow": self.is_slow}


def compare(inventory: Inventory, targets: Sequence[Target], outcomes: Sequence[Outcome]) -> list[Speed]:
    speeds = [each for pair in zip(targets, outcomes, strict=True) for each in _measured(inventory, *pair)]
    return [replace(each, usual=_usual(each, speeds)) for each in speeds]


def _usual(speed: Speed, speeds: Sequence[Speed]) -> float | None:
    like = (each for each in speeds if (each.test, each.kind) == (speed.test, speed.kind))
    values = [each.value for each in like if each is not speed and not each.error]
    return median(values) if values else None


def _measured(inventory: Inventory, target: Target, outcome: Outcome) -> Iterator[Speed]:
    gpu, mig_device = target
    profile = next((each.profile for each in gpu.view.partitions if each.uuid == mig_device), None)
    # The SXM and PCIe cards of one model differ in speed.
    kind = (gpu.label, gpu.device_id, profile)
    for test, value in outcome.get("speeds", {}).items():
        if value:
            yield Speed(test, (mig_device or gpu.id,), kind, value)
    for peer in inventory.gpus:
        if measured := outcome.get("peers", {}).get(peer.id):
            ends = (*sorted((gpu.label, peer.label)), inventory.link(gpu, peer))
            yield Speed("peer", (gpu.id, peer.id), ends, measured.get("speed", 0), measured.get("error"))
