"""A TKE cluster that gpuyard makes or finds, and its kubeconfig."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.common.versions import parse_version
from gpuyard.platforms.differences import differences, refuse_fixed
from gpuyard.platforms.errors import NoAnswerError, ServiceError
from gpuyard.platforms.idempotency import create_once
from gpuyard.platforms.infrastructure import (
    SYSTEM_POOL,
    ManagedCluster,
    Resource,
    system_pool_obstacles,
    with_settings,
)
from gpuyard.platforms.interface import Change, PlanRequest
from gpuyard.platforms.pools import POOL_TAG, SPEC_TAG, required
from gpuyard.platforms.tke.endpoint import Endpoint
from gpuyard.platforms.tke.network import VPC_RANGE, Network, tags_in
from gpuyard.platforms.tke.requests import MACHINE_LABEL
from gpuyard.platforms.tke.service import DEFAULT_SYSTEM, TO_BE_MADE, Service, labels_of
from gpuyard.platforms.tke.settings import tags_of
from gpuyard.spec.schema import Pool

_SERVICE_ROLE = "TKE_QCSRole"
_BEING_MADE = ("Trading", "Creating")
_SYSTEM_CPUS, _SYSTEM_MEMORY_GB = 4, 8
# A load balancer keeps the client's address, so the nodes' own rules decide who reaches a Service.
_NODE_PORTS = "30000-32767"


class TkeInfrastructure(ManagedCluster):
    def __init__(self, request: PlanRequest) -> None:
        super().__init__(request)
        self._tke = required(self.spec.tke)
        self._service = Service(self._tke, self.retries)
        self._network = Network(self, self._service)
        self._endpoint = Endpoint(self._service, lambda: _usable_id(self._read()))

    @property
    def place(self) -> str:
        return f"{self._tke.region} {self._tke.cluster or self.spec.name}"

    @property
    def is_own(self) -> bool:
        return not self._tke.cluster

    def _read(self) -> Json | None:
        if self._tke.cluster:
            return self._service.cluster()
        for cluster in self._service.list_all("DescribeClusters", "Clusters"):
            if any(
                tags_in(each["Tags"]).get(SPEC_TAG) == self.spec.name
                for each in cluster.get("TagSpecification") or ()
            ):
                return cluster
        return None

    @cached_property
    def _live(self) -> Json | None:
        return self._read()

    def _in_cluster(self, cluster: str) -> Service:
        return Service(self._tke.model_copy(update={"cluster": cluster}), self.retries)

    @cached_property
    def _region_zones(self) -> list[str]:
        zones = self._service.call("DescribeZones")["ZoneSet"]
        return [each["Zone"] for each in zones if each["ZoneState"] == "AVAILABLE"]

    @cached_property
    def _zones(self) -> set[str]:
        """The zones that have a subnet. A new VPC has one in each, so that later pools change no other's."""
        named = {zone for pool in self.spec.pools.values() for zone in pool.zones}
        return {*named, *self._network.own("subnet"), *(() if self._live else self._region_zones)}

    def obstacles(self) -> Iterator[str]:
        if not self.is_own:
            if (
                self.request.is_whole_cluster
                and self._live
                and not self.request.kubeconfig
                and self._endpoint.is_public() is None
            ):
                yield "the cluster's API has no endpoint; open one in TKE's console, or give a kubeconfig"
            return
        yield from system_pool_obstacles(self.spec)
        for zone in sorted({zone for pool in self.spec.pools.values() for zone in pool.zones}):
            if not self._tke.vpc and zone not in self._region_zones:
                yield f"{self._tke.region} has no zone {zone}, only {listed(self._region_zones)}"
        if not self._live:
            yield from self._role_obstacles()
            if not self._version():
                yield f"TKE offers no Kubernetes {self._tke.kubernetes}; leave the key out to get the newest"

    def _role_obstacles(self) -> Iterator[str]:
        try:
            self._service.call("GetRole", RoleName=_SERVICE_ROLE)
        except NoAnswerError:
            raise
        except ServiceError as error:
            # An account may lack the right to look, and then TKE itself will tell.
            if "RoleNotExist" in str(error):
                yield f"TKE may not act in this account yet; open its console, and grant it {_SERVICE_ROLE}"

    def removal_obstacles(self) -> Iterator[str]:
        if not (self.is_own and (cluster := _usable_id(self._live))):
            return
        service, name = self._in_cluster(cluster), self.spec.name
        others = [each["Name"] for each in service.node_pools() if tags_of(each).get(SPEC_TAG) != name]
        others += (
            key
            for key, each in service.workers().items()
            if not each.get("NodePoolId")
            and tags_of(each.get("InstanceAdvancedSettings")).get(SPEC_TAG) != name
        )
        if others:
            yield f"the cluster has {listed(others[:5])}, which gpuyard did not add; take those out first"

    def _version(self) -> str | None:
        offered = [each["Version"] for each in self._service.call("DescribeVersions")["VersionInstanceSet"]]
        wanted = parse_version(self._tke.kubernetes or "")
        return max(
            (each for each in offered if parse_version(each)[: len(wanted)] == wanted),
            key=parse_version,
            default=None,
        )

    def pool_request(self) -> PlanRequest:
        if not self.is_own:
            return self.request
        keys: Json = {"cluster": _usable_id(self._live) or TO_BE_MADE}
        if not self._tke.vpc:
            subnets = self._network.own("subnet")
            keys |= {
                "vpc": self._network.id_of("VPC", "network") or TO_BE_MADE,
                "subnets": {
                    zone: subnets.get(zone, {}).get("SubnetId", TO_BE_MADE) for zone in sorted(self._zones)
                },
                "security_groups": [self._network.id_of("security group", "nodes") or TO_BE_MADE],
            }
        system = None if SYSTEM_POOL in self.spec.pools else self._system_pool(keys)
        return replace(self.request, spec=with_settings(self.spec, system, **keys))

    def removals(self, request: PlanRequest) -> list[Change]:
        if not (cluster := _usable_id(self._live)):
            return []
        return super().removals(replace(request, spec=with_settings(self.spec, None, cluster=cluster)))

    def _system_pool(self, keys: Json) -> Pool:
        """Keep the pool as it is, or else take the cheapest standard type that is on sale."""
        subnets: dict[str, str] = keys.get("subnets") or self._tke.subnets
        service = self._in_cluster(keys["cluster"])
        for live in (each for each in service.node_pools() if tags_of(each).get(POOL_TAG) == SYSTEM_POOL):
            used = service.scaling_of(live)[1]["SubnetIdSet"]
            zones = [zone for zone, subnet in subnets.items() if subnet in used]
            return Pool(machine=labels_of(live)[MACHINE_LABEL], nodes=1, zones=zones)
        hourly = [{"Name": "instance-charge-type", "Values": ["POSTPAID_BY_HOUR"]}]
        offers = [
            each
            for each in service.call("DescribeZoneInstanceConfigInfos", Filters=hourly)[
                "InstanceTypeQuotaSet"
            ]
            if (each["Status"], each["Cpu"]) == ("SELL", _SYSTEM_CPUS)
            and each["Memory"] >= _SYSTEM_MEMORY_GB
            and each["Zone"] in subnets
            # The standard families of Intel and AMD; SR is Arm.
            and each["InstanceFamily"].rstrip("0123456789") in ("S", "SA")
        ]
        if not offers:
            raise RefusedError(
                f"no small standard machine is on sale; add a pool {SYSTEM_POOL} with a type of your own"
            )
        best = min(offers, key=lambda each: (each["Price"]["UnitPrice"], each["InstanceType"], each["Zone"]))
        # One zone, since the queue's disk can't follow it to another.
        return Pool(machine=best["InstanceType"], nodes=1, zones=[best["Zone"]])

    def resources(self) -> list[Resource]:
        if not self.is_own:
            return []
        sources, made = self._tke.allowed_sources, []
        if not self._tke.vpc:
            inside = [(VPC_RANGE, "ALL"), (self.spec.kubernetes.pod_subnet, "ALL")]
            nodes = self._network.security_group(
                "nodes", [*inside, *((each, _NODE_PORTS) for each in sources)]
            )
            made = [*self._network.resources(self._zones), nodes]
        name = self.spec.name
        settings = {"tke.region": self._tke.region, "kubernetes.pod_subnet": self.spec.kubernetes.pod_subnet}
        return [
            *made,
            self._network.security_group("api", [(each, "443") for each in sources]),
            Resource(
                "cluster", name, lambda: self._live, self._create, self._delete, dict(settings), self._update
            ),
            self._endpoint.resource(name, partial(self._network.id_of, "security group", "api")),
        ]

    def _create(self) -> None:
        tags = [{"Key": SPEC_TAG, "Value": self.spec.name}]
        request = {
            "ClusterType": "MANAGED_CLUSTER",
            "ClusterCIDRSettings": {"ClusterCIDR": self.spec.kubernetes.pod_subnet, "MaxNodePodNum": 64},
            "ClusterBasicSettings": {
                "ClusterName": self.spec.name,
                "ClusterDescription": self.description,
                "ClusterVersion": self._version(),
                "ClusterOs": DEFAULT_SYSTEM,
                "VpcId": self._tke.vpc or self._network.id_of("VPC", "network"),
                "TagSpecification": [{"ResourceType": "cluster", "Tags": tags}],
                "ClusterLevel": "L5",
                "AutoUpgradeClusterLevel": {"IsAutoUpgrade": True},
            },
            "ClusterAdvancedSettings": {"ContainerRuntime": "containerd", "NetworkType": "GR"},
        }
        send = partial(self._service.send, "CreateCluster", request)
        create_once(self.retries, f"tke cluster {self.place}", self._read, lambda _: send(), has_token=False)
        self._wait()

    def _wait(self) -> None:
        def progress() -> str | None:
            status = (self._read() or {}).get("ClusterStatus", "gone")
            if status in ("gone", "Abnormal"):
                raise ServiceError(
                    f"the cluster is {status.lower()}; see why in TKE's console, and run `down` and `up`"
                )
            return str(status.lower()) if status in _BEING_MADE else None

        self.retries.wait(self.spec.name, progress)

    def _update(self, live: Json) -> Change | None:
        if live["ClusterStatus"] == "Deleting":
            raise RefusedError("the cluster is being deleted; try again once it is gone")
        network = live["ClusterNetworkSettings"]
        old = {"kubernetes.pod_subnet": network["ClusterCIDR"], "tke.vpc": network["VpcId"]}
        new = {
            "kubernetes.pod_subnet": self.spec.kubernetes.pod_subnet,
            "tke.vpc": self._tke.vpc or self._network.id_of("VPC", "network"),
        }
        refuse_fixed(differences(old, new), "write the cluster's in the spec, or choose another name")
        if parse_version(live["ClusterVersion"]) < parse_version(self._tke.kubernetes or ""):
            raise RefusedError(f"it has Kubernetes {live['ClusterVersion']}; upgrade it in TKE's console")
        is_new = live["ClusterStatus"] in _BEING_MADE
        return Change(self.spec.name, "Wait for the cluster", finish=self._wait) if is_new else None

    def _delete(self, _: Json) -> None:
        def send() -> None:
            if (live := self._read()) and live["ClusterStatus"] != "Deleting":
                # Its pools are gone by now. Whatever has joined since is not gpuyard's to delete.
                self._service.send(
                    "DeleteCluster", {"ClusterId": live["ClusterId"], "InstanceDeleteMode": "retain"}
                )

        if (self._read() or {}).get("ClusterStatus") in _BEING_MADE:
            self._wait()
        self.retries.call(send)
        self.retries.wait(self.spec.name, lambda: "deleting" if self._read() else None)

    def kubeconfig(self) -> str | None:
        return self._endpoint.kubeconfig()


def _usable_id(live: Json | None) -> str | None:
    """Return a cluster's id, unless it is still being made or is being deleted."""
    return live["ClusterId"] if live and live["ClusterStatus"] not in (*_BEING_MADE, "Deleting") else None
