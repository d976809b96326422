"""The platforms, and the rules that hold on all of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module

from gpuyard.common.host_names import MAX_HOSTS
from gpuyard.common.text import listed
from gpuyard.platforms.interface import Platform
from gpuyard.platforms.pools import total_nodes
from gpuyard.platforms.shared_rules import for_each_pool, source_rules
from gpuyard.spec.access import Firewall
from gpuyard.spec.fields import Table
from gpuyard.spec.problems import Problem
from gpuyard.spec.schema import ClusterSpec, Pool

# Each platform's package, which is imported only for a spec that has the platform.
PLATFORMS = {"tkgi": "tkgi", "tke": "tke", "gke": "google.gke", "gce": "google.gce", "yaook": "yaook"}

_SHARED_KEYS = "gpu gpus_per_node use hosts nodes"
# The other keys of a pool that each platform uses. A table's name stands for all of its keys.
_POOL_KEYS = {
    "hosts": "max_nodes kernel driver runtime agent mig partitions vgpu labels taints",
    "tkgi": "max_nodes zones cpus memory_gb disk_gb labels taints tkgi agent vgpu.types mig.profiles "
    "driver.branch driver.version driver.module driver.cuda driver.cudnn driver.source",
    "tke": "max_nodes machine image zones disk_gb spot labels taints tke mig.profiles "
    "driver.version driver.cuda driver.cudnn driver.url driver.source",
    "gke": "max_nodes machine image zones disk_gb spot reservation flex_start_hours "
    "labels taints gke mig.profiles",
    "gce": "machine image zones disk_gb spot reservation flex_start_hours driver runtime agent mig "
    "labels taints",
    "yaook": "machine image zones cpus memory_gb disk_gb labels taints "
    "vgpu.types vgpu.placement vgpu.manager_url",
}


def platform_of(spec: ClusterSpec) -> Platform:
    platform: Platform = import_module(f"gpuyard.platforms.{PLATFORMS[spec.platform]}").PLATFORM
    return platform


def platform_rules(spec: ClusterSpec) -> Iterator[Problem]:
    for name in PLATFORMS:
        if name in spec.model_fields_set and name != spec.platform:
            yield Problem((name,), f'is for platform = "{name}"; set that, or remove the table')
    yield from for_each_pool(spec, partial(_pool_rules, spec.platform))
    if spec.platform == "hosts":
        if spec.imported:
            yield Problem(("imported",), "is for a platform, and hosts are listed in their pools; remove it")
        return
    ids = Counter(each for members in spec.imported.values() for each in members)
    for pool, members in spec.imported.items():
        if twice := [each for each in members if ids[each] > 1]:
            yield Problem(("imported", pool), f"{twice[0]} is listed twice; keep one")
    table = getattr(spec, spec.platform)
    if isinstance(table, Firewall):
        yield from source_rules(spec.platform, table.allowed_sources)
    if table is None:
        yield Problem((spec.platform,), f"is missing; add [{spec.platform}], which says where the cluster is")
    if total_nodes(spec) > MAX_HOSTS:
        largest = max(spec.pools, key=lambda name: spec.pools[name].nodes or 0)
        yield Problem(("pools", largest, "nodes"), f"the spec has more than the limit of {MAX_HOSTS} nodes")
    yield from platform_of(spec).rules(spec)


def platforms_with(path: Sequence[str]) -> list[str]:
    """List the platforms on which this key of a pool has an effect."""
    return [
        name
        for name, keys in _POOL_KEYS.items()
        if {path[0], ".".join(path)} & {*keys.split(), *_SHARED_KEYS.split()}
    ]


def _pool_rules(platform: str, _: str, pool: Pool) -> Iterator[Problem]:
    for path in _set_keys(pool):
        if platform not in (platforms := platforms_with(path)):
            yield Problem(path, f"has no effect on {platform}, only on {listed(platforms)}; remove it")
    if platform == "hosts":
        return
    if pool.nodes is None and not (pool.hosts or pool.tke.existing):
        yield Problem(("nodes",), "is missing; say how many machines the pool has")
    if pool.gpu[1:] and not pool.hosts:
        yield Problem(("gpu",), "must be one model, since a pool's machines are alike; make a pool for each")
    if not pool.gpu and not pool.hosts:
        for_gpus = pool.model_fields_set & {"gpus_per_node", "driver", "mig", "vgpu", "gke", "tkgi"}
        if for_gpus or pool.use != "containers":
            yield Problem(("gpu",), f"is missing; {min(for_gpus, default='use')} is for a pool with GPUs")


def _set_keys(pool: Pool) -> Iterator[tuple[str, ...]]:
    for key in sorted(pool.model_fields_set):
        value = getattr(pool, key)
        if isinstance(value, Table):
            yield from ((key, inner) for inner in sorted(value.model_fields_set))
        else:
            yield (key,)
