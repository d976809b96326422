"""The spec rules of TKE, which itself finds some of these mistakes only 20 minutes into a node's set-up."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from gpuyard.catalog.files import data_table
from gpuyard.catalog.machines import gpu_machines
from gpuyard.common.text import listed, nearest
from gpuyard.common.versions import parse_version
from gpuyard.platforms import pools, shared_rules
from gpuyard.platforms.shared_rules import for_each_pool, pattern_rule
from gpuyard.platforms.tke.drivers import cuda_file, cudnn_file, default_driver_rules
from gpuyard.spec.problems import KeyPath, Problem
from gpuyard.spec.schema import ClusterSpec, Pool
from gpuyard.spec.tke import Tke

_MAX_NODES = 2000
_GPU_FAMILY = re.compile(r"(HCC)?(G[A-Z]*|PNV)[0-9]")


def kubernetes_problem(version: str) -> str | None:
    is_old = parse_version(version)[:2] <= (1, 8)
    return f"GPUs need a Kubernetes later than 1.8, not {version}; upgrade the cluster" if is_old else None


def _id_rule(path: KeyPath, value: str | None, prefix: str) -> Iterator[Problem]:
    return pattern_rule(path, value, rf"{prefix}-[a-z0-9]+", f"an id such as {prefix}-1a2b3c4d")


def rules(spec: ClusterSpec) -> Iterator[Problem]:
    yield from for_each_pool(spec, partial(_pool_rules, spec))
    yield from pattern_rule(
        ("name",), spec.name, r".*[A-Za-z0-9]", "a label's value, so end it with a letter or digit"
    )
    if tke := spec.tke:
        yield from _cluster_rules(spec, tke)


def _cluster_rules(spec: ClusterSpec, tke: Tke) -> Iterator[Problem]:
    yield from pattern_rule(
        ("tke", "region"), tke.region, r"[a-z]+(-[a-z]+)+", "a region such as ap-guangzhou"
    )
    for key, prefix in (("cluster", "cls"), ("vpc", "vpc"), ("key_pair", "skey")):
        yield from _id_rule(("tke", key), getattr(tke, key), prefix)
    for index, group in enumerate(tke.security_groups):
        yield from _id_rule(("tke", "security_groups", index), group, "sg")
    for zone, subnet in tke.subnets.items():
        yield from _id_rule(("tke", "subnets", zone), subnet, "subnet")
        if not re.fullmatch(rf"{re.escape(tke.region)}-[0-9]+", zone):
            yield Problem(("tke", "subnets", zone), f"is not a zone of {tke.region}, such as {tke.region}-3")
    yield from shared_rules.endpoint_rules(("tke", "endpoint"), tke.endpoint)
    if tke.kubernetes and (problem := kubernetes_problem(tke.kubernetes)):
        yield Problem(("tke", "kubernetes"), problem)
    if tke.masters and _GPU_FAMILY.match(tke.masters):
        yield Problem(("tke", "masters"), "masters can't be GPU instances; choose a standard type")
    missing = [each for each in ("vpc", "subnets", "security_groups") if not getattr(tke, each)]
    has_network = tke.cluster or missing != ["vpc", "subnets", "security_groups"]
    if has_network and any(not pool.tke.existing for pool in spec.pools.values()):
        yield from (Problem(("tke", key), "is missing; new machines need it") for key in missing)
    elif not (tke.cluster or tke.vpc) and any(pool.tke.existing for pool in spec.pools.values()):
        yield Problem(
            ("tke", "vpc"), "is missing; a new cluster must be in the VPC of the existing instances"
        )


def _pool_rules(spec: ClusterSpec, name: str, pool: Pool) -> Iterator[Problem]:
    if pool.use != "containers":
        yield Problem(("use",), "TKE gives containers whole GPUs, and runs no VMs on them", '"containers"')
    if not re.fullmatch(r"[a-z]([a-z0-9_-]*[a-z0-9])?", name):
        yield Problem(
            (), "a pool's name on TKE is lower-case letters, digits and _, and starts with a letter"
        )
    if pool.tke.existing:
        yield from _existing_rules(spec, pool)
    else:
        yield from _new_machine_rules(spec, name, pool)
    is_node_pool = pool.tke.mode == "node-pool" and not pool.tke.existing
    if pool.image and not pool.image.startswith("img-") and not is_node_pool:
        yield Problem(("image",), "must be an id such as img-1a2b3c4d; only node pools take a system's name")
    yield from _driver_rules(pool)
    if pool.mig:
        yield from _mig_rules(pool)


def _existing_rules(spec: ClusterSpec, pool: Pool) -> Iterator[Problem]:
    counts = Counter(each for other in spec.pools.values() for each in other.tke.existing)
    for index, instance in enumerate(pool.tke.existing):
        yield from _id_rule(("tke", "existing", index), instance, "ins")
        if counts[instance] > 1:
            yield Problem(("tke", "existing", index), f"{instance} is listed twice; keep one")
    keys = ("nodes", "max_nodes", "machine", "zones", "disk_gb", "spot")
    unused: list[KeyPath] = [(key,) for key in keys if key in pool.model_fields_set]
    unused += [("tke", key) for key in ("mode", "disk_type") if key in pool.tke.model_fields_set]
    yield from shared_rules.unused_keys(unused, "is for new machines, and the pool adds existing ones")
    if spec.tke and spec.tke.security_groups[1:]:
        message = f"existing instances take one security group, so they get {spec.tke.security_groups[0]}"
        yield Problem(("tke", "existing"), message, is_warning=True)


def _new_machine_rules(spec: ClusterSpec, name: str, pool: Pool) -> Iterator[Problem]:
    yield from shared_rules.machine_rules("tencent", pool)
    machine = pools.machine_for("tencent", pool)
    if machine and machine.is_fraction:
        yield shared_rules.fractional_machine("tencent", machine, "and TKE's nodes need whole GPUs")
    elif pool.machine and not machine:
        is_listed = any(each.name.lower() == pool.machine.lower() for each in gpu_machines("tencent"))
        if not pool.gpu and _GPU_FAMILY.match(pool.machine):
            yield Problem(("gpu",), f"is missing; {pool.machine} has GPUs")
        elif pool.gpu and (is_listed or not _GPU_FAMILY.match(pool.machine)):
            yield shared_rules.unlisted_machine("tencent", pool)
        elif pool.gpu:
            yield Problem(
                ("machine",), f"is taken to have {pool.gpus_per_node or 1} x {pool.gpu[0]}", is_warning=True
            )
    subnets = spec.tke.subnets if spec.tke else {}
    for zone in (each for each in pool.zones if subnets and each not in subnets):
        yield Problem(("zones",), f"{zone} has no subnet under [tke]", nearest(zone, subnets))
    if pools.node_bounds(pool)[1] > _MAX_NODES:
        yield Problem(("max_nodes" if pool.max_nodes else "nodes",), f"must be at most {_MAX_NODES} on TKE")
    if pool.tke.mode == "instances" and pool.max_nodes is not None:
        yield Problem(("max_nodes",), 'single instances don\'t scale; remove it, or use mode = "node-pool"')
    if pool.tke.mode == "instances" and pool.spot:
        yield Problem(
            ("spot",), 'only a node pool replaces machines that are taken back; use mode = "node-pool"'
        )
    if pool.tke.mode == "node-pool" and "-" in name:
        message = "TKE documents only _ between the words of a node pool's name"
        yield Problem((), message, name.replace("-", "_"), is_warning=True)


def _driver_rules(pool: Pool) -> Iterator[Problem]:
    driver = pool.driver
    yield from default_driver_rules(pool, pool.image or "")
    yield from shared_rules.stored_url_rules(("driver", "url"), driver.url)
    if driver.source not in ("auto", "image"):
        yield Problem(("driver", "source"), 'must be "auto" or "image" on TKE, which has its own installers')
    for key in ("url", "source") if driver.version else ():
        if getattr(driver, key) not in (None, "auto"):
            yield Problem(("driver", key), "can't go with version; remove one of them")
    if driver.version and len(parse_version(driver.version)) < 2:
        yield Problem(("driver", "version"), 'must be a whole release, such as "470.182.03"')
    for key, needed in (("cuda", "version"), ("cudnn", "cuda")):
        if getattr(driver, key) and not getattr(driver, needed):
            yield Problem(("driver", needed), f"is missing; TKE installs {key} only together with it")
    if driver.cuda and not cuda_file(pool):
        known = data_table("platforms.toml")["tke"]["cuda_files"]
        close = nearest(driver.cuda, known, cutoff=0.7)
        message = (
            "TKE needs the installer's name; give a whole release that gpuyard knows, or set tke.cuda_file"
        )
        yield Problem(("driver", "cuda"), message, close and f'"{close}"')
    elif driver.cudnn and driver.cuda and not cudnn_file(pool):
        yield Problem(
            ("tke", "cudnn_file"),
            "is missing; TKE needs the name of cuDNN's archive, as its console shows it",
        )


def _mig_rules(pool: Pool) -> Iterator[Problem]:
    machine = pools.machine_for("tencent", pool)
    if not (machine and machine.name.startswith("GT4.")):
        yield Problem(("mig",), "TKE has MIG only on GT4 instances, whose GPU is A100-40GB")
    elif pools.mig_profiles(pool) != ["1g.5gb"] * 7:
        yield Problem(("mig", "profiles"), "TKE always makes seven instances of each A100", '["7x1g.5gb"]')
    if unset := [key for key in ("version", "cuda", "cudnn") if not getattr(pool.driver, key)]:
        yield Problem(
            ("mig",), f"needs TKE to install the driver, CUDA and cuDNN; set {listed(unset)} under driver"
        )
