"""The resources that nodes have, how much of them is free, and the part that a task is granted."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from operator import add, attrgetter, sub
from typing import NamedTuple

from gpuyard.catalog.matching import matches
from gpuyard.common.versions import parse_version
from gpuyard.hardware.links import Links
from gpuyard.jobs.patterns import evaluate
from gpuyard.jobs.types import WHOLE, ResourceRequest
from gpuyard.scheduler.availability import GpuFault, Unavailability
from gpuyard.scheduler.ranking import Pricer, Ranking

GLOBAL = "global"
"""The node that holds what belongs to the whole cluster, such as licences."""
SLOTS, MEMORY = 0, 1
# Drivers keep some memory back, so a 16 GB card reports 15 GiB.
_MEMORY_TOLERANCE = 0.93
_MOST_REMEMBERED_TRAITS = 4096
_MOST_REMEMBERED_GRANTS = 1024
# These are the fields of a request that `Card.suits` reads.
_card_traits = attrgetter(
    "vendor", "model", "mig", "integrated", "compute_capability", "gpu_share", "gpu_memory_mib"
)


@dataclass(frozen=True)
class Card:
    """A GPU, or one MIG instance."""

    id: str
    vendor: str
    model: str
    names: tuple[str, ...] = ()
    pci_ids: str | None = None
    memory_mib: int | None = None
    compute_capability: str | None = None
    integrated: bool = False
    mig: str | None = None
    problem: str | None = None
    portion: int | None = None
    """The thousandths of a GPU that the card stands for if it can't be divided, as a time-share can't."""

    def is_model(self, expression: str) -> bool:
        # A full name can have brackets of its own.
        return self._is_called(expression.lower()) or evaluate(expression.lower(), self._is_called)

    def _is_called(self, query: str) -> bool:
        names = (self.model, *self.names)
        if {"|", "&", "!"} & set(query):
            return False
        if "*" not in query:
            return query == self.pci_ids or matches(query, names, self.memory_mib)
        spellings = {spelling for name in names for spelling in (name, re.sub(r"\W", "", name))}
        return any(fnmatchcase(spelling.lower(), query) for spelling in spellings)

    def suits(self, request: ResourceRequest) -> bool:
        if (
            self.problem
            or request.vendor not in (None, self.vendor)
            or request.gpu_share > (self.portion or WHOLE)
        ):
            return False
        if bool(self.mig) != bool(request.mig) or not fnmatchcase(self.mig or "", request.mig or ""):
            return False
        if (self.memory_mib or 0) * request.gpu_share / WHOLE < request.gpu_memory_mib * _MEMORY_TOLERANCE:
            return False
        if request.compute_capability and _capability(self.compute_capability) < _capability(
            request.compute_capability
        ):
            return False
        # A job that names an integrated GPU's model may have that GPU.
        return self.is_model(request.model) if request.model else request.integrated or not self.integrated


def _capability(text: str | None) -> tuple[int, ...]:
    return (*parse_version(text or ""), 0, 0)[:2]


class Grant(NamedTuple):
    """The resources that one task holds on one node."""

    node: str
    slots: int = 0
    memory_mib: int = 0
    cards: tuple[str, ...] = ()
    share: int = WHOLE
    counted: tuple[tuple[str, int], ...] = ()


Amounts = tuple[int, ...]
"""The amounts of slots, memory, each counted resource and each card, in the order that a shape gives."""


class Shape:
    """The hardware of a node. Nodes that share a shape and have the same amounts free are examined once."""

    def __init__(
        self,
        slots: int,
        memory_mib: int,
        cards: tuple[Card, ...] = (),
        links: Links | None = None,
        counted: Mapping[str, int] = {},
        domains: tuple[str | None, ...] = (),
    ) -> None:
        """`domains` are the parts of the network that it is in, from the smallest to the largest."""
        self.domains = domains
        self.slots, self.memory_mib, self.links, self.counted = slots, memory_mib, links or {}, counted
        self.counted_at = {name: place for place, name in enumerate(counted, 2)}
        self.first_card = 2 + len(counted)
        self.cards = dict(enumerate(cards, self.first_card))
        self._card_at = {card.id: place for place, card in self.cards.items()}
        usable = (0 if card.problem else WHOLE for card in cards)
        self.idle = FreeResources(self, (slots, memory_mib, *counted.values(), *usable), slots)
        self.vendors = frozenset(card.vendor for card in cards)
        self._amounts: dict[tuple[object, ...], Amounts] = {}
        self._suitable: dict[object, tuple[tuple[int, ...], ...]] = {}

    def suitable(self, request: ResourceRequest) -> tuple[tuple[int, ...], ...]:
        """Return the indices of the cards that suit, grouped by vendor, because a job can't mix vendors."""
        if (traits := _card_traits(request)) not in self._suitable:
            if len(self._suitable) > _MOST_REMEMBERED_TRAITS:
                self._suitable.clear()
            by_vendor: dict[str, list[int]] = {}
            for at, card in self.cards.items():
                if card.suits(request):
                    by_vendor.setdefault(card.vendor, []).append(at)
            self._suitable[traits] = tuple(map(tuple, by_vendor.values()))
        return self._suitable[traits]

    def amounts(self, grant: Grant) -> Amounts:
        """Convert a grant to amounts, leaving out whatever the node has lost since it was made."""
        if (known := self._amounts.get(key := grant[1:])) is None:
            if len(self._amounts) > _MOST_REMEMBERED_GRANTS:
                self._amounts.clear()
            known = self._amounts[key] = self._convert(grant)
        return known

    def _convert(self, grant: Grant) -> Amounts:
        amounts = [grant.slots, grant.memory_mib] + [0] * (len(self.idle.amounts) - 2)
        for name, count in grant.counted:
            if name in self.counted_at:
                amounts[self.counted_at[name]] = count
        for card in grant.cards:
            if (at := self._card_at.get(card)) is not None:
                amounts[at] = WHOLE if self.cards[at].portion else grant.share
        return tuple(amounts)

    def has_cards(self, cards: Iterable[str]) -> bool:
        return all(card in self._card_at for card in cards)


