"""Turns a Kubernetes node into a scheduler's node: what it has, what other pods hold, and what is down."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from gpuyard.batch.config.server import Config
from gpuyard.batch.runner import NodeDetails
from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_LABEL
from gpuyard.common.text import printable
from gpuyard.common.units import MIB
from gpuyard.dialects.gridengine.architectures import arch_name
from gpuyard.kube import names
from gpuyard.kube.gpu_checks import CHECKED, parse_answers
from gpuyard.runners.kubernetes.nodes.gpus import (
    Offer,
    dra_offer,
    label_number,
    missing_offers,
    plugin_offers,
)
from gpuyard.runners.kubernetes.nodes.quantities import Amounts, amounts
from gpuyard.scheduler.availability import GpuFault, Unavailability, UnavailableKind
from gpuyard.scheduler.nodes import Card, Grant, Node, Shape

_Reason = tuple[UnavailableKind, str]
_HELD: _Reason = "in_use", "held by other pods"
_UNHEALTHY: _Reason = "gpu_fault", "unhealthy"
_NOT_OFFERED: _Reason = "not_ready", "not offered, so the node's GPU agent or device plugin may be down"
_FAULT_LINE = re.compile(r"^.+? at (\S+): (.*)$", re.MULTILINE)
_FENCE = "node.kubernetes.io/out-of-service"


class Tenant(NamedTuple):
    """A pod that is not the queue's."""

    held: Amounts
    is_resident: bool
    """It belongs to a DaemonSet or the kubelet, so what it holds never comes free."""


