"""The chart's values for a spec on a site."""

import hashlib
from collections.abc import Sequence
from functools import cache

import tomlkit

from gpuyard.common.json_types import Json
from gpuyard.common.labels import POOL_LABEL
from gpuyard.deploy.settings import plain, queue_settings, taint_keys
from gpuyard.deploy.shared_folders import SharedFolder
from gpuyard.deploy.site import Host, Site
from gpuyard.kube.names import label_value
from gpuyard.platforms.tkgi.values import merged
from gpuyard.spec.agent_file import settings_for
from gpuyard.spec.chart import CHART, pools_with_agents
from gpuyard.spec.schema import ClusterSpec

VOLUME_FOLDER = "/var/lib/gpuyard-queue"
SERVICE_PORT = 8750

_GPU_TAINTS = ("nvidia.com/gpu", "amd.com/gpu")
_CONTROL_PLANE_TAINT = "node-role.kubernetes.io/control-plane"


@cache
def _chart_digest() -> str:
    """Between releases, the chart changes without its version."""
    files = sorted(each for each in CHART.rglob("*") if each.is_file())
    return hashlib.sha256(b"\0".join(each.read_bytes() for each in files)).hexdigest()[:12]


def host_address(spec: ClusterSpec, site: Site, volume_host: Host | None) -> str | None:
    """The server's address, unless a load balancer is to give it."""
    host = volume_host or next(iter(site.hosts), None)
    return spec.queue.address or site.address or (host.address if host else None)


def chart_values(
    spec: ClusterSpec, site: Site, volume_host: Host | None, folders: Sequence[SharedFolder]
) -> Json:
    repository, _, tag = site.image.rpartition(":")
    tolerations = [
        {"key": key, "operator": "Exists"} for key in dict.fromkeys((*_GPU_TAINTS, *taint_keys(spec)))
    ]
    pools = {
        name: {"nodeSelector": {POOL_LABEL: label_value(name)}, "agent": settings_for(pool)}
        for name, pool in pools_with_agents(spec).items()
        if site.has_agent
    }
    server: Json = {
        "enabled": True,
        "config": tomlkit.dumps(queue_settings(spec, site, folders)),
        "hostnames": [address.lower()] if (address := host_address(spec, site, volume_host)) else [],
        "serviceType": "LoadBalancer",
        "storage": {"size": f"{spec.queue.storage_gb}Gi", "className": spec.queue.storage_class or ""},
        "tolerations": [*tolerations, {"key": _CONTROL_PLANE_TAINT, "operator": "Exists"}],
    }
    if site.hosts:
        server |= {"serviceType": "NodePort", "nodePort": spec.queue.port}
    if url := spec.queue.database:
        server["database"] = {"url": url}
    if volume_host:
        server["storage"] = {"local": {"node": volume_host.node, "path": VOLUME_FOLDER}}
    values = {
        "image": {"repository": repository, "tag": tag},
        "agents": bool(pools),
        "pools": pools,
        "tolerations": tolerations,
        "server": server,
        "up": {"spec": spec.name, "chart": _chart_digest(), "sharedFolders": [each.path for each in folders]},
    }
    if spec.platform == "gke":
        # GKE allows the system's priority classes only in kube-system.
        values["priorityClassName"] = ""
    return merged(merged(values, site.values), plain(spec.queue.chart))
