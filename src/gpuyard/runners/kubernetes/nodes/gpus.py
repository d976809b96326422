"""The GPUs that a node offers to pods, from its device plugins and labels or from its DRA devices."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from gpuyard.catalog.identify import identify
from gpuyard.catalog.kinds import find_kind
from gpuyard.catalog.matching import matches
from gpuyard.catalog.products import products
from gpuyard.catalog.vendors import VENDOR_IDS, Vendor
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.common.units import MIB
from gpuyard.jobs.types import WHOLE
from gpuyard.kube import names
from gpuyard.runners.kubernetes.nodes.platform_labels import platform_gpu, profile_memory_mib
from gpuyard.runners.kubernetes.nodes.quantities import amount
from gpuyard.scheduler.nodes import Card

Labels = Mapping[str, str]

_RESOURCES: dict[str, Vendor | None] = {
    r"nvidia\.com/(gpu|mig-.+)": "nvidia",
    r"amd\.com/(gpu|[a-z]px_nps[0-9])": "amd",
    r"gpu\.intel\.com/(i915|xe)": "intel",
    r"gpuyard\.io/.+": None,
}
_PRODUCT_LABELS = {
    "nvidia": ("nvidia.com/gpu.product",),
    "amd": ("amd.com/gpu.product-name",),
    "intel": ("gpu.intel.com/product",),
}
_MODEL_COUNT = rf"{re.escape(names.COUNT_LABEL)}\.(.+)"
_MOST_CARDS = 1024


@dataclass(frozen=True)
class Offer:
    """One card, and the way in which a pod asks for it."""

    card: Card
    resource: str | None = None
    """The extended resource, if a device plugin offers the card."""
    device: str | None = None
    """The device's name, if the DRA driver offers it."""
    uuid: str | None = None
    link_group: str | None = None
    device_class: str = names.DRA_DRIVER
    identity: tuple[tuple[str, str], ...] = ()
    """The attributes that select this device on its node."""
    is_missing: bool = False
    """The node's labels count this card, but nothing offers it now."""

    @property
    def address(self) -> str | None:
        """Its GPU's PCI address. Under a device plugin, the kubelet picks the GPU."""
        return dict(self.identity).get("address")


@lru_cache(maxsize=1024)
def _resource_pattern(resource: str) -> str | None:
    """Return the key of `_RESOURCES` that matches, or None if the resource is not a GPU."""
    name = resource.removesuffix(names.SHARED)
    return next((each for each in _RESOURCES if re.fullmatch(each, name)), None)


def plugin_offers(capacity: Mapping[str, str], labels: Labels) -> Iterator[Offer]:
    for resource, count in sorted(capacity.items()):
        if _resource_pattern(resource) and (total := min(int(amount(count)), _MOST_CARDS)):
            card = _plugin_card(resource, total, labels)
            yield from (Offer(replace(card, id=f"{resource}#{number}"), resource) for number in range(total))


def missing_offers(offers: Sequence[Offer], labels: Labels) -> list[Offer]:
    """Return the cards that the node's labels count, but that neither a plugin nor the DRA driver lists.

    A DRA driver leaves out a failed card, and a kubelet forgets all cards soon after their agent has stopped.
    """
    if any(offer.card.model == names.MIXED for offer in offers):
        return []
    # GFD counts each of NVIDIA's resources in a label such as nvidia.com/gpu.count.
    gfd_counts = {} if offers else _counts(labels, r"(nvidia\.com/.+)\.count")
    cards = [offer.card for offer in plugin_offers(gfd_counts, labels)]
    if model_counts := _counts(labels, _MODEL_COUNT):
        whole = (*cards, *(offer.card for offer in offers if offer.device_class == names.DRA_DRIVER))
        examples = {card.model: card for card in whole if not card.mig}
        cards = [card for card in cards if card.mig]
        for model, count in model_counts.items():
            same = (offer for offer in offers if offer.card.model == model)
            listed = {offer.address or offer.card.id for offer in same}
            cards += [examples.get(model) or catalog_card(None, model)] * (int(count) - len(listed))
    return [Offer(replace(card, id=f"missing#{at}"), is_missing=True) for at, card in enumerate(cards)]


def _counts(labels: Labels, pattern: str) -> dict[str, str]:
    """Return the small whole numbers in the labels that match, each under the pattern's group."""
    numbers = {key: text for key, text in labels.items() if 0 < label_number(text) <= _MOST_CARDS}
    return {found[1]: text for key, text in numbers.items() if (found := re.fullmatch(pattern, key))}


