"""The VPC network of a cluster on Google, with NAT for machines that have no external address."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import ExistsError, NameTakenError, NoAnswerError, ServiceError
from gpuyard.platforms.google.compute import Compute
from gpuyard.platforms.google.service import last_part, resource_path
from gpuyard.platforms.infrastructure import Infrastructure, Resource

# With `gpuyard-` before it and `-internal` after, a name must fit GKE's and Compute Engine's limits.
_LONGEST_NAME = 40
# GKE deletes the firewall rules that it made, but is known to miss some.
_GKE_RULES = ("gke-", "k8s-")


def check_project(compute: Compute, spec_name: str) -> None:
    if len(spec_name) > _LONGEST_NAME:
        raise RefusedError(
            f"the spec's name goes into a cluster's and a network's; keep it to {_LONGEST_NAME} letters"
        )
    try:
        if compute.find("Projects") is None:
            raise RefusedError(
                f"there is no project {compute.project}; create it with billing on, or check its id"
            )
    except NoAnswerError:
        raise
    except ServiceError as error:
        raise RefusedError(
            f"{error}; the project needs billing and the Compute Engine API, and you a role in it"
        ) from error


class Network:
    """The network that the spec names, or else one of gpuyard's own."""

    def __init__(
        self, owner: Infrastructure, compute: Compute, network: str | None, subnetwork: str | None
    ) -> None:
        self._owner, self._compute = owner, compute
        self.is_own = not (network or subnetwork)
        self.name = owner.name if self.is_own else network
        self.subnetwork = owner.name if self.is_own else subnetwork

    @property
    def is_shared(self) -> bool:
        """Whether it belongs to another project, in which gpuyard makes nothing."""
        paths = (each or "" for each in (self.name, self.subnetwork))
        return any("projects/" in each and f"projects/{self._compute.project}/" not in each for each in paths)

    def path(self, region: str) -> str:
        if self.name:
            return resource_path(self.name, "global/networks")
        found = self._compute.find("Subnetworks", region=region, subnetwork=last_part(self.subnetwork or ""))
        return str(found["network"]) if found else ""

    def obstacles(self, regions: Collection[str]) -> Iterator[str]:
        if self.is_own or self.is_shared:
            return
        if self.name and not self._compute.find("Networks", network=last_part(self.name)):
            yield f"there is no network {self.name}; check its name, or leave it out and gpuyard makes one"
        for region in regions if self.subnetwork else ():
            if not self._compute.find(
                "Subnetworks", region=region, subnetwork=last_part(self.subnetwork or "")
            ):
                yield f"{region} has no subnetwork {self.subnetwork}; check its name"

    def resource(self, kind: str, name: str, body: Callable[[], Json], **scope: str) -> Resource:
        """Describe one of Compute Engine's things, whose `kind` is such as `forwarding rule`."""
        field, message = kind.replace(" ", "_"), kind.title().replace(" ", "")
        client = message + ("es" if kind == "address" else "s")

        def find() -> Json | None:
            live = self._compute.find(client, **scope, **{field: name})
            if live and live.get("description") != self._owner.description:
                raise NameTakenError(f"a {kind} of this name", can_import=False)
            return live

        def create() -> None:
            fields = {"name": name, "description": self._owner.description, **body()}
            request = {f"{field}_resource": self._compute.message(message, fields)}
            with suppress(ExistsError):
                self._compute.begin(name, f"{client}.insert", **scope, **request)()
            find()

        def delete(_: Json) -> None:
            self._compute.begin_deleting(name, f"{client}.delete", **scope, **{field: name})()

        return Resource(" in ".join([kind, *scope.values()]), name, find, create, delete)

    def resources(self, regions: Collection[str], needs_nat: bool = True) -> list[Resource]:
        """List the network, and a subnetwork and a router for each region that has or is to have them."""
        if self.is_shared:
            return []
        name, routers = self._owner.name, self._compute.everywhere("Routers")
        own_routers = {last_part(each["region"]) for each in routers if each["name"] == name}
        live = self._compute.find("Networks", network=name)
        own_subnets = {url.split("/")[-3] for url in live["subnetworks"]} if live else set()
        made = []
        # The spec may name another network by now, and `down` must still find this one.
        if self.is_own or (live and live.get("description") == self._owner.description):
            network = self.resource("network", name, lambda: {"autoCreateSubnetworks": False})
            made.append(replace(network, delete=partial(self._delete_network, network)))
            made += (
                self.resource("subnetwork", name, self._subnet_body, region=region)
                for region in sorted(own_subnets.union(regions if self.is_own else ()))
            )
        lacking = {each for each in regions if needs_nat and not self._has_nat(routers, each)}
        for region in sorted(own_routers | lacking):
            router = self.resource("router", name, partial(self._router_body, region), region=region)
            made.append(replace(router, settings={"NAT for": self.subnetwork or self.name}))
        return made

    def _has_nat(self, routers: list[Json], region: str) -> bool:
        network = last_part(self.path(region))
        return any(
            each["nats"] and (last_part(each["network"]), last_part(each["region"])) == (network, region)
            for each in routers
        )

    def _subnet_body(self) -> Json:
        # Each takes the first free range, so that adding a region moves no other.
        taken = {
            each["ipCidrRange"]
            for each in self._compute.everywhere("Subnetworks")
            if last_part(each["network"]) == self._owner.name
        }
        free = next(each for number in range(10, 90) if (each := f"10.{number}.0.0/20") not in taken)
        return {"network": self.path(""), "ipCidrRange": free, "privateIpGoogleAccess": True}

    def _router_body(self, region: str) -> Json:
        # In a network of automatic subnetworks, each region's has the network's name.
        subnet = resource_path(
            self.subnetwork or last_part(self.path(region)), f"regions/{region}/subnetworks"
        )
        nat = {
            "name": self._owner.name,
            "natIpAllocateOption": "AUTO_ONLY",
            # With the 64 ports that a machine gets otherwise, parallel downloads from one server stall.
            "enableDynamicPortAllocation": True,
            "enableEndpointIndependentMapping": False,
            "sourceSubnetworkIpRangesToNat": "LIST_OF_SUBNETWORKS",
            "subnetworks": [{"name": self.full_path(subnet), "sourceIpRangesToNat": ["ALL_IP_RANGES"]}],
        }
        return {"network": self.path(region), "nats": [nat]}

    def full_path(self, path: str) -> str:
        return path if "projects/" in path else f"projects/{self._compute.project}/{path}"

    def _delete_network(self, network: Resource, live: Json) -> None:
        for rule in self._compute.items("Firewalls.list"):
            if last_part(rule["network"]) == network.name and rule["name"].startswith(_GKE_RULES):
                self._compute.begin_deleting(rule["name"], "Firewalls.delete", firewall=rule["name"])()
        network.delete(live)