class FreeResources(NamedTuple):
    """A node's state: what it has free. An amount is below zero if it is promised while still in use."""

    shape: Shape
    amounts: Amounts
    vacant_slots: int
    """The slots that it has free when it runs none of the queue's tasks."""

    @property
    def most_of_a_card(self) -> int:
        return max(self.amounts[self.shape.first_card :] or (0,))

    def count_of(self, name: str) -> int:
        return self.amounts[self.shape.counted_at[name]] if name in self.shape.counted else 0

    def plus(self, amounts: Amounts) -> "FreeResources":
        return FreeResources(self.shape, tuple(map(add, self.amounts, amounts)), self.vacant_slots)

    def minus(self, amounts: Amounts) -> "FreeResources":
        return FreeResources(self.shape, tuple(map(sub, self.amounts, amounts)), self.vacant_slots)

    def at_most(self, other: "FreeResources") -> "FreeResources":
        return FreeResources(self.shape, tuple(map(min, self.amounts, other.amounts)), self.vacant_slots)


@dataclass(frozen=True)
class Node:
    name: str
    shape: Shape
    unavailable: tuple[Unavailability, ...] = ()
    others_slots: int = 0
    others_memory_mib: int = 0
    gpu_faults: tuple[GpuFault, ...] = ()

    @cached_property
    def withheld(self) -> dict[str, Unavailability]:
        """The cards that take no new work, each with the reason."""
        return {gpu: each for each in reversed(self.unavailable) for gpu in each.gpus}

    @cached_property
    def is_planned(self) -> bool:
        return any(each.kind == "planned" for each in self.unavailable)

    def closure(self, queue: str | None = None) -> Unavailability | None:
        """Return the reason why nothing may start here, in any queue or in the one that is named."""
        for each in self.unavailable:
            if not each.gpus and each.queue in (None, queue):
                return each
        return None

    @property
    def others(self) -> Grant:
        """The resources that are unavailable, or held outside the queue."""
        return Grant(self.name, self.others_slots, self.others_memory_mib, tuple(self.withheld))


class Capacity:
    """What is free on each node, with the nodes grouped by their state."""

    def __init__(self, pricer: Pricer, origin: "Capacity | None" = None) -> None:
        self.free: dict[str, FreeResources] = origin.free.copy() if origin else {}
        self.groups: dict[FreeResources, dict[str, None]] = origin.groups.copy() if origin else {}
        self.ranking: Ranking[FreeResources] = Ranking(
            pricer, self.groups, origin.ranking if origin else None
        )
        self.vendors: frozenset[str] = origin.vendors if origin else frozenset()
        """The vendors of the cards that any node has had."""
        self._unshared: set[FreeResources] = set()

    def draft(self) -> "Capacity":
        """Return a cheap copy to try placements on. Its ranking is valid until the original changes."""
        self._unshared.clear()
        return Capacity(self.ranking.pricer, self)

    def count_states(self, allowed: Callable[[str], bool]) -> list[tuple[FreeResources, int]]:
        """Return each state that the allowed hosts are in, with the number of those hosts."""
        counts = ((free, sum(map(allowed, nodes))) for free, nodes in self.groups.items())
        return [(free, count) for free, count in counts if count and free.shape.slots]

    def put(self, node: str, free: FreeResources | None) -> None:
        if old := self.free.pop(node, None):
            if len(self.groups[old]) > 1:
                del self._own(old)[node]
            else:
                del self.groups[old]
                self._unshared.discard(old)
        if free:
            self.free[node] = free
            if free not in self.groups:
                self.ranking.note_new(free)
                if not free.shape.vendors <= self.vendors:
                    self.vendors |= free.shape.vendors
            self._own(free)[node] = None

    def take(self, grant: Grant) -> None:
        if free := self.free.get(grant.node):
            self.put(grant.node, free.minus(free.shape.amounts(grant)))

    def give_back(self, grant: Grant) -> None:
        if free := self.free.get(grant.node):
            self.put(grant.node, free.plus(free.shape.amounts(grant)))

    def _own(self, free: FreeResources) -> dict[str, None]:
        """Return a group's nodes for changing. They are copied first if a draft shares them."""
        if free not in self._unshared:
            self._unshared.add(free)
            self.groups[free] = self.groups.get(free, {}).copy()
        return self.groups[free]
