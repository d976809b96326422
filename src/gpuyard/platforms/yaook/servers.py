"""Planning the VMs."""

import base64
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpuyard.common.errors import RefusedError
from gpuyard.platforms.capacity import in_any_zone, quota_refusals, zones_from
from gpuyard.platforms.differences import Difference, Settings, differences, refuse_fixed, zone_difference
from gpuyard.platforms.errors import AbsentError, NameTakenError, NoCapacityError, ServiceError
from gpuyard.platforms.idempotency import create_once
from gpuyard.platforms.interface import Change, Consent, Node, PlanRequest, PlatformPlan
from gpuyard.platforms.members import Member, Roster, Slot, deletion, owning_pool
from gpuyard.platforms.pools import digest, own_description, own_name, owner_labels, read_token, without_empty
from gpuyard.platforms.ssh_key import KEY_TAG
from gpuyard.platforms.virtual_machines import check_is_of_cluster
from gpuyard.platforms.yaook.flavor_changes import Flavors
from gpuyard.platforms.yaook.flavors import flavor_of
from gpuyard.platforms.yaook.guests import cloud_init
from gpuyard.platforms.yaook.offers import Offers
from gpuyard.platforms.yaook.service import Service
from gpuyard.spec.rules import installer_name
from gpuyard.spec.yaook import Guest

# Nova shows a VM's user data only to administrators, and an image can be deleted, so the VM notes both.
IMAGE_TAG = "gpuyard-image"
_GUEST_TAG = "gpuyard-guest"


def image_name(service: Service, server: Any) -> str | None:
    """Name the image that a VM was made from. None if it boots from a volume, or the image is gone."""
    if noted := (server.metadata or {}).get(IMAGE_TAG):
        return str(noted)
    image = (
        server.image
        and server.image.id
        and service.call(lambda cloud: cloud.image.find_image(server.image.id))
    )
    return str(image.name) if image else None


def security_groups(server: Any) -> list[str]:
    return sorted({each["name"] for each in server.security_groups or ()})


