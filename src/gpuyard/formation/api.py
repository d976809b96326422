"""What forming a cluster reads and changes through the Kubernetes API."""

import secrets
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar

import yaml
from lightkube import ApiError
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import Deployment
from lightkube.resources.core_v1 import ConfigMap, Node, Pod, Secret
from lightkube.types import PatchType

from gpuyard.common.json_types import Json
from gpuyard.hosts.survey.containerd import merged
from gpuyard.kube.client import KubeError, open_client
from gpuyard.kube.names import SERVER_LABEL
from gpuyard.kube.patience import PATIENCE_S, call_patiently
from gpuyard.spec.nodes import Taint, parse_taint
from gpuyard.spec.schema import Pool

T = TypeVar("T")

_SYSTEM = "kube-system"
_RIGHTS = "use an administrator's kubeconfig"
# What a node has from its pool, so that it can be taken away when the pool no longer has it.
_POOL_LABELS, _POOL_TAINTS = "gpuyard.io/pool-labels", "gpuyard.io/pool-taints"
_TOKEN_LIFE = timedelta(hours=2)
_GONE = 404


@dataclass(frozen=True)
class NodeView:
    name: str
    boot_id: str | None
    is_ready: bool
    source: Json
    """The whole object."""

    def pool_patch(self, pool: Pool) -> Json | None:
        """Return the merge patch that gives it a pool's labels and taints, unless it has them."""
        metadata = self.source["metadata"]
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        wanted = [*map(parse_taint, pool.taints)]
        marks = {_POOL_LABELS: " ".join(sorted(pool.labels)), _POOL_TAINTS: " ".join(map(str, wanted))}
        new_labels = dict.fromkeys(annotations.get(_POOL_LABELS, "").split()) | pool.labels
        replaced = {
            (each.key, each.effect)
            for each in (*wanted, *map(parse_taint, annotations.get(_POOL_TAINTS, "").split()))
        }
        present = self.source.get("spec", {}).get("taints", [])
        taints = [each for each in present if (each["key"], each["effect"]) not in replaced] + [
            *map(vars, wanted)
        ]
        if (
            all(labels.get(key) == value for key, value in new_labels.items())
            and all(annotations.get(key, "") == value for key, value in marks.items())
            and _as_set(taints) == _as_set(present)
        ):
            return None
        return {
            "metadata": {
                # The list of taints is replaced whole, so it must not have changed meanwhile.
                "resourceVersion": metadata["resourceVersion"],
                "labels": new_labels,
                "annotations": {key: value or None for key, value in marks.items()},
            },
            "spec": {"taints": taints},
        }


def _as_set(taints: Sequence[Json]) -> set[Taint]:
    return {Taint(each["key"], each.get("value", ""), each["effect"]) for each in taints}


def node_view(source: Json) -> NodeView:
    status = source.get("status", {})
    is_ready = any(
        (each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ())
    )
    return NodeView(source["metadata"]["name"], status.get("nodeInfo", {}).get("bootID"), is_ready, source)


@dataclass(frozen=True)
class ClusterState:
    nodes: Mapping[str, NodeView]
    config: Json
    """kubeadm's ClusterConfiguration. Empty for a cluster that kubeadm did not make."""
    kubelet: Json
    """The KubeletConfiguration that a joining host gets."""

    @property
    def version(self) -> str | None:
        return str(self.config.get("kubernetesVersion", "")).removeprefix("v") or None


