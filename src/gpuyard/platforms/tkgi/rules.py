"""The spec rules of TKGI and vSphere, which find most of these mistakes only while building the cluster."""

from collections.abc import Iterator
from functools import partial

from gpuyard.catalog import vgpu
from gpuyard.catalog.files import data_table
from gpuyard.catalog.kinds import find_kind
from gpuyard.catalog.vendors import VENDOR_IDS
from gpuyard.common.labels import DNS_NAME
from gpuyard.common.text import listed, nearest
from gpuyard.common.versions import parse_version
from gpuyard.platforms.shared_rules import (
    for_each_pool,
    licence_rules,
    one_vgpu_type_rules,
    pattern_rule,
    stored_url_rules,
)
from gpuyard.platforms.tkgi.capacity import capacity_rules
from gpuyard.platforms.tkgi.cards import WorkerGpus, gpu_pools, hosts_for, worker_gpus
from gpuyard.platforms.tkgi.charts import chart_has, operator_driver
from gpuyard.solvers.nvidia import choose_nvidia
from gpuyard.spec.agent_file import settings_for
from gpuyard.spec.problems import KeyPath, Problem, refusal
from gpuyard.spec.schema import ClusterSpec, Pool
from gpuyard.spec.tkgi import Tkgi


def rules(spec: ClusterSpec) -> Iterator[Problem]:
    yield from for_each_pool(spec, partial(_pool_rules, spec))
    if spec.name != spec.name.lower():
        message = "a cluster with capitals in its name can't join Tanzu Mission Control"
        yield Problem(("name",), message, f'"{spec.name.lower()}"', is_warning=True)
    is_open = (
        all(each.endswith(":PreferNoSchedule") for each in pool.taints) for pool in spec.pools.values()
    )
    if spec.pools and not any(is_open):
        message = "TKGI needs one pool without taints for its own pods; add one"
        yield Problem(("pools", next(iter(spec.pools)), "taints"), message)
    if not (tkgi := spec.tkgi):
        return
    yield from pattern_rule(
        ("tkgi", "hostname"), tkgi.hostname.lower(), DNS_NAME, "a host name, with no scheme or port"
    )
    yield from pattern_rule(("tkgi", "plan"), tkgi.plan, r"\w[^\x00-\x1f]*", "a name that `tkgi plans` lists")
    yield from _version_rules(tkgi)
    unknown = [
        each
        for name, host in tkgi.esxi.items()
        for each in refusal(("tkgi", "esxi", name, "gpu"), find_kind, host.gpu)
    ]
    yield from unknown
    if tkgi.esxi and not unknown:
        yield from capacity_rules(spec)
    yield from _chart_rules(spec, tkgi)


def _version_rules(tkgi: Tkgi) -> Iterator[Problem]:
    least = data_table("platforms.toml")["tkgi"]["least"]
    stated: list[tuple[KeyPath, object, object, str]] = [
        (("version",), tkgi.version, least["version"], "TKGI 1.20"),
        (("vcenter",), tkgi.vcenter, least["vsphere"], "vCenter 7.0 Update 3"),
        (("vcenter_build",), tkgi.vcenter_build, least["vcenter_build"], "vCenter 7.0 Update 3"),
    ]
    for name, host in tkgi.esxi.items():
        stated.append((("esxi", name, "version"), host.version, least["vsphere"], "ESXi 7.0 Update 3c"))
        stated.append((("esxi", name, "build"), host.build, least["esxi_build"], "ESXi 7.0 Update 3c"))
    for path, value, floor, release in stated:
        if value and parse_version(str(value)) < parse_version(str(floor)):
            yield Problem(("tkgi", *path), f"must be {floor} or later: GPUs need {release}; upgrade it first")


def _pool_rules(spec: ClusterSpec, name: str, pool: Pool) -> Iterator[Problem]:
    if pool.nodes == 0:
        yield Problem(("nodes",), "must be at least 1 on TKGI; to do without the pool, remove it", "1")
    for zone in (each for each in pool.zones if spec.tkgi and each not in spec.tkgi.zones):
        close = nearest(zone, spec.tkgi.zones if spec.tkgi else ())
        yield Problem(("zones",), f"{zone} is not defined; add [tkgi.zones.{zone}]", close)
    if pool.driver.source not in ("auto", "image"):
        yield Problem(
            ("driver", "source"), 'must be "auto" or "image" on TKGI, where drivers come as containers'
        )
    if pool.driver.version and len(parse_version(pool.driver.version)) < 2:
        yield Problem(
            ("driver", "version"), 'must be a whole release, such as "580.82.07", or else use branch'
        )
    if not (cards := worker_gpus(spec, pool)):
        return
    if pool.use == "vgpu":
        yield from one_vgpu_type_rules(pool)
        if (parsed := vgpu.parse_type(cards.vgpu_type or "")) and parsed[2] in "AB":
            message = "A and B types can't run CUDA"
            yield Problem(("vgpu", "types", cards.vgpu_type or ""), message, f"{parsed[0]}-{parsed[1]}C")
    else:
        yield from _passthrough_rules(spec, pool, cards)
    total_gb = max(cards.sizes_gb, default=0) * cards.count
    if not (pool.tkgi.mmio_gb or cards.mmio_gb):
        message = "is missing; gpuyard does not know this card's memory, from which the MMIO window follows"
        yield Problem(("tkgi", "mmio_gb"), message)
    elif (size := pool.tkgi.mmio_gb) and (size & (size - 1) or size <= total_gb):
        message = f"must be a power of two above the cards' {total_gb} GB, or the workers won't power on"
        yield Problem(("tkgi", "mmio_gb"), message, str(cards.mmio_gb or 1 << size.bit_length()))


