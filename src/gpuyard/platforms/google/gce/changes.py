"""Planning the changes to a Compute Engine project's instances."""

from collections.abc import Callable, Iterator
from functools import partial

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.capacity import in_any_zone, zones_from
from gpuyard.platforms.differences import Difference, differences, refuse_fixed, zone_difference
from gpuyard.platforms.errors import NameTakenError, NoCapacityError, ServiceError
from gpuyard.platforms.google.compute import Compute
from gpuyard.platforms.google.gce.hosts import allowed_zones, is_public, preparation, remember_hosts
from gpuyard.platforms.google.gce.instances import EXTERNAL_ADDRESS, in_cluster, instance
from gpuyard.platforms.google.gce.settings import boot_disk, fixed_settings, image_as, short_name
from gpuyard.platforms.google.service import Service, last_part
from gpuyard.platforms.google.supply import Supply
from gpuyard.platforms.interface import Change, Consent, Node, PlanRequest, PlatformPlan
from gpuyard.platforms.members import Member, Roster, Slot, deletion, owning_pool
from gpuyard.platforms.pools import machine_names, required
from gpuyard.platforms.ssh_key import KEY_TAG
from gpuyard.platforms.virtual_machines import check_is_of_cluster

_STARTING = ("PENDING", "PROVISIONING", "STAGING", "REPAIRING")
_DEFAULT_ACCOUNT = "-compute@developer.gserviceaccount.com"


def plan(request: PlanRequest) -> PlatformPlan:
    return _Planner(request).plan()