def _plugin_card(resource: str, total: int, labels: Labels) -> Card:
    plain, vendor = resource.removesuffix(names.SHARED), _RESOURCES[_resource_pattern(resource) or ""]
    # GFD describes each of NVIDIA's resources under its own name.
    prefix = f"{plain}."
    facts = {key.removeprefix(prefix): value for key, value in labels.items() if key.startswith(prefix)}
    model, counts = labels.get(names.MODEL_LABEL), _counts(labels, _MODEL_COUNT)
    if vendor is None:
        name = plain.partition("/")[2]
        model = next((each for each in counts if each.lower() == name), name)
    platform = platform_gpu(labels)
    own_products = map(labels.get, _PRODUCT_LABELS.get(vendor or "", ()))
    product = next(filter(None, own_products), platform.product if vendor else "")
    product, _, profile = facts.get("product", product).removesuffix("-SHARED").partition("-MIG-")
    if model == names.MIXED:
        card = Card("", vendor or "", names.MIXED)
    else:
        amd_labels = labels if vendor == "amd" else {}
        card = catalog_card(vendor, model, product, amd_labels.get("amd.com/gpu.device-id"))
        vram = amd_labels.get("amd.com/gpu.vram", "").removesuffix("G")
        memory_mib = label_number(facts.get("memory")) or label_number(vram) * 1024 or card.memory_mib
        memory_mib = memory_mib or platform.memory_mib or None
        major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}") for part in ("major", "minor"))
        capability = f"{major}.{minor}" if major and vendor == "nvidia" else card.compute_capability
        card = replace(card, memory_mib=memory_mib, compute_capability=capability)
    replicas = label_number(facts.get("replicas"))
    if plain != resource and replicas < 2:
        cards = label_number(counts.get(model or "")) or label_number(labels.get(names.COUNT_LABEL))
        replicas = max(2, total // (cards or 1))
    elif plain == resource and "product" in facts and not facts["product"].endswith("-SHARED"):
        # The label is about the cards that are offered under `.shared`.
        replicas = 1
    profile = plain.partition("/mig-")[2] or profile
    # GKE's plugin offers its slices and shares under the name of whole cards.
    if resource == "nvidia.com/gpu":
        profile, replicas = profile or platform.mig, max(replicas, label_number(platform.shares))
    return part_of(card, profile.replace(".me", "+me"), replicas)


def part_of(card: Card, profile: str | None, shares: int) -> Card:
    """Return one of a card's MIG instances, or one share of the card or of the instance."""
    memory_mib = min(filter(None, (card.memory_mib, profile_memory_mib(profile or ""))), default=None)
    return replace(card, mig=profile or None, memory_mib=memory_mib, portion=max(1, WHOLE // max(1, shares)))


def label_number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


@lru_cache(maxsize=1024)
def catalog_card(
    vendor: Vendor | None, model: str | None, product: str = "", device_id: str | None = None
) -> Card:
    """Build a card from the names in a node's labels, with what the catalog knows of them."""
    name = re.sub(r"[-_]+", " ", product) or model
    kind = None
    for query in filter(None, (name, model)):
        with suppress(NotFoundError):
            kind = kind or find_kind(query)
    vendor = vendor or (kind.vendor if kind else "nvidia")
    identity = identify(vendor, device_id, reported_name=name)
    sizes = {
        row.memory_mib
        for row in products()
        if kind
        and row.device_id in kind.device_ids
        and matches(name or "", (row.model, row.name), row.memory_mib)
    }
    ids = device_id or (kind.device_ids[0] if kind and len(kind.device_ids) == 1 else None)
    return Card(
        "",
        vendor,
        model or (kind.model if kind else identity.model) or "unknown",
        identity.names,
        ids and f"{VENDOR_IDS[vendor]}:{ids}",
        identity.memory_mib or (sizes.pop() if len(sizes) == 1 else None),
        kind.capability if kind else None,
    )


def dra_offer(device: Json) -> Offer:
    facts = {key: next(iter(value.values()), None) for key, value in device.get("attributes", {}).items()}
    is_part = facts.get("type") == "partition"
    card = replace(
        catalog_card(facts.get("vendor") if facts.get("vendor") in VENDOR_IDS else None, facts.get("model")),
        id=device["name"] if is_part else facts.get("address") or device["name"],
        memory_mib=int(amount(device.get("capacity", {}).get("memory", {}).get("value", "0")) // MIB) or None,
        mig=(facts.get("profile") or None) if is_part and facts.get("vendor") == "nvidia" else None,
    )
    if (capability := facts.get("computeCapability") or "0.0.0") != "0.0.0":
        card = replace(card, compute_capability=capability.rpartition(".")[0])
    identity = tuple(
        (key, facts.get(key) or "") for key in ("address", *(("profile", "uuid") if is_part else ()))
    )
    device_class = "partition.gpuyard.io" if is_part else names.DRA_DRIVER
    return Offer(
        card, None, device["name"], facts.get("uuid") or None, facts.get("linkGroup"), device_class, identity
    )