def _passthrough_rules(spec: ClusterSpec, pool: Pool, cards: WorkerGpus) -> Iterator[Problem]:
    others = [f"{VENDOR_IDS[cards.kind.vendor]}:{each}" for each in cards.device_ids[1:]]
    if cards.sizes_gb[1:]:
        sizes = listed((f"{cards.kind.model}-{size}GB" for size in cards.sizes_gb), "or")
        yield Problem(
            ("gpu",), f"vSphere needs the cards' exact ids, which differ by size; name {sizes}, or the ids"
        )
    elif others:
        message = f"{cards.ids} is assumed; if vSphere shows {listed(others, 'or')}, write those ids here"
        yield Problem(("gpu",), message, is_warning=True)
    limits = data_table("platforms.toml")["tkgi"]["devices"]
    versions = [parse_version(host.version) for host in hosts_for(spec, pool).values() if host.version]
    oldest = (*min(versions, default=(7,)), 0)
    most = max((limit for first, limit in limits.items() if parse_version(first) <= oldest), default=16)
    if cards.count > most:
        message = (
            f"a VM on ESXi {'.'.join(map(str, oldest[:-1]))} can have at most {most} passthrough devices"
        )
        yield Problem(("gpus_per_node",), message, is_warning=not versions)


def _chart_rules(spec: ClusterSpec, tkgi: Tkgi) -> Iterator[Problem]:
    owners = {"operator": "gpu-operator", "agent_image": "gpuyard"}
    for key in (each for each in owners if each in tkgi.model_fields_set and tkgi.chart != owners[each]):
        yield Problem(("tkgi", key), f'is for chart = "{owners[key]}"; set that, or remove it')
    pools = {name: spec.pools[name] for name in gpu_pools(spec)}
    for name, pool in pools.items():
        if pool.agent and tkgi.chart != "gpuyard":
            yield Problem(
                ("pools", name, "agent"), 'is for chart = "gpuyard" under [tkgi]; set that, or remove it'
            )
        elif settings_for(pool) != settings_for(next(iter(pools.values()))):
            yield Problem(
                ("pools", name, "agent"), "the chart has one set of settings; make all GPU pools agree"
            )
        if pool.mig and tkgi.chart != "gpu-operator":
            yield Problem(
                ("pools", name, "mig"), "only the GPU Operator makes MIG instances on TKGI; remove it"
            )
        if pool.driver.model_fields_set - {"source"} and tkgi.chart != "gpu-operator":
            yield Problem(
                ("pools", name, "driver"), "only the GPU Operator installs a driver; remove the pins"
            )
    if tkgi.chart == "gpuyard":
        if not tkgi.agent_image:
            yield Problem(
                ("tkgi", "agent_image"), "is missing, so only `up` can install the chart", is_warning=True
            )
        yield from pattern_rule(
            ("tkgi", "agent_image"), tkgi.agent_image, r"[\w.:/-]+:\w[\w.-]*", "repository:tag"
        )
    elif tkgi.chart == "gpu-operator" and pools:
        yield from _operator_rules(spec, tkgi)


def _operator_rules(spec: ClusterSpec, tkgi: Tkgi) -> Iterator[Problem]:
    operator, path, pools = tkgi.operator, ("tkgi", "operator"), gpu_pools(spec)
    yield from stored_url_rules((*path, "repository"), operator.repository)
    if wrong := list(
        pattern_rule((*path, "version"), operator.version, r"v?\d+\.\d+\.\d+", 'whole, such as "v25.3.4"')
    ):
        yield from wrong
    elif not chart_has(tkgi, "module_type"):
        yield Problem((*path, "version"), "must be v25.3.0 or later, whose values gpuyard writes")
    elif chart_has(tkgi, "drop_in"):
        message = "from v25.10 the chart configures containerd by a drop-in file, which TKGI may not read"
        yield Problem((*path, "version"), message, is_warning=True)
    has_vgpus = any(cards.vgpu_type for cards in pools.values())
    yield from licence_rules((*path, "licence_token"), operator.licence_token, is_needed=has_vgpus)
    if has_vgpus:
        for key in (each for each in ("driver_repository", "driver_version") if not getattr(operator, each)):
            yield Problem(
                (*path, key), "is missing; vGPUs need an image that you build from the guest driver"
            )
    if others := [name for name, cards in pools.items() if cards.kind.vendor != "nvidia"]:
        message = 'the GPU Operator serves only NVIDIA\'s cards; set chart = "gpuyard" or "none" under [tkgi]'
        yield from (Problem(("pools", name, "gpu"), message) for name in others)
    # A pool whose own pins fail is reported by the shared rules.
    elif not any(
        refusal((), choose_nvidia, [cards.kind], spec.pools[name].driver.pins)
        for name, cards in pools.items()
    ):
        yield from refusal(path, operator_driver, spec, tkgi)
