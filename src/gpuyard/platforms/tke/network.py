"""The VPC of a TKE cluster, with NAT for its nodes, which have no public address, and its security groups."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from gpuyard.common.json_types import Json
from gpuyard.platforms.differences import differences
from gpuyard.platforms.errors import ServiceError
from gpuyard.platforms.idempotency import create_once
from gpuyard.platforms.infrastructure import Infrastructure, Resource
from gpuyard.platforms.interface import Change
from gpuyard.platforms.pools import SPEC_TAG, required
from gpuyard.platforms.tke.service import Service
from gpuyard.spec.access import ANYWHERE

VPC_RANGE = "10.10.0.0/16"

_ROLE_TAG = "gpuyard-role"
# What a deleted machine or load balancer used stays "in use" for a while. What others use stays so for good.
_IN_USE_S = 300
# For each kind: its name in the API's ids and lists, and the actions that list, create and delete it.
_KINDS = {
    "VPC": ("Vpc", "DescribeVpcs", "CreateVpc", "DeleteVpc"),
    "subnet": ("Subnet", "DescribeSubnets", "CreateSubnet", "DeleteSubnet"),
    "address": ("Address", "DescribeAddresses", "AllocateAddresses", "ReleaseAddresses"),
    "NAT gateway": ("NatGateway", "DescribeNatGateways", "CreateNatGateway", "DeleteNatGateway"),
    "security group": (
        *("SecurityGroup", "DescribeSecurityGroups"),
        *("CreateSecurityGroupWithPolicies", "DeleteSecurityGroup"),
    ),
}


def tags_in(tags: list[Json] | None) -> dict[str, str]:
    return {each["Key"]: each["Value"] for each in tags or ()}


class Network:
    """Each thing is known by two tags, the spec's name and its role, since anyone can rename it."""

    def __init__(self, owner: Infrastructure, service: Service) -> None:
        self._owner, self._service = owner, service

    def own(self, kind: str) -> dict[str, Json]:
        """Return the spec's things of a kind, by role."""
        noun, listing, *_ = _KINDS[kind]
        tagged = (
            (tags_in(each.get("TagSet")), each) for each in self._service.list_all(listing, f"{noun}Set")
        )
        return {
            tags.get(_ROLE_TAG, ""): each
            for tags, each in tagged
            if tags.get(SPEC_TAG) == self._owner.spec.name
        }

    def id_of(self, kind: str, role: str) -> str | None:
        return self.own(kind).get(role, {}).get(f"{_KINDS[kind][0]}Id")

    def _resource(self, kind: str, role: str, body: Callable[[str], Json]) -> Resource:
        noun, _, creation, deletion = _KINDS[kind]
        name, service = f"{self._owner.name[:40]}-{role}", self._service
        tags = [{"Key": SPEC_TAG, "Value": self._owner.spec.name}, {"Key": _ROLE_TAG, "Value": role}]

        def find() -> Json | None:
            return self.own(kind).get(role)

        def create() -> None:
            request = body(name) | {"Tags": tags}
            subject = f"tke {self._owner.place} {kind} {name}"
            create_once(
                service.retries, subject, find, lambda _: service.send(creation, request), has_token=False
            )

        def send_deletion() -> None:
            if (live := find()) and live.get("State") != "DELETING":
                key = f"{noun}Id"
                service.send(deletion, {"AddressIds": [live[key]]} if kind == "address" else {key: live[key]})

        def delete(_: Json) -> None:
            replace(service.retries, wait_s=min(service.retries.wait_s, _IN_USE_S)).call(send_deletion)
            service.retries.wait(name, lambda: "deleting" if find() else None)

        return Resource(kind, name, find, create, delete)

    def resources(self, zones: Collection[str]) -> list[Resource]:
        vpc = self._resource("VPC", "network", lambda name: {"VpcName": name, "CidrBlock": VPC_RANGE})
        subnets = [self._resource("subnet", zone, partial(self._subnet_body, zone)) for zone in sorted(zones)]
        address = self._resource(
            "address", "nat", lambda name: {"AddressName": name, "InternetMaxBandwidthOut": 100}
        )
        nat = self._resource("NAT gateway", "nat", self._nat_body)

        def create_nat() -> None:
            nat.create()
            self._route(nat)

        def complete_nat(live: Json) -> Change | None:
            return (
                None
                if self._has_route(live)
                else Change(nat.name, "Route the VPC through it", partial(self._route, nat))
            )

        return [
            replace(vpc, settings={"range": VPC_RANGE}),
            *subnets,
            address,
            replace(nat, create=create_nat, update=complete_nat),
        ]

    def _subnet_body(self, zone: str, name: str) -> Json:
        taken = {each["CidrBlock"] for each in self.own("subnet").values()}
        ranges = (VPC_RANGE.replace(".0.0/16", f".{16 * number}.0/20") for number in range(16))
        free = next(each for each in ranges if each not in taken)
        return {"VpcId": self.id_of("VPC", "network"), "SubnetName": name, "Zone": zone, "CidrBlock": free}

    def _nat_body(self, name: str) -> Json:
        self._service.retries.wait(name, lambda: None if self._nat_address() else "its address is being made")
        return {
            "NatGatewayName": name,
            "VpcId": self.id_of("VPC", "network"),
            "PublicIpAddresses": [self._nat_address()],
            "NatProductVersion": 2,
        }

    def _nat_address(self) -> str | None:
        live = self.own("address").get("nat", {})
        return None if live.get("AddressStatus") == "CREATING" else live.get("AddressIp")

    def _route_table(self, nat: Json) -> Json:
        filters = [{"Name": "vpc-id", "Values": [nat["VpcId"]]}]
        tables = self._service.list_all("DescribeRouteTables", "RouteTableSet", Filters=filters)
        return next(each for each in tables if each["Main"])

    def _has_route(self, nat: Json) -> bool:
        routes = self._route_table(nat).get("RouteSet") or ()
        return any(each["GatewayId"] == nat["NatGatewayId"] for each in routes)

    def _route(self, nat: Resource) -> None:
        """Add the default route. Deleting the gateway removes it."""

        def progress() -> str | None:
            if (state := required(nat.find())["State"]) == "FAILED":
                raise ServiceError(
                    "Tencent could not make the NAT gateway; delete it in the console, and try again"
                )
            return None if state == "AVAILABLE" else str(state.lower())

        def add_if_missing() -> None:
            if not self._has_route(live := nat.find()):
                route = {
                    "DestinationCidrBlock": ANYWHERE,
                    "GatewayType": "NAT",
                    "GatewayId": live["NatGatewayId"],
                }
                table = self._route_table(live)["RouteTableId"]
                self._service.send("CreateRoutes", {"RouteTableId": table, "Routes": [route]})

        self._service.retries.wait(nat.name, progress)
        self._service.retries.call(add_if_missing)

    def security_group(self, role: str, rules: list[tuple[str, str]]) -> Resource:
        """Describe a group that admits each source to its TCP ports, or to all with `ALL`."""
        policies = {"Ingress": [_policy(*each) for each in rules], "Egress": [_policy(ANYWHERE, "ALL")]}
        wanted = {"admits": _admitted(policies)}

        def body(name: str) -> Json:
            description = self._owner.description[:100]
            return {"GroupName": name, "GroupDescription": description, "SecurityGroupPolicySet": policies}

        def update(live: Json) -> Change | None:
            call = partial(self._service.call, SecurityGroupId=live["SecurityGroupId"])
            old = call("DescribeSecurityGroupPolicies")["SecurityGroupPolicySet"]
            if not (found := differences({"admits": _admitted(old)}, wanted)):
                return None
            reset = partial(call, "ModifySecurityGroupPolicies", SecurityGroupPolicySet=policies)
            return Change(group.name, "Set the security group's rules", reset, differences=found)

        group = self._resource("security group", role, body)
        return replace(group, settings=dict(wanted), update=update)


def _policy(source: str, ports: str) -> Json:
    return {
        "CidrBlock": source,
        "Protocol": "ALL" if ports == "ALL" else "TCP",
        "Port": ports,
        "Action": "ACCEPT",
    }


def _admitted(policies: Json) -> list[str]:
    accepted = (each for each in policies.get("Ingress") or () if each["Action"].upper() == "ACCEPT")
    return sorted(
        f"{each.get('CidrBlock', '').removesuffix('/32')} to {each['Port'].lower()}" for each in accepted
    )
