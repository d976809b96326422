"""A copy of the cluster's state, which watches keep current. It reports each node that changes."""

import asyncio
import time
from collections.abc import Callable, Iterator

from gpuyard.batch.config.server import Config
from gpuyard.common.json_types import Json
from gpuyard.kube.api import CORE, DRA, NOT_FOUND, Api
from gpuyard.kube.client import KubeError
from gpuyard.kube.names import DRA_DRIVER, REPAIR_ANNOTATION, SERVER_LABEL
from gpuyard.kube.watch import Key, Watch
from gpuyard.repair.board import RepairBoard
from gpuyard.repair.messages import Report
from gpuyard.runners.kubernetes.nodes.host import Host, Tenant
from gpuyard.runners.kubernetes.nodes.quantities import requests_of
from gpuyard.scheduler.nodes import GLOBAL, Grant, Node

_BACKOFF_S = 30


class ClusterCache:
    def __init__(self, api: Api, config: Config, server: str, namespace: str) -> None:
        self.api, self.config, self.server, self.namespace = api, config, server, namespace
        self.hosts: dict[str, Host] = {}
        self.on_node: Callable[[str, Node | None], None] = lambda name, node: None
        self.on_own_pod: Callable[[str, Json | None], None] = lambda name, pod: None
        self.repairs = RepairBoard()
        self.has_dra, self.is_loaded = True, False
        self.pods = Watch(api, f"{CORE}/pods", self._pod_changed)
        self._watches = [Watch(api, f"{CORE}/nodes", self._node_changed), self.pods]
        self._dra_watches = [
            Watch(api, f"{DRA}/resourceslices", self._slice_changed),
            Watch(api, f"{DRA}/resourceclaims", self._claim_changed),
        ]
        self._tenant_nodes: dict[Key, str] = {}
        self._slice_nodes: dict[Key, str] = {}
        self._claims: dict[Key, list[tuple[str, str]]] = {}
        self._own_pods: dict[str, Json] = {}
        self._own_claims: dict[str, Json] = {}
        self._own_tenants: dict[str, list[str]] = {}
        """The server's pods that count as tenants, each with the claims that it holds."""

    async def load(self) -> None:
        for watch in self._watches:
            await watch.load()
        try:
            for watch in self._dra_watches:
                await watch.load()
            self._watches += self._dra_watches
        except KubeError as error:
            if error.status != NOT_FOUND:
                raise
            self.has_dra = False
        self.is_loaded = True

    @property
    def refusal(self) -> str | None:
        """Why the copy is not kept current, if the API server refuses a watch."""
        return next((watch.refusal for watch in self._watches if watch.refusal), None)

    async def follow(self) -> None:
        await asyncio.gather(*(watch.follow() for watch in self._watches))

    def host(self, name: str) -> Host:
        if name not in self.hosts:
            self.hosts[name] = Host(name)
        return self.hosts[name]

    def in_use(self) -> Iterator[Host]:
        return (host for host in self.hosts.values() if host.node)

    def reconfigure(self, config: Config) -> None:
        if config != self.config:
            self.config = config
            for host in list(self.hosts.values()):
                self.publish(host)

    def add_grant(self, grant: Grant) -> None:
        (host := self.host(grant.node)).grants.append(grant)
        self._grants_changed(host)

    def remove_grant(self, grant: Grant) -> None:
        (host := self.host(grant.node)).grants.remove(grant)
        self._grants_changed(host)

    def _grants_changed(self, host: Host) -> None:
        # Which cards are counted as other pods' depends on which cards the queue holds.
        if not host.node or host.node.withheld:
            self.publish(host)

    def count_as_tenant(self, name: str) -> None:
        """Count what one of the server's pods holds as taken, although no attempt has that pod."""
        if stored := self._own_pods.get(name):
            self._own_tenants.setdefault(name, [])
            self._pod_changed((self.namespace, name), stored)

    def back_off(self, host: Host, why: str) -> None:
        """Close a node for a while, so that a task that could not start there is not sent right back."""
        host.backoff = time.monotonic() + _BACKOFF_S, why
        self.publish(host)
        asyncio.get_running_loop().call_later(_BACKOFF_S + 0.1, lambda: self.publish(self.host(host.name)))

    def publish(self, host: Host, always: bool = False) -> None:
        """Report the host's node if it has changed, and forget a host of which nothing is left."""
        node = host.as_node(self.config) if host.name != GLOBAL else None
        if node != host.node or always:
            host.node = node
            self.on_node(host.name, node)
        if not (host.exists or host.tenants or host.slices or host.claimed or host.grants):
            self.hosts.pop(host.name, None)

    def _is_own(self, key: Key, stored: Json) -> bool:
        labels = stored["metadata"].get("labels", {})
        return key[0] == self.namespace and labels.get(SERVER_LABEL) == self.server

    def _node_changed(self, key: Key, stored: Json | None) -> None:
        annotations = stored["metadata"].get("annotations", {}) if stored else {}
        self.repairs.report(key[1], Report.parse(annotations.get(REPAIR_ANNOTATION)))
        host = self.host(key[1])
        before = host.is_fenced, host.is_unreachable
        host.update(stored)
        self.publish(host, always=before != (host.is_fenced, host.is_unreachable))

    def _pod_changed(self, key: Key, pod: Json | None) -> None:
        if key[0] == self.namespace and (not pod or self._is_own(key, pod)):
            self._own_pod_changed(key[1], pod)
            pod = pod if key[1] in self._own_tenants else None
        tenant, node, name = None, self._tenant_nodes.pop(key, ""), "/".join(key)
        if node and pod and pod["spec"].get("nodeName") != node:
            # The watch has missed that a new pod took over the name.
            self.host(node).tenants.pop(name, None)
            self.publish(self.host(node))
            node = ""
        if pod and _holds_resources(pod):
            owners = {each["kind"] for each in pod["metadata"].get("ownerReferences", ())}
            tenant = Tenant(requests_of(pod), bool(owners & {"DaemonSet", "Node"}))
            node = self._tenant_nodes[key] = pod["spec"]["nodeName"]
        if node and (host := self.host(node)).tenants.get(name) != tenant:
            host.tenants.pop(name, None)
            host.tenants.update({name: tenant} if tenant else {})
            self.publish(host)

    def _own_pod_changed(self, name: str, pod: Json | None) -> None:
        self._own_pods.pop(name, None)
        self._own_pods.update({name: pod} if pod else {})
        if (before := self._own_tenants.pop(name, None)) is not None:
            claims = pod["spec"].get("resourceClaims", ()) if pod and _holds_resources(pod) else ()
            now = [each["resourceClaimName"] for each in claims if "resourceClaimName" in each]
            self._own_tenants.update({name: now} if pod else {})
            for claim in {*before, *now} & self._own_claims.keys():
                self._claim_changed((self.namespace, claim), self._own_claims[claim])
        self.on_own_pod(name, pod)

    def _slice_changed(self, key: Key, stored: Json | None) -> None:
        spec = stored["spec"] if stored and stored["spec"]["driver"] == DRA_DRIVER else {}
        if not (node := spec.get("nodeName") or self._slice_nodes.pop(key, None)):
            return
        host = self.host(node)
        host.slices.pop(key[1], None)
        if spec:
            self._slice_nodes[key], host.slices[key[1]] = node, spec
        host.read_offers()
        self.publish(host)

    def _claim_changed(self, key: Key, claim: Json | None) -> None:
        before, now, name = self._claims.pop(key, []), [], "/".join(key)
        if key[0] == self.namespace and (not claim or self._is_own(key, claim)):
            self._own_claims.pop(key[1], None)
            self._own_claims.update({key[1]: claim} if claim else {})
            claim = claim if any(key[1] in held for held in self._own_tenants.values()) else None
        if claim:
            results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
            now = [
                (each["pool"], each["device"])
                for each in results
                if each["driver"] == DRA_DRIVER and not each.get("adminAccess")
            ]
        for node, device in before:
            if self.host(node).claimed.get(device) == name:
                del self.hosts[node].claimed[device]
        for node, device in now:
            self.host(node).claimed[device] = name
        self._claims.update({key: now} if now else {})
        for node in {node for node, _ in (*before, *now)}:
            self.publish(self.host(node))


def _holds_resources(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName")) and pod["status"].get("phase") not in ("Succeeded", "Failed")