@dataclass
class Host:
    """What is known of one node. Its pods and slices may be reported before the node itself is."""

    name: str
    labels: dict[str, str] = field(default_factory=dict)
    exists: bool = False
    tenants: dict[str, Tenant] = field(default_factory=dict)
    slices: dict[str, Json] = field(default_factory=dict)
    claimed: dict[str, str] = field(default_factory=dict)
    """For each DRA device that is allocated outside the queue, the name of its claim."""
    grants: list[Grant] = field(default_factory=list)
    backoff: tuple[float, str] = (0, "")
    """Until when the node gets no pods, and why."""
    offers: dict[str, Offer] = field(default_factory=dict)
    node: Node | None = None
    millicores_per_slot: int = 1000
    fault_count: int = 0
    """How often a GPU of the node has been seen to fail."""
    _spec: Json = field(default_factory=dict)
    _status: Json = field(default_factory=dict)

    def update(self, stored: Json | None) -> None:
        self.exists, faults_before = bool(stored), self._faults()
        if stored:
            self.labels, self._spec = stored["metadata"].get("labels", {}), stored.get("spec", {})
            kept = ("capacity", "allocatable", "conditions", "features", "nodeInfo")
            self._status = {key: value for key, value in stored.get("status", {}).items() if key in kept}
        self.read_offers()
        self.fault_count += bool(self._faults() - faults_before)

    def _faults(self) -> Counter[str]:
        """Count the GPUs that the agent names as faulty, and those that a device plugin no longer offers."""
        usable = amounts(self._status.get("allocatable", {}))
        # A resource with no usable device at all is that of a plugin that has left.
        lost = Counter({name: count for name, count in self._lacking(usable).items() if usable[name]})
        return Counter(address for address, _ in self._named_in(names.HEALTHY)) + lost

    def _named_in(self, condition: str) -> list[tuple[str, str]]:
        """The address and the fault of each GPU for which one of the agent's conditions does not hold."""
        stored = self._condition(condition)
        lines = _FAULT_LINE.findall(stored.get("message", "")) if stored.get("status") == "False" else ()
        return [(address, printable(text)) for address, text in lines]

    def _lacking(self, allocatable: Amounts) -> dict[str, int]:
        """How many devices of each extended resource can't be had."""
        listed = Counter(each.resource for each in self.offers.values() if each.resource)
        # A kubelet takes up to ten seconds to count a device as unhealthy, and the agent's word comes first.
        faulty = len(self._named_in(names.HEALTHY)) if len(listed) == 1 else 0
        gpus = max(1, label_number(self.labels.get(names.COUNT_LABEL)) or listed.total())
        return {
            name: max(total - allocatable[name], faulty * (total // gpus)) for name, total in listed.items()
        }

    def _gpu_faults(self) -> tuple[GpuFault, ...]:
        fatal = (GpuFault(*each) for each in self._named_in(names.WORKING))
        return (*fatal, *(GpuFault(*each, is_fatal=False) for each in self._named_in(names.LINKED)))

    def memory_share(self, grant: Grant) -> int:
        """The bytes of the node's memory that are in proportion to a grant's slots or GPUs."""
        if not self.node:
            return 0
        shape = self.node.shape
        part = max(grant.slots / max(1, shape.slots), len(grant.cards) / max(1, len(shape.cards)))
        return int(shape.memory_mib * part) * MIB

    def read_offers(self) -> None:
        newest = max((each["pool"]["generation"] for each in self.slices.values()), default=0)
        devices = [
            device
            for _, each in sorted(self.slices.items())
            if each["pool"]["generation"] == newest
            for device in each.get("devices", ())
        ]
        # A kubelet goes on listing the devices of a plugin that has left, none of them allocatable.
        capacity = self._status.get("allocatable" if devices else "capacity", {})
        offers = [*map(dra_offer, devices), *plugin_offers(capacity, self.labels)]
        usable = amounts(self._status.get("allocatable", {}))
        if not any(offer.resource and usable[offer.resource] for offer in offers):
            offers += missing_offers(offers, self.labels)
        self.offers = {offer.card.id: offer for offer in offers}

    def _condition(self, kind: str) -> Json:
        return next((each for each in self._status.get("conditions", ()) if each["type"] == kind), {})

    @property
    def has_agent(self) -> bool:
        return bool(self._condition(names.WORKING))

    @property
    def check_answers(self) -> dict[str, str]:
        return parse_answers(self._condition(CHECKED).get("message", ""))

    @property
    def is_fenced(self) -> bool:
        """Whether an administrator has declared that nothing runs there, by deleting or tainting the node."""
        is_tainted = any(each["key"] == _FENCE for each in self._spec.get("taints", ()))
        return not self.exists or (is_tainted and self._condition("Ready").get("status") != "True")

    @property
    def is_unreachable(self) -> bool:
        return self._condition("Ready").get("status") == "Unknown" and not self.is_fenced

    def has_resource(self, name: str) -> bool:
        return amounts(self._status.get("allocatable", {}))[name] > 0

    @property
    def has_strict_groups(self) -> bool:
        return bool(self._status.get("features", {}).get("supplementalGroupsPolicy"))

    @property
    def arch(self) -> str:
        return arch_name(self.labels.get("kubernetes.io/arch", "amd64"))

    @property
    def is_overbooked(self) -> bool:
        """Whether other pods have taken what was meant for one of the queue's tasks."""
        if not self.node:
            return True
        free = self.node.shape.idle
        for grant in (self.node.others, *self.grants):
            free = free.minus(free.shape.amounts(grant))
        return min(free.amounts) < 0

    def as_node(self, config: Config) -> Node | None:
        """Return the node for the scheduler, or None if the queue does not use it."""
        settings = config.kubernetes
        is_linux = self.labels.get("kubernetes.io/os", "linux") == "linux"
        if not (self.exists and is_linux and settings.node_selector.items() <= self.labels.items()):
            return None
        usable, others = amounts(self._status.get("allocatable", {})), Amounts()
        for tenant in self.tenants.values():
            others.update(tenant.held)
            if tenant.is_resident:
                for name in ("cpu", "memory"):
                    usable[name] -= tenant.held[name]
                    others[name] -= tenant.held[name]
        slots, self.millicores_per_slot = slots_of(usable["cpu"], config)
        memory_mib = max(0, usable["memory"] // MIB)
        offers = tuple((each.card, each.link_group) for each in self.offers.values())
        domains = tuple(map(self.labels.get, settings.gangs.topology_labels))
        withheld = self._withheld(usable, others)
        unavailable = []
        for kind, text in sorted(set(withheld.values())):
            cards = tuple(card for card, reason in withheld.items() if reason == (kind, text))
            unavailable.append(Unavailability(self.name, kind, "kubernetes", text, cards))
        if closure := self._closure(settings.tolerations):
            unavailable.append(Unavailability(self.name, "not_ready", "kubernetes", closure))
        return Node(
            self.name,
            shape_of(slots, memory_mib, offers, tuple(config.counts(per_host=True).items()), domains),
            tuple(unavailable),
            others_slots=max(0, slots - (usable["cpu"] - others["cpu"]) // self.millicores_per_slot),
            others_memory_mib=-(-others["memory"] // MIB),
            gpu_faults=self._gpu_faults(),
        )

    def _withheld(self, allocatable: Amounts, others: Amounts) -> dict[str, _Reason]:
        """Return the cards that the queue can't use now, each with the reason."""
        offers = self.offers.values()
        offers_any = any(each.device or allocatable[each.resource or ""] for each in offers)
        has_fault = self._condition(names.HEALTHY).get("status") == "False"
        lacking = _UNHEALTHY if offers_any or has_fault else _NOT_OFFERED
        withheld = {each.card.id: lacking for each in offers if each.is_missing}
        withheld |= {each.card.id: _HELD for each in offers if each.device in self.claimed}
        # The node's condition may arrive before the slice that leaves the card out.
        faulty = {address for address, _ in self._named_in(names.HEALTHY)}
        withheld |= {each.card.id: _UNHEALTHY for each in offers if each.address in faulty}
        own = {card for grant in self.grants for card in grant.cards}
        before = self.node.withheld if self.node else {}
        for resource, count in self._lacking(allocatable).items():
            # A device plugin tells only how many, so those cards are chosen that no task of the queue holds.
            reasons = [_HELD] * others[resource] + [lacking] * count
            cards = [each.card.id for each in reversed(offers) if each.resource == resource]
            cards.sort(key=lambda card: (card in own, card not in before))
            withheld.update(zip(cards, reasons, strict=False))
        return withheld

    def _closure(self, tolerations: tuple[str, ...]) -> str | None:
        if self._condition("Ready").get("status") != "True":
            return f"node {self.name} is not ready"
        if self._spec.get("unschedulable"):
            return f"node {self.name} is cordoned"
        for taint in self._spec.get("taints", ()):
            if taint["effect"] != "PreferNoSchedule" and taint["key"] not in tolerations:
                return f"node {self.name} has the taint {taint['key']}"
        return self.backoff[1] if self.backoff[0] > time.monotonic() else None

    def load(self) -> Json:
        """Return the figures for `qhost`. They show what pods request, for where no agent reports."""
        capacity, held = amounts(self._status.get("capacity", {})), Amounts()
        for tenant in self.tenants.values():
            held.update(tenant.held)
        return {
            "threads": max(1, capacity["cpu"] // 1000),
            "cores": None,
            "sockets": None,
            "load": (held["cpu"] + sum(each.slots for each in self.grants) * self.millicores_per_slot) / 1000,
            "memory_bytes": capacity["memory"],
            "used_memory_bytes": held["memory"] + sum(each.memory_mib for each in self.grants) * MIB,
            "swap_bytes": 0,
            "used_swap_bytes": 0,
        }

    def details(self) -> NodeDetails:
        withheld, gpus = self.node.withheld if self.node else {}, []
        holders = {
            resource: iter([name for name, each in self.tenants.items() for _ in range(each.held[resource])])
            for resource in {offer.resource for offer in self.offers.values() if offer.resource}
        }
        for card, offer in self.offers.items():
            gpu: Json = {"id": card, "uuid": offer.uuid, "kubelet_picks": bool(offer.resource)}
            if card in withheld and withheld[card].kind == "in_use":
                claim = self.claimed.get(offer.device or "")
                gpu["other_holder"] = next(holders[offer.resource], None) if offer.resource else claim
            gpus.append(gpu)
        health = self._condition(names.HEALTHY)
        history = []
        if changed := health.get("lastTransitionTime"):
            since = datetime.fromisoformat(changed).timestamp()
            history = [
                {"time": since, "gpu": None, "text": each} for each in health.get("message", "").splitlines()
            ]
        return {"pool": self.labels.get(POOL_LABEL), "gpus": gpus, "links": [], "history": history}


def slots_of(millicores: int, config: Config) -> tuple[int, int]:
    """Return the number of slots on a node, and the thousandths of a CPU in each."""
    each = max(
        1, millicores // config.slots if config.slots else round(config.kubernetes.cpus_per_slot * 1000)
    )
    return max(0, min(millicores // each, config.slots or millicores)), each


@lru_cache(maxsize=65536)
def shape_of(
    slots: int,
    memory_mib: int,
    cards: tuple[tuple[Card, str | None], ...],
    counted: tuple[tuple[str, int], ...],
    domains: tuple[str | None, ...] = (),
) -> Shape:
    """Return the one `Shape` that all such nodes share. Each card comes with its link group."""
    links = {
        frozenset((first.id, second.id)): "XGMI" if first.vendor == "amd" else "NV1"
        for (first, group), (second, other) in combinations(cards, 2)
        if group and group == other
    }
    return Shape(slots, memory_mib, tuple(card for card, _ in cards), links, dict(counted), domains)
