"""The config files that kubeadm is given."""

from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from gpuyard.bundle.contents import Contents
from gpuyard.common.json_types import Json
from gpuyard.formation.roster import Member, Roster
from gpuyard.hosts.survey.containerd import merged
from gpuyard.spec.kubernetes import API_PORT, Kubernetes
from gpuyard.spec.nodes import parse_taint
from gpuyard.spec.schema import Pool

JOIN_FOLDER = "/run/gpuyard/join"

_KUBEADM = "kubeadm.k8s.io/v1beta4"
_KUBELET: Json = {
    "cgroupDriver": "systemd",
    # Pods get no swap either way, and the host's own programs keep theirs.
    "failSwapOn": False,
    # The usual 10 and 15% of a GPU host's disks are hundreds of gigabytes.
    "evictionHard": {
        "memory.available": "100Mi",
        "nodefs.available": "5%",
        "nodefs.inodesFree": "5%",
        "imagefs.available": "5%",
    },
}


@dataclass(frozen=True)
class Invitation:
    """The short-lived secrets with which hosts join."""

    token: str
    discovery: str
    """A kubeconfig with the API's address and its certificate authority."""
    certificate_key: str | None = None
    """Opens the control plane's shared keys."""


def kubelet_settings(settings: Kubernetes) -> Json:
    return _KUBELET | settings.kubelet


def image_settings(contents: Contents) -> Json:
    return {
        "imageRepository": contents.image_repository,
        "etcd": {"local": {"imageTag": contents.etcd_tag}},
        "dns": {"imageTag": contents.coredns_tag},
    }


def init_config(
    settings: Kubernetes,
    roster: Roster,
    member: Member,
    pool: Pool,
    contents: Contents,
    names: Sequence[str],
    has_nftables: bool,
) -> str:
    """`names` are those under which this machine may reach the API."""
    start = {
        "apiVersion": _KUBEADM,
        "kind": "InitConfiguration",
        # kubeadm insists on making one. Hosts join with another.
        "bootstrapTokens": [{"ttl": "5m"}],
        "localAPIEndpoint": _local_endpoint(member),
        "nodeRegistration": _registration(member, pool),
    }
    cluster = {
        "apiVersion": _KUBEADM,
        "kind": "ClusterConfiguration",
        "clusterName": roster.name,
        "kubernetesVersion": f"v{contents.kubernetes}",
        "controlPlaneEndpoint": roster.endpoint,
        "apiServer": {"certSANs": list(dict.fromkeys([*names, "localhost", "127.0.0.1"]))},
        "networking": {"podSubnet": roster.pod_subnet, "serviceSubnet": roster.service_subnet},
        **image_settings(contents),
    }
    if roster.pod_network != "own":
        # The roster hands out the ranges, so that a host has its routes before it joins.
        cluster["controllerManager"] = {"extraArgs": [{"name": "allocate-node-cidrs", "value": "false"}]}
    kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
    proxy = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables" if has_nftables else "iptables",
        # The queue's port must answer at the virtual IP too.
        "nodePortAddresses": ["0.0.0.0/0"],
    }
    documents = [start, cluster, kubelet | kubelet_settings(settings), merged(proxy, settings.kube_proxy)]
    return yaml.safe_dump_all(documents, sort_keys=False)


def join_config(member: Member, pool: Pool, invitation: Invitation) -> str:
    config: Json = {
        "apiVersion": _KUBEADM,
        "kind": "JoinConfiguration",
        "discovery": {
            "file": {"kubeConfigPath": f"{JOIN_FOLDER}/discovery.yaml"},
            "tlsBootstrapToken": invitation.token,
        },
        "nodeRegistration": _registration(member, pool),
    }
    if member.is_control_plane:
        key = invitation.certificate_key
        config["controlPlane"] = {"localAPIEndpoint": _local_endpoint(member), "certificateKey": key}
    return yaml.safe_dump(config)


def sharing_config(member: Member, cluster: Json, certificate_key: str) -> str:
    """Return the config with which a control-plane host uploads the shared keys."""
    start = {
        "apiVersion": _KUBEADM,
        "kind": "InitConfiguration",
        "certificateKey": certificate_key,
        "localAPIEndpoint": _local_endpoint(member),
        "nodeRegistration": _registration(member, Pool()),
    }
    return yaml.safe_dump_all([start, cluster])


def _local_endpoint(member: Member) -> Json:
    return {"advertiseAddress": member.address, "bindPort": API_PORT}


def _registration(member: Member, pool: Pool) -> Json:
    return {
        "name": member.node,
        "criSocket": "unix:///run/containerd/containerd.sock",
        # An empty list also keeps kubeadm's taint off the control plane.
        "taints": [vars(parse_taint(text)) for text in pool.taints],
        "kubeletExtraArgs": [{"name": "node-ip", "value": member.address}],
        "imagePullPolicy": "Never",
        "ignorePreflightErrors": ["NumCPU"],
    }
