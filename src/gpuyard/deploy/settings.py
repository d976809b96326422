"""The queue's config.toml: what follows from the spec's pools, under the site's own settings."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from ipaddress import ip_address

from gpuyard.batch.config.kubernetes import KubernetesConfig
from gpuyard.batch.config.server import Config, likely_mistakes
from gpuyard.common.json_types import Json
from gpuyard.common.labels import DNS_NAME, POOL_GPU_LABEL, POOL_LABEL
from gpuyard.deploy.shared_folders import SharedFolder, is_system_folder
from gpuyard.deploy.site import Site
from gpuyard.kube.names import label_value
from gpuyard.platforms.pools import mig_profiles, node_bounds, node_labels, taints_of
from gpuyard.platforms.tkgi.values import merged
from gpuyard.spec.problems import Problem
from gpuyard.spec.schema import ClusterSpec, Pool
from gpuyard.spec.settings_file import check_settings

SPEC_LABEL = "gpuyard.io/spec"
"""A host gets it once its shared folders have been checked, and takes jobs only then."""

_AUTOSCALED = ("gke", "tke")


def plain(table: Json) -> Json:
    """The spec has numbers with a point as Decimal, which neither TOML nor JSON can write."""
    text = json.dumps(table, default=lambda value: float(value) if isinstance(value, Decimal) else str(value))
    copy: Json = json.loads(text)
    return copy


def taint_keys(spec: ClusterSpec) -> list[str]:
    return sorted({taint.key for pool in spec.pools.values() for taint in taints_of(pool)})


def queue_settings(spec: ClusterSpec, site: Site, folders: Sequence[SharedFolder]) -> Json:
    own = plain(spec.queue.settings)
    own_table = own.get("kubernetes", {})
    table: Json = {"image": spec.queue.image or site.job_image, "gangs": {"rdma": True}}
    if more := [key for key in taint_keys(spec) if key not in KubernetesConfig().tolerations]:
        table["tolerations"] = [*KubernetesConfig().tolerations, *more]
    if site.hosts:
        table["node_selector"] = {SPEC_LABEL: label_value(spec.name)}
    if growing := {name: _growing(name, pool) for name, pool in spec.pools.items() if _grows(spec, pool)}:
        table["pools"] = growing
    settings = merged({"kubernetes": table}, own)
    listed = own_table.get("volumes", [])
    taken = {each["path"].rstrip("/") for each in listed}
    found = [
        {"path": each.path, "host_path": each.path, **({"read_only": True} if each.is_read_only else {})}
        for each in folders
        if each.path not in taken
    ]
    if found:
        settings["kubernetes"]["volumes"] = [*listed, *found]
    return settings


def _grows(spec: ClusterSpec, pool: Pool) -> bool:
    least, most = node_bounds(pool)
    return spec.platform in _AUTOSCALED and pool.use == "containers" and most > least


def _growing(name: str, pool: Pool) -> Json:
    labels = node_labels(name, pool)
    gpu = pool.gpu[0] if pool.gpu and ":" not in pool.gpu[0] else labels.get(POOL_GPU_LABEL)
    table = {
        "max_nodes": pool.max_nodes,
        "node_selector": {POOL_LABEL: labels[POOL_LABEL]},
        "gpu": gpu,
        "gpus_per_node": pool.gpus_per_node,
        "mig": next(iter(mig_profiles(pool)), None),
        "shares": pool.gke.clients,
        "cpus": pool.cpus,
        "memory_mib": pool.memory_gb and pool.memory_gb * 1024,
    }
    return {key: value for key, value in table.items() if value}


def queue_rules(spec: ClusterSpec) -> Iterator[Problem]:
    queue = spec.queue
    for problem in check_settings(plain(queue.settings), Config, likely_mistakes)[1]:
        yield replace(problem, path=("queue", "settings", *problem.path))
    if queue.address and not (is_ip_address(queue.address) or re.fullmatch(DNS_NAME, queue.address.lower())):
        yield Problem(
            ("queue", "address"), "must be a host name or an IP address, without a scheme or a port"
        )
    if queue.host and queue.storage_class:
        yield Problem(("queue", "host"), "does not go with storage_class, whose volume any node can use")
    for index, path in enumerate(queue.shared_folders or ()):
        if is_system_folder(path) or ":" in path:
            yield Problem(
                ("queue", "shared_folders", index), "can't be given to jobs; list only users' folders"
            )
    server = queue.chart.get("server")
    if isinstance(server, dict) and "config" in server:
        yield Problem(("queue", "chart", "server", "config"), "put these settings in [queue.settings]")


def is_ip_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True
