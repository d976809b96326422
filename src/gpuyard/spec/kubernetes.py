"""The spec's `[kubernetes]` table."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from gpuyard.common.host_names import Target, parse_targets
from gpuyard.spec.fields import Line, OwnPath, Table, Texts, Version

API_PORT = 6443
HOST_PREFIX_LENGTH = 24
"""The size of each host's part of `pod_subnet`."""

PodNetwork = Literal["routes", "vxlan", "own"]


def _plain(value: Any) -> Any:
    """Reduce a TOML value to what JSON has."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, str | int | float) else str(value)


_Settings = Annotated[dict[str, Any], AfterValidator(_plain)]


class Kubernetes(Table):
    """The cluster whose nodes the hosts are. With `control_plane`, gpuyard forms it."""

    control_plane: Texts = []
    """One, three or five of the pools' hosts. They take jobs too, unless their pool has a taint."""
    version: Version | None = None
    """The release of Kubernetes, such as "1.34.3". Raising it upgrades the cluster. Without it, a new cluster
    gets the bundle's, and keeps it."""
    kubeconfig: OwnPath | None = None
    """Without `control_plane`, the cluster that `up` joins, in which machines are drained, and in which
    TKGI's chart is installed. With it, where the new cluster's kubeconfig is written, in place of
    ~/.config/gpuyard/clusters/NAME/kubeconfig."""
    bundle: OwnPath | None = None
    """A file from `gpuyard bundle`, in place of downloads. `up --bundle` sets it."""
    virtual_ip: Line | None = None
    """A free address on the control plane's subnet, which keepalived moves to a host whose API answers."""
    load_balancer: Line | None = None
    """In place of `virtual_ip`, the `name[:port]` of your own balancer in front of port 6443."""
    names: Texts = []
    """More names and addresses for the API server's certificate."""
    pod_network: PodNetwork | None = None
    """By default `routes` if all hosts are on one subnet, and else `vxlan`, which clouds need too. With
    `own`, you install a network plugin yourself."""
    pod_subnet: Line = "10.244.0.0/16"
    """The pods' addresses. Each host takes a /24 of them."""
    service_subnet: Line = "10.96.0.0/16"
    """The services' addresses."""
    host_subnet: Line | None = None
    """Which of a host's addresses the cluster uses. By default, that of its default route."""
    kubelet: _Settings = {}
    """Fields of KubeletConfiguration, for a new cluster."""
    kube_proxy: _Settings = {}
    """Fields of KubeProxyConfiguration, for a new cluster."""
    containerd: _Settings = {}
    """Keys of the CRI plugin's table in containerd's config."""


def named_by(pattern: str, hosts: Iterable[Target]) -> dict[str, Target | None]:
    """Look up each name of a pattern among the hosts. A name may leave out the user."""
    known = {host.file_name.lower(): host for host in hosts}
    return {each.name: known.get(each.file_name.lower()) for each in parse_targets(pattern)}