class _Planner:
    def __init__(self, request: PlanRequest) -> None:
        self._request, self._spec, self._gce = request, request.spec, required(request.spec.gce)
        self._compute = Compute(Service(request.retries), self._gce.project, self._gce.compute_endpoint)
        self._result = PlatformPlan()
        self._supply = Supply(self._compute, self._result)
        self._by_slot: dict[str, Json] = {}

    def plan(self) -> PlatformPlan:
        spec, result = self._spec, self._result
        instances = self._compute.instances()
        roster = self._roster(instances)
        for pool, slots in roster.slots.items():
            names = zip(machine_names(spec, pool), slots, strict=True)
            self._by_slot |= {name: slot.member.live for name, slot in names if slot.member}
        remember_hosts(spec, self._by_slot)
        for pool in self._request.pools:
            result.nodes[pool] = partial(self._nodes, pool)
            for slot in roster.slots[pool]:
                with result.catching_refusal(slot.name):
                    result.changes += self._updates(slot, slot.member) if slot.member else ()
            with result.catching_refusal(pool):
                result.changes += self._creations(
                    pool, roster.slots[pool], {each["name"] for each in instances}
                )
        self._supply.check()
        result.changes += (self._deletion(*each) for each in roster.surplus(self._request))
        return result

    def _roster(self, instances: list[Json]) -> Roster[Json]:
        owners = ((each, owning_pool(self._spec, each["id"], each["labels"])) for each in instances)
        members = (Member(each["id"], each["name"], pool, each) for each, pool in owners if pool is not None)
        return Roster(self._spec, members, self._spec.pools)

    def _nodes(self, pool: str) -> list[Node]:
        return [
            Node(each.name) for each in self._roster(self._compute.instances()).members if each.pool == pool
        ]

    def _creations(self, pool: str, slots: list[Slot[Json]], taken: set[str]) -> Iterator[Change]:
        if not (vacant := [slot for slot in slots if not slot.member]):
            return
        zones = self._supply.zones_with(self._spec.pools[pool], allowed_zones(self._spec, pool))
        for slot in vacant:
            if slot.name in taken:
                raise NameTakenError(f"an instance {slot.name}")
            order = zones_from(zones, slot.index)
            self._supply.need(self._spec.pools[pool], order[0], 1)
            yield self._creation(pool, slot.name, order)
        note = f"afterwards, `gpuyard render` writes hosts.toml, and {preparation(self._spec)}"
        if not self._request.ssh_key and note not in self._result.notes:
            self._result.notes.append(note)

    def _creation(self, pool: str, name: str, zones: list[str]) -> Change:
        waits: dict[str, Callable[[], None]] = {}

        bodies = {zone: instance(self._spec, pool, name, zone) for zone in zones}
        if key := self._request.ssh_key:
            bodies = {zone: in_cluster(body, self._spec, key) for zone, body in bodies.items()}

        def insert(zone: str) -> None:
            resource = self._compute.message("Instance", bodies[zone])
            waits[zone] = self._compute.begin(name, "Instances.insert", zone, instance_resource=resource)

        def create(zone: str) -> None:
            if zone not in waits:
                insert(zone)
            waits[zone]()
            self._wait(name, name, zone)

        settings = fixed_settings(bodies[zones[0]], self._gce.project)
        machine = " with ".join(str(settings.pop(key)) for key in ("machine", "gpu") if settings[key])
        return Change(
            name,
            f"Create the instance: {machine}, in {' or else '.join(zones)}",
            partial(insert, zones[0]),
            partial(in_any_zone, zones, create, self._request.retries.report),
            differences=differences({}, {"image": self._spec.pools[pool].image, **settings}),
        )

    def _updates(self, slot: Slot[Json], member: Member[Json]) -> Iterator[Change]:
        live, name, pool = member.live, member.name, self._spec.pools[member.pool]
        zone, disk = last_part(live["zone"]), boot_disk(self._compute, live)
        if name != slot.name:
            raise RefusedError(
                f"{Difference('name', name, slot.name)} needs the instance stopped; rename it back yourself, "
                f'or keep its name with {member.pool} = ["{member.id}"] under [imported]'
            )
        check_is_of_cluster(self._request, live["labels"].get(KEY_TAG))
        refuse_fixed(self._fixed_differences(member, disk))
        begin = partial(self._compute.begin, name, zone=zone)
        wait = partial(self._wait, machine_names(self._spec, member.pool)[slot.index], name, zone)
        if pool.disk_gb and disk and pool.disk_gb > (size := int(disk["sizeGb"])):
            body = self._compute.message("DisksResizeRequest", {"sizeGb": pool.disk_gb})
            yield Change(
                name,
                "Grow the boot disk; its file system follows at the next boot",
                lambda: begin("Disks.resize", disk=disk["name"], disks_resize_request_resource=body)(),
                differences=[Difference("disk_gb", size, pool.disk_gb)],
            )
        if self._gce.public_ip not in (None, is_public(live)):
            yield Change(
                name,
                f"{'Add an' if self._gce.public_ip else 'Remove its'} external address",
                partial(self._set_address, live),
                wait if live["status"] == "RUNNING" else None,
                differences=[Difference("gce.public_ip", is_public(live), self._gce.public_ip)],
            )
        if live["status"] in _STARTING:
            yield Change(name, "Wait for the instance", finish=wait)
        elif live["status"] == "TERMINATED" and pool.spot:
            self._supply.need(pool, zone, 1)
            start = partial(self._restart, name, zone)
            found = [Difference("status", "TERMINATED", "RUNNING")]
            yield Change(name, "Start the spot instance again", start, wait, differences=found)
        elif live["status"] != "RUNNING":
            self._result.notes.append(f"{name} is {live['status']}, and is left so")

    def _fixed_differences(self, member: Member[Json], disk: Json) -> list[Difference]:
        pool, zone, project = self._spec.pools[member.pool], last_part(member.live["zone"]), self._gce.project
        old = fixed_settings(member.live, project)
        new = fixed_settings(instance(self._spec, member.pool, member.name, zone), project)
        if self._gce.service_account == "default" and str(old["gce.service_account"]).endswith(
            _DEFAULT_ACCOUNT
        ):
            del new["gce.service_account"]
        image = short_name(required(pool.image), project)
        if found := image_as(self._compute, disk, image):
            old["image"], new["image"] = found, image
        else:
            self._result.notes.append(
                f"Google no longer shows the image of {member.name}, so it was not compared"
            )
        if pool.disk_gb and disk and pool.disk_gb < int(disk["sizeGb"]):
            old["disk_gb"], new["disk_gb"] = int(disk["sizeGb"]), pool.disk_gb
        return [*differences(old, new), *zone_difference(zone, allowed_zones(self._spec, member.pool))]

    def _restart(self, name: str, zone: str) -> None:
        try:
            self._compute.begin(name, "Instances.start", zone, instance=name)()
        except NoCapacityError as error:
            raise NoCapacityError(
                f"{error}; apply again later, or delete the instance, and apply tries the pool's other zones"
            ) from error

    def _set_address(self, live: Json) -> None:
        interface, name = live["networkInterfaces"][0], live["name"]
        begin = partial(
            self._compute.begin,
            name,
            zone=last_part(live["zone"]),
            instance=name,
            network_interface=interface["name"],
        )
        if self._gce.public_ip:
            address = self._compute.message("AccessConfig", EXTERNAL_ADDRESS)
            begin("Instances.add_access_config", access_config_resource=address)()
        else:
            begin("Instances.delete_access_config", access_config=interface["accessConfigs"][0]["name"])()

    def _wait(self, slot: str, name: str, zone: str) -> None:
        def progress() -> str | None:
            live = self._compute.find("Instances", zone=zone, instance=name)
            if not live or live["status"] not in (*_STARTING, "RUNNING"):
                raise ServiceError(
                    f"the instance is {live['status'] if live else 'gone'}; see why in the project's log"
                )
            self._by_slot[slot] = live
            remember_hosts(self._spec, self._by_slot)
            if live["status"] != "RUNNING":
                return str(live["status"].lower())
            interface = live["networkInterfaces"][0]
            public = next((each.get("natIP") for each in interface["accessConfigs"]), None)
            self._request.retries.report(f"{name}: running, at {public or interface['networkIP']}")
            return None

        self._request.retries.wait(name, progress)

    def _deletion(self, member: Member[Json], needs: Consent) -> Change:
        name, zone = member.name, last_part(member.live["zone"])
        node = Node(
            name, delete=partial(self._compute.begin_deleting, name, "Instances.delete", zone, instance=name)
        )
        return deletion(name, "Delete the instance, and its boot disk", needs, node)
