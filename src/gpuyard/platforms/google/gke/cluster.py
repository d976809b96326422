"""A GKE cluster's API: its node pools, their operations and their machines."""

import json
from collections.abc import Iterator
from functools import partial

from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.platforms.errors import NoCapacityError, ServiceError
from gpuyard.platforms.google.compute import NO_CAPACITY, Compute
from gpuyard.platforms.google.gke.node_pools import cluster_path
from gpuyard.platforms.google.service import Service, as_json, last_part, sdk
from gpuyard.platforms.interface import Node
from gpuyard.platforms.pools import required
from gpuyard.platforms.retries import RetryPolicy
from gpuyard.spec.schema import ClusterSpec

_ELSEWHERE = "choose other zones, or set nodes = 0 and max_nodes, and GKE takes whichever zone has GPUs"


class Cluster:
    def __init__(self, spec: ClusterSpec, retries: RetryPolicy) -> None:
        gke, self._types = required(spec.gke), sdk("cloud.container_v1")
        self._service, self._retries, self.path = Service(retries), retries, cluster_path(spec)
        self._client = self._service.client(self._types.ClusterManagerClient, gke.endpoint)
        self.compute = Compute(self._service, gke.project, gke.compute_endpoint)

    def read(self) -> Json | None:
        return self._service.find(self._client.get_cluster, {"name": self.path})

    def node_pools(self) -> dict[str, Json]:
        if not (cluster := self.read()):
            return {}
        if cluster.get("autopilot", {}).get("enabled"):
            raise RefusedError("it is an Autopilot cluster, which makes its own nodes; use a Standard one")
        return {pool["name"]: pool for pool in cluster["nodePools"]}

    def find(self, name: str) -> Json | None:
        return self._service.find(self._client.get_node_pool, {"name": f"{self.path}/nodePools/{name}"})

    def operate(self, name: str, method: str, fields: Json) -> None:
        """Call a method such as `update_node_pool`, and wait: GKE runs one operation at a time."""
        target = {"parent": self.path} if "nodePool" in fields else {"name": f"{self.path}/nodePools/{name}"}
        self.send(name, method, target | fields)

    def send(self, subject: str, method: str, fields: Json) -> None:
        kind = getattr(self._types, f"{method.title().replace('_', '')}Request")
        request = kind.from_json(json.dumps(fields))
        operation = as_json(self._service.call(getattr(self._client, method), request))
        path = f"{self.path.partition('/clusters/')[0]}/operations/{operation['name']}"

        def progress() -> str | None:
            found = as_json(self._service.call(self._client.get_operation, {"name": path}))
            if found["status"] != "DONE":
                return str(found["detail"] or found["status"].lower())
            if (error := found.get("error", {})).get("code") or found["statusMessage"]:
                reason = error.get("message") or found["statusMessage"]
                if NO_CAPACITY.search(reason):
                    raise NoCapacityError(f"GKE failed: {reason}; {_ELSEWHERE}")
                raise ServiceError(f"GKE failed: {reason}")
            return None

        self._retries.wait(subject, progress)

    def wait(self, name: str) -> None:
        def progress() -> str | None:
            if not (pool := self.find(name)):
                raise ServiceError("the node pool is gone; run apply again")
            if "ERROR" in pool["status"]:
                raise ServiceError(
                    f"GKE reports: {trouble_of(pool)}; fix the cause, then delete or rename the pool"
                )
            return None if pool["status"] == "RUNNING" else str(pool["status"].lower())

        self._retries.wait(name, progress)

    def _groups(self, pool: Json) -> Iterator[tuple[str, Json]]:
        for url in pool["instanceGroupUrls"]:
            project, _, zone, _, group = url.split("/")[-5:]
            yield zone, {"project": project, "instance_group_manager": group}

    def zone_sizes(self, pool: Json) -> dict[str, int]:
        """Read each zone's current size from the instance groups; a node pool shows only its first size."""
        sizes = dict.fromkeys(pool["locations"], 0)
        for zone, group in self._groups(pool):
            found = self.compute.find("InstanceGroupManagers", zone=zone, **group) or {}
            sizes[zone] = sizes.get(zone, 0) + found.get("targetSize", 0)
        return sizes

    def nodes(self, name: str) -> dict[str, list[Node]]:
        """List a pool's machines by zone. Deleting one makes its group smaller."""
        found: dict[str, list[Node]] = {}
        for zone, group in self._groups(pool) if (pool := self.find(name)) else ():
            for each in self.compute.items(
                "InstanceGroupManagers.list_managed_instances", zone=zone, **group
            ):
                if each.get("currentAction") == "DELETING":
                    continue
                node, fields = last_part(each["instance"]), {"instances": [each["instance"]]}
                body = self.compute.message("InstanceGroupManagersDeleteInstancesRequest", fields)
                delete = partial(
                    self.compute.begin_deleting,
                    node,
                    "InstanceGroupManagers.delete_instances",
                    zone,
                    instance_group_managers_delete_instances_request_resource=body,
                    **group,
                )
                found.setdefault(zone, []).append(Node(node, delete=delete))
        return found


def trouble_of(live: Json) -> str:
    """Return what GKE says is wrong with a cluster or a node pool."""
    return "; ".join(each["message"] for each in live["conditions"]) or str(live["statusMessage"])
