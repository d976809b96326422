"""A GKE cluster that gpuyard makes or finds, and its kubeconfig."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.platforms.differences import Settings, differences
from gpuyard.platforms.errors import AbsentError, ExistsError, NoAnswerError, ServiceError
from gpuyard.platforms.google import token
from gpuyard.platforms.google.gke.cluster import Cluster, trouble_of
from gpuyard.platforms.google.gke.node_pools import cluster_path, node_pool
from gpuyard.platforms.google.network import Network, check_project
from gpuyard.platforms.google.rules import region_of
from gpuyard.platforms.google.service import KEY_VARIABLE, last_part
from gpuyard.platforms.infrastructure import (
    SYSTEM_POOL,
    ManagedCluster,
    Resource,
    system_pool_obstacles,
    with_settings,
)
from gpuyard.platforms.interface import Change, PlanRequest
from gpuyard.platforms.pools import SPEC_TAG, required, without_empty
from gpuyard.platforms.yaml_text import yaml_text
from gpuyard.spec.access import ANYWHERE
from gpuyard.spec.schema import Pool

_SYSTEM_MACHINE = "e2-standard-4"


class GkeInfrastructure(ManagedCluster):
    def __init__(self, request: PlanRequest) -> None:
        super().__init__(request)
        self._gke, self._cluster = required(self.spec.gke), Cluster(self.spec, self.retries)
        self._network = Network(self, self._cluster.compute, self._gke.network, self._gke.subnetwork)
        self._region = region_of(self._gke.location)

    @property
    def place(self) -> str:
        return cluster_path(self.spec)

    @cached_property
    def _live(self) -> Json | None:
        return self._cluster.read()

    @property
    def is_own(self) -> bool:
        return not self._live or self._live["resourceLabels"].get(SPEC_TAG) == self.spec.name

    def obstacles(self) -> Iterator[str]:
        try:
            live = self._live
        except NoAnswerError:
            raise
        except ServiceError as error:
            yield f"{error}; the project needs the Kubernetes Engine API, and you a role for it"
            check_project(self._cluster.compute, self.spec.name)
            raise
        yield from system_pool_obstacles(self.spec) if self.is_own else ()
        if live:
            old = {key: last_part(live[key]) for key in ("network", "subnetwork")}
            new = {key: last_part(name) for key in old if (name := getattr(self._gke, key))}
            yield from (
                f"gke.{each} can't be changed in a cluster that exists" for each in differences(old, new)
            )
        elif self._gke.cluster and not self.request.is_whole_cluster:
            raise NotFoundError(
                f"there is no cluster {self.place}; check the keys under [gke], or let `up` make it"
            )
        elif self.spec.imported:
            yield f"there is no cluster {self.place}, with the imported pools; check the keys under [gke]"
        else:
            check_project(self._cluster.compute, self.spec.name)
            yield from self._network.obstacles([self._region])

    def removal_obstacles(self) -> Iterator[str]:
        others = [
            each["name"]
            for each in (self._live["nodePools"] if self._live and self.is_own else ())
            if each["config"]["resourceLabels"].get(SPEC_TAG) != self.spec.name
            and not each.get("autoscaling", {}).get("autoprovisioned")
        ]
        if others:
            yield f"the cluster has {listed(others)}, which gpuyard did not make; delete those pools first"

    def pool_request(self) -> PlanRequest:
        if not self.is_own:
            return self.request
        live: Json = next(
            (each for each in (self._live or {}).get("nodePools", ()) if each["name"] == SYSTEM_POOL), {}
        )
        # It stays in its zone when the other pools move, since the queue's disk is there.
        zones = live.get("locations") or [zone for pool in self.spec.pools.values() for zone in pool.zones]
        first = zones[:1] if live or self._gke.location == self._region else []
        system = Pool(machine=_SYSTEM_MACHINE, nodes=1, zones=first)
        return replace(self.request, spec=with_settings(self.spec, system))

    def resources(self) -> list[Resource]:
        if not self.is_own:
            return []
        settings: Settings = {
            "gke.location": self._gke.location,
            "gke.network": self._network.name,
            "gke.allowed_sources": self._gke.allowed_sources,
        }
        name = last_part(self.place)
        cluster = Resource(
            "cluster", name, lambda: self._live, self._create, self._delete, settings, self._update
        )
        # A cluster keeps the network that it was made in, whatever the spec has stopped naming.
        if self._live and self._network.is_own and last_part(self._live["network"]) != self.name:
            self._network = Network(
                self, self._cluster.compute, self._live["network"], self._live["subnetwork"]
            )
        return [*self._network.resources([self._region]), cluster]

    def _endpoints(self) -> Json:
        blocks = [{"cidrBlock": each} for each in self._gke.allowed_sources]
        networks = (
            {"enabled": False}
            if ANYWHERE in self._gke.allowed_sources
            else {"enabled": True, "cidrBlocks": blocks}
        )
        return {
            "ipEndpointsConfig": {
                "enabled": True,
                "enablePublicEndpoint": True,
                "authorizedNetworksConfig": networks,
            }
        }

    def _create(self) -> None:
        system, network = node_pool(self.pool_request().spec, SYSTEM_POOL), self._network
        names = {"network": network.path(self._region), "subnetwork": network.subnetwork}
        body = {
            "name": last_part(self.place),
            "description": self.description,
            "resourceLabels": {SPEC_TAG: self.spec.name},
            **{key: path if network.is_shared else last_part(path) for key, path in names.items() if path},
            "locations": system["locations"],
            "nodePools": [system],
            "releaseChannel": {"channel": "REGULAR"},
            "ipAllocationPolicy": {"useIpAliases": True},
            "networkConfig": {"defaultEnablePrivateNodes": True},
            "controlPlaneEndpointsConfig": self._endpoints(),
            # Without it, any job could act as the nodes' service account.
            "workloadIdentityConfig": {"workloadPool": f"{self._gke.project}.svc.id.goog"},
        }
        with suppress(ExistsError):
            fields = {"parent": self.place.partition("/clusters/")[0], "cluster": body}
            self._cluster.send(last_part(self.place), "create_cluster", fields)
        self._wait()

    def _wait(self) -> None:
        def progress() -> str | None:
            if not (live := self._cluster.read()):
                raise ServiceError("the cluster is gone; try again")
            if live["status"] == "ERROR":
                raise ServiceError(_failure(live))
            return "provisioning" if live["status"] == "PROVISIONING" else None

        self.retries.wait(last_part(self.place), progress)

    def _update(self, live: Json) -> Change | None:
        if live["status"] in ("ERROR", "STOPPING"):
            raise RefusedError(_failure(live))
        if live["status"] == "PROVISIONING":
            return Change(live["name"], "Wait for the cluster", finish=self._wait)
        ips = live.get("controlPlaneEndpointsConfig", {}).get("ipEndpointsConfig", {})
        networks, new = ips.get("authorizedNetworksConfig", {}), self._gke.allowed_sources
        old = (
            [each["cidrBlock"] for each in networks["cidrBlocks"]] if networks.get("enabled") else [ANYWHERE]
        )
        key = "gke.allowed_sources"
        if not (
            found := differences({key: sorted(old)}, {key: [ANYWHERE] if ANYWHERE in new else sorted(new)})
        ):
            return None
        fields = {"name": self.place, "update": {"desiredControlPlaneEndpointsConfig": self._endpoints()}}
        update = partial(self._cluster.send, live["name"], "update_cluster", fields)
        return Change(live["name"], "Set who may reach the cluster", update, differences=found)

    def _delete(self, live: Json) -> None:
        if live["status"] != "STOPPING":
            with suppress(AbsentError):
                self._cluster.send(live["name"], "delete_cluster", {"name": self.place})
        self.retries.wait(live["name"], lambda: "deleting" if self._cluster.read() else None)

    def kubeconfig(self) -> str | None:
        live = self._cluster.read()
        if not live or live["status"] in ("PROVISIONING", "STOPPING", "ERROR"):
            return None
        if address := live["endpoint"]:
            authority = live["masterAuth"]["clusterCaCertificate"]
            cluster = {"server": f"https://{address}", "certificate-authority-data": authority}
        else:
            # A cluster without an IP endpoint has a name, whose certificate is a public one.
            cluster = {
                "server": f"https://{live['controlPlaneEndpointsConfig']['dnsEndpointConfig']['endpoint']}"
            }
        key = os.environ.get(KEY_VARIABLE)
        plugin = without_empty(
            apiVersion=token.API_VERSION,
            command=sys.executable,
            args=["-P", "-m", token.__name__],
            env=key and [{"name": KEY_VARIABLE, "value": os.path.abspath(key)}],
        )
        name = self.spec.name
        return yaml_text(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": name,
                "clusters": [{"name": name, "cluster": cluster}],
                "users": [{"name": name, "user": {"exec": plugin}}],
                "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            }
        )


def _failure(live: Json) -> str:
    if live["status"] == "STOPPING":
        return "the cluster is being deleted; try again once it is gone"
    return f"GKE could not make the cluster: {trouble_of(live)}; fix the cause, and run `down` and `up`"