class Servers:
    def __init__(self, request: PlanRequest, offers: Offers) -> None:
        self._request, self._offers, self._spec = request, offers, request.spec
        self._service = Service(request.spec.yaook.cloud, request.retries)
        self._flavors = Flavors(self._service)
        self._needed = Counter[str]()

    def add_to(self, result: PlatformPlan) -> None:
        servers = self._service.servers()
        roster = self._roster(servers)
        # A VM that is still being built goes first, so that no two are built at once.
        for slot in (each for slots in roster.slots.values() for each in slots):
            if (member := slot.member) and member.live.status == "BUILD":
                wait = partial(self._wait, member.name)
                result.add(Change(member.name, "Wait for the VM, which is being built", finish=wait))
        for name in (each for each in roster.slots if each in self._request.pools):
            result.nodes[name] = partial(self._nodes, name)
            with result.catching_refusal(name):
                result.changes += list(
                    self._pool_changes(name, roster.slots[name], {each.name for each in servers})
                )
        self._check_quota(result)
        for member, needs in roster.surplus(self._request):
            node = replace(_node(member.live), delete=partial(self._delete, member.live))
            result.add(deletion(member.name, "Delete the VM, and its disk", needs, node))

    def _roster(self, servers: list[Any]) -> Roster[Any]:
        owners = ((each, owning_pool(self._spec, each.id, each.metadata or {})) for each in servers)
        members = (Member(each.id, each.name, pool, each) for each, pool in owners if pool is not None)
        return Roster(
            self._spec, members, [name for name, pool in self._spec.pools.items() if not pool.hosts]
        )

    def _nodes(self, pool: str) -> list[Node]:
        return [
            _node(each.live) for each in self._roster(self._service.servers()).members if each.pool == pool
        ]

    def _find(self, name: str) -> Any:
        own = self._roster(self._service.servers(name)).members
        return next((each.live for each in own if each.name == name), None)

    def _pool_changes(self, name: str, slots: list[Slot[Any]], taken: set[str]) -> Iterator[Change]:
        pool = self._spec.pools[name]
        flavor = None if pool.machine else flavor_of(self._offers, pool)
        flavor_name = pool.machine or (flavor.name if flavor else "")
        if foreign := next((each.name for each in slots if not each.member and each.name in taken), None):
            raise NameTakenError(f"a VM {foreign}")
        members = [
            (slot, slot.member) for slot in slots if slot.member and slot.member.live.status != "ERROR"
        ]
        for _, member in members:
            check_is_of_cluster(self._request, (member.live.metadata or {}).get(KEY_TAG))
            refuse_fixed(self._differences(name, flavor_name, member.live))
        yield from self._flavors.changes(flavor, own_description(self._spec)) if flavor and slots else ()
        for slot, member in members:
            if member.name != slot.name:
                found = [Difference("name", member.name, slot.name)]
                rename = partial(self._rename, member.id, slot.name)
                yield Change(slot.name, "Give the VM its name back", rename, differences=found)
        if not (vacant := [slot for slot in slots if not slot.member or slot.member.live.status == "ERROR"]):
            return
        settings = self._settings(name)
        if not flavor:
            self._flavors.check_named(flavor_name, bool(pool.gpu))
        named = self._flavors.by_name.get(flavor_name)
        cpus, ram = (
            (flavor.cpus, flavor.memory_gb * 1024)
            if flavor
            else (named.vcpus, named.ram)
            if named
            else (0, 0)
        )
        for slot in vacant:
            zones = zones_from(pool.zones or [""], slot.index)
            build = partial(self._build, slot.name, flavor_name, settings, zones)
            if slot.member:
                yield self._replacement(slot.member.live, build)
            else:
                self._needed.update({"instances": 1, "cores": cpus, "ram": ram})
                yield Change(slot.name, f"Create the VM: {flavor_name}, from {pool.image}", build)

    def _replacement(self, server: Any, build: Callable[[], None]) -> Change:
        def rebuild() -> None:
            self._delete(server)()
            build()

        # A VM that never ran has nothing on its disk.
        details = [
            f"Nova says: {_fault(server)}",
            *["all that is on its disk is lost"] * bool(server.launched_at),
        ]
        found = [Difference("status", "ERROR", "ACTIVE")]
        needs: Consent | None = "reinstall" if server.launched_at else None
        return Change(server.name, "Replace the VM", rebuild, details=details, needs=needs, differences=found)

    def _guest(self, name: str) -> tuple[Guest | None, str]:
        """Return the guest driver of a pool's VMs, and a short description by which to notice a change."""
        if not ((guest := self._spec.yaook.guest) and self._spec.pools[name].use == "vgpu"):
            return None, "none"
        # Not a digest of the user data, which a later gpuyard may word differently.
        token = read_token(guest.licence_token) if guest.licence_token else ""
        return guest, f"{installer_name(guest.driver_url)[:200]} {digest([guest.driver_sha256, token])}"

    def _differences(self, name: str, flavor: str, server: Any) -> list[Difference]:
        pool, yaook, tags = self._spec.pools[name], self._spec.yaook, server.metadata or {}
        image = (
            pool.image
            if server.image and server.image.id == pool.image
            else image_name(self._service, server)
        )
        old: Settings = {
            "machine": server.flavor.original_name,
            "image": image,
            "yaook.guest": tags.get(_GUEST_TAG),
            # Neutron has nothing to show while a VM is being built.
            "yaook.security_groups": security_groups(server) or None,
            "yaook.network": ", ".join(server.addresses or ()) or None,
        }
        new: Settings = {
            "machine": flavor,
            "image": pool.image,
            "yaook.guest": self._guest(name)[1] if pool.gpu else None,
            "yaook.security_groups": sorted(yaook.security_groups) or None,
            "yaook.network": yaook.network and self._network().name,
        }
        if new["yaook.network"] in (server.addresses or ()):
            del new["yaook.network"]
        known = {key: value for key, value in new.items() if value is not None and old[key] is not None}
        old["yaook.key_pair"], known["yaook.key_pair"] = server.key_name, yaook.key_pair
        zone = server.availability_zone
        return [*differences(old, known), *(zone_difference(zone, pool.zones) if zone else ())]

    def _network(self) -> Any:
        name = self._spec.yaook.network
        if not (network := self._service.network(name)):
            raise RefusedError(f"there is no network {name}; see `openstack network list`")
        return network

    def _network_id(self) -> str:
        """Return the network's id. A cluster's own has none until it is made, and is then planned again."""
        name = self._spec.yaook.network
        is_to_be_made = (
            self._request.ssh_key and name == own_name(self._spec) and not self._service.network(name)
        )
        return "" if is_to_be_made else str(self._network().id)

    def _settings(self, name: str) -> dict[str, object]:
        pool, yaook = self._spec.pools[name], self._spec.yaook
        if not (image := self._service.call(lambda cloud: cloud.image.find_image(pool.image))):
            raise RefusedError(f"there is no image {pool.image}; see `openstack image list`")
        (guest, description), key = self._guest(name), self._request.ssh_key
        tags = {IMAGE_TAG: pool.image, _GUEST_TAG: description, **without_empty(**{KEY_TAG: key and key.tag})}
        return without_empty(
            image_id=image.id,
            networks=[{"uuid": self._network_id()}] if yaook.network else "auto",
            metadata=owner_labels(self._spec, name) | tags,
            key_name=yaook.key_pair,
            security_groups=[{"name": each} for each in yaook.security_groups],
            user_data=base64.b64encode(cloud_init(guest, key).encode()).decode(),
        )

    def _check_quota(self, result: PlatformPlan) -> None:
        if not self._needed:
            return
        limits = self._service.call(lambda cloud: cloud.compute.get_limits().absolute)
        pairs = {
            "instances": (limits.instances, limits.instances_used),
            "cores": (limits.total_cores, limits.total_cores_used),
            "ram": (limits.total_ram, limits.total_ram_used),
        }
        left = {
            key: most - (used or 0) for key, (most, used) in pairs.items() if most is not None and most >= 0
        }
        result.refusals += quota_refusals(self._needed, left)

    def _build(self, name: str, flavor: str, settings: dict[str, object], zones: list[str]) -> None:
        project = self._service.call(lambda cloud: cloud.current_project_id)
        exists = partial(self._find, name)

        def create(zone: str) -> None:
            def send(_: str) -> None:
                fields = settings | without_empty(
                    flavor_id=self._flavors.by_name[flavor].id, availability_zone=zone
                )
                self._service.call_once(lambda cloud: cloud.compute.create_server(name=name, **fields))

            if zone != zones[0] and (failed := exists()):
                self._delete(failed)()
            create_once(self._request.retries, f"openstack {project} {name}", exists, send, has_token=False)
            self._wait(name)

        in_any_zone(zones, create, self._request.retries.report)

    def _rename(self, server: str, name: str) -> None:
        self._service.call(lambda cloud: cloud.compute.update_server(server, name=name))

    def _wait(self, name: str) -> None:
        def progress() -> str | None:
            if not (server := self._find(name)):
                raise ServiceError("the VM is gone; run apply again")
            if server.status == "ERROR":
                if "No valid host" in _fault(server):
                    raise NoCapacityError(f"Nova failed: {_fault(server)}")
                raise ServiceError(f"Nova failed: {_fault(server)}; fix the cause, and apply replaces the VM")
            return "building" if server.status == "BUILD" else None

        self._request.retries.wait(name, progress)

    def _delete(self, server: Any) -> Callable[[], None]:
        def progress() -> str | None:
            with suppress(AbsentError):
                self._service.call(lambda cloud: cloud.compute.get_server(server.id))
                return "deleting"
            return None

        self._service.call(lambda cloud: cloud.compute.delete_server(server.id))
        return partial(self._request.retries.wait, server.name, progress)


def _node(server: Any) -> Node:
    """A VM keeps its first host name when it is renamed."""
    return Node(server.name, tuple(filter(None, [server.hostname])))


def _fault(server: Any) -> str:
    return str((server.fault or {}).get("message", "no reason given"))
