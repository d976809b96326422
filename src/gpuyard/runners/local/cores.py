"""Choosing the cores that are near a job's GPUs."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from gpuyard.hardware.inventory import Gpu
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.nodes import Grant


def cores_by_numa_node(
    usable: Collection[int], folder: Path = Path("/sys/devices/system/node")
) -> dict[int, set[int]]:
    return {
        int(path.parent.name.removeprefix("node")): {
            core for core in _listed(path.read_text()) if core in usable
        }
        for path in folder.glob("node[0-9]*/cpulist")
    }


def _listed(text: str) -> list[int]:
    """Read the kernel's form, such as `0-3,8`."""
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]


def near_cores(
    grant: Grant, cards: Mapping[str, Gpu], cores: Mapping[int, set[int]], machine_slots: int
) -> set[int] | None:
    """Return the cores to keep a task on, or None for all.

    The cores of a NUMA node are divided among its cards. A task whose slots exceed the part of its own cards
    is not kept there, so that the tasks on those cores never have more slots than the cores stand for.
    """
    held = [cards[card].numa_node for card in grant.cards]
    nodes = [node for node in held if node is not None and cores.get(node)]
    if not nodes or len(nodes) < len(held):
        return None
    cards_on, total = Counter(card.numa_node for card in cards.values()), sum(map(len, cores.values()))
    part = sum(len(cores[node]) / cards_on[node] for node in nodes) * grant.share / WHOLE
    near = {core for node in nodes for core in cores[node]}
    return near if len(near) < total and grant.slots <= round(part * machine_slots / total, 6) else None