class Api:
    """Each call is repeated while the API is away, as it is when the virtual IP moves."""

    def __init__(self, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        self._client = open_client(kubeconfig)

    def _call(self, action: str, request: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
        return call_patiently(action, _RIGHTS, request, patience_s)

    def _data(self, name: str, key: str, namespace: str = _SYSTEM) -> str:
        def read() -> str:
            with _ignoring(_GONE):
                return str((self._client.get(ConfigMap, name, namespace=namespace).data or {}).get(key, ""))
            return ""

        return self._call(f"read {name}", read)

    def nodes(self, patience_s: float = PATIENCE_S) -> dict[str, NodeView]:
        found = self._call("list the nodes", lambda: [*self._client.list(Node)], patience_s)
        return {view.name: view for view in (node_view(each.to_dict()) for each in found)}

    def state(self, patience_s: float) -> ClusterState:
        return ClusterState(
            self.nodes(patience_s),
            yaml.safe_load(self._data("kubeadm-config", "ClusterConfiguration")) or {},
            yaml.safe_load(self._data("kubelet-config", "kubelet")) or {},
        )

    def discovery(self) -> str:
        return self._data("cluster-info", "kubeconfig", "kube-public")

    def update_config(self, settings: Json) -> None:
        config = merged(yaml.safe_load(self._data("kubeadm-config", "ClusterConfiguration")), settings)
        patch = {"data": {"ClusterConfiguration": yaml.safe_dump(config)}}
        self._call(
            "update kubeadm-config",
            lambda: self._client.patch(ConfigMap, "kubeadm-config", patch, namespace=_SYSTEM),
        )

    @contextmanager
    def bootstrap_token(self) -> Iterator[str]:
        """Make a token with which hosts can join, for as long as the block runs."""
        public, private = (
            "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(n)) for n in (6, 16)
        )
        name = f"bootstrap-token-{public}"
        data = {
            "description": "gpuyard up",
            "token-id": public,
            "token-secret": private,
            "expiration": (datetime.now(UTC) + _TOKEN_LIFE).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "usage-bootstrap-authentication": "true",
            "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        }
        secret = Secret(
            metadata=ObjectMeta(name=name, namespace=_SYSTEM),
            type="bootstrap.kubernetes.io/token",
            stringData=data,
        )
        self._call("make a token for joining", lambda: self._client.apply(secret, field_manager="gpuyard-up"))
        try:
            yield f"{public}.{private}"
        finally:
            # If this fails, the token still expires.
            with suppress(KubeError):
                self._call(
                    "delete the token", lambda: self._client.delete(Secret, name, namespace=_SYSTEM), 10
                )

    def give_pool_settings(self, name: str, pool: Pool) -> None:
        def patch() -> None:
            if change := node_view(self._client.get(Node, name).to_dict()).pool_patch(pool):
                self._client.patch(Node, name, change, patch_type=PatchType.MERGE)

        self._call(f"label the node {name}", patch)

    def delete_node(self, name: str) -> None:
        def delete() -> None:
            with _ignoring(_GONE):
                self._client.delete(Node, name)

        self._call(f"delete the node {name}", delete)

    def job_nodes(self) -> list[str]:
        """List the node of each pod that runs a batch job."""
        pods = self._call(
            "list the jobs' pods",
            lambda: [*self._client.list(Pod, namespace="*", labels={SERVER_LABEL: None})],
        )
        return [
            pod.spec.nodeName
            for pod in pods
            if pod.spec and pod.spec.nodeName and pod.status and pod.status.phase == "Running"
            if pod.metadata and not (pod.metadata.ownerReferences or pod.metadata.deletionTimestamp)
        ]

    def spread_dns(self) -> None:
        """CoreDNS starts on the first node and stays there. Move a replica, so that DNS outlives it."""

        def spread() -> None:
            pods = [*self._client.list(Pod, namespace=_SYSTEM, labels={"k8s-app": "kube-dns"})]
            nodes = {pod.spec and pod.spec.nodeName for pod in pods}
            if pods[1:] and len(nodes) == 1 and all(nodes) and (metadata := pods[0].metadata):
                self._client.delete(Pod, metadata.name or "", namespace=_SYSTEM)

        self._call("move a DNS server", spread)

    def has_dns(self) -> bool:
        found = self._call(
            "read CoreDNS's state", lambda: self._client.get(Deployment, "coredns", namespace=_SYSTEM)
        )
        return bool(found.status and found.status.readyReplicas)


@contextmanager
def _ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status.code != status:
            raise
