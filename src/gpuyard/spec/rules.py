"""The rules that a spec must satisfy beyond its schema."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from urllib.parse import urlsplit

from gpuyard.catalog import vgpu
from gpuyard.catalog.kinds import Kind, find_kind, most_memory_mib
from gpuyard.common.errors import GpuyardError, NotFoundError
from gpuyard.common.host_names import MAX_HOSTS, parse_targets
from gpuyard.common.text import listed, nearest
from gpuyard.common.versions import is_within
from gpuyard.solvers import mig_parted
from gpuyard.solvers.amd import choose_amd
from gpuyard.solvers.mig import card_for, parse_mix, place
from gpuyard.solvers.nvidia import Pins, choose_nvidia
from gpuyard.spec.kubernetes_rules import kubernetes_rules
from gpuyard.spec.nodes import node_rules
from gpuyard.spec.problems import KeyPath, Problem, refusal
from gpuyard.spec.schema import ClusterSpec, Mig, Pool

INSTALLER_SUFFIXES = (".run", ".deb", ".rpm")

# Where a pool names no GPU, pins are checked against the generation that every release serves.
_ANY_NVIDIA = Kind("nvidia", "any GPU", (), None, "7.5")
_TABLES_BY_USE = {
    "containers": ("kernel", "driver", "runtime", "agent", "mig", "partitions"),
    "vgpu": ("vgpu",),
}


def installer_name(url: str) -> str:
    return re.sub(r"^[a-z]+://[^/]*|[?#].*", "", url).rpartition("/")[2]


def broken_rules(spec: ClusterSpec) -> Iterator[Problem]:
    if not spec.pools:
        yield Problem(("pools",), "has no pool; add one, such as [pools.train]")
    for key, url in spec.mirrors.urls():
        yield from url_rules(("mirrors", *key), url)
        if re.search(r"%([01][0-9a-f]|20)[^/]*@", url, re.IGNORECASE):
            yield Problem(
                ("mirrors", *key), "apt and dnf can't use a password with a space or a control character"
            )
        if "?" in url:
            yield Problem(
                ("mirrors", *key), "can't have a query; put credentials before the host, as user:password@"
            )
    yield from _host_rules(spec)
    yield from kubernetes_rules(spec)
    for name, pool in spec.pools.items():
        for problem in _pool_rules(pool, spec.platform):
            yield replace(problem, path=("pools", name, *problem.path))


def _host_rules(spec: ClusterSpec) -> Iterator[Problem]:
    pool_of: dict[str, str] = {}
    for name, pool in spec.pools.items():
        path = ("pools", name, "hosts")
        if spec.platform not in ("hosts", "yaook") and pool.hosts:
            yield Problem(path, f"{spec.platform} creates its own machines; give nodes instead")
        elif pool.hosts and pool.nodes is not None:
            yield Problem(("pools", name, "nodes"), "can't go with hosts, which takes its place; remove it")
        elif spec.platform == "hosts" and not pool.hosts:
            yield Problem(path, "the pool lists no hosts, so plan and apply pass over it", is_warning=True)
        for index, pattern in enumerate(pool.hosts):
            if problems := refusal((*path, index), parse_targets, pattern):
                yield from problems
                continue
            targets = parse_targets(pattern)
            if twice := next((each for each in targets if each.file_name.lower() in pool_of), None):
                first = pool_of[twice.file_name.lower()]
                yield Problem((*path, index), f"{twice.name} is already in the pool {first}; list it once")
            elif len(set(targets)) < len(targets):
                yield Problem((*path, index), "its ranges overlap; list each host once")
            pool_of |= {target.file_name.lower(): name for target in targets}
            if len(pool_of) > MAX_HOSTS:
                yield Problem(path, f"the spec has more than the limit of {MAX_HOSTS} hosts; split it")
                return


def _pool_rules(pool: Pool, platform: str) -> Iterator[Problem]:
    kinds = []
    for index, name in enumerate(pool.gpu):
        if problems := refusal(("gpu", index) if pool.gpu[1:] else ("gpu",), find_kind, name):
            yield from problems
        else:
            kinds.append(find_kind(name))
    if pool.max_nodes is not None and pool.max_nodes < (pool.nodes or 0):
        yield Problem(("max_nodes",), f"is less than nodes, which is {pool.nodes}", str(pool.nodes))
    for use, tables in _TABLES_BY_USE.items():
        for table in tables:
            if table in pool.model_fields_set and use != pool.use:
                yield Problem(("use",), f'a pool has one use, and [{table}] is for "{use}", not "{pool.use}"')
    yield from node_rules(pool.labels, pool.taints)
    if len(set(pool.zones)) < len(pool.zones):
        yield Problem(("zones",), "has a zone twice; list each once")
    # Elsewhere the platform fetches the installer, and takes no checksum.
    needs_sum = platform in ("hosts", "gce")
    if pool.use == "containers":
        if platform == "tke":
            # Tencent says which cuDNN it offers.
            pool = pool.model_copy(update={"driver": pool.driver.model_copy(update={"cudnn": None})})
        yield from installer_rules("driver", "url", pool.driver.url, "sha256", pool.driver.sha256, needs_sum)
        yield from _driver_rules(pool, kinds)
        yield from _partition_rules(pool, kinds)
    elif pool.use == "vgpu":
        url, sha256 = pool.vgpu.manager_url, pool.vgpu.manager_sha256
        yield from installer_rules("vgpu", "manager_url", url, "manager_sha256", sha256, needs_sum)
        yield from _vgpu_rules(pool, kinds)


def url_rules(path: KeyPath, url: str) -> Iterator[Problem]:
    try:
        parts = urlsplit(url)
        is_whole = (
            parts.port != 0 and (bool(parts.hostname) or parts.scheme == "file") and "@" not in parts.path
        )
    except ValueError:
        is_whole = False
    if not is_whole:
        yield Problem(path, "is not a whole URL; percent-encode any /, ?, # or @ in a password or a path")


def installer_rules(
    table: str, url_key: str, url: str | None, sum_key: str, sha256: str | None, needs_sum: bool
) -> Iterator[Problem]:
    if url:
        yield from url_rules((table, url_key), url)
    if url and not installer_name(url).endswith(INSTALLER_SUFFIXES):
        yield Problem((table, url_key), f"must name a {listed(INSTALLER_SUFFIXES, 'or')} file")
    if url and needs_sum and not sha256:
        yield Problem((table, sum_key), f"is missing; {url_key} is run as root, so it needs its checksum")
    if sha256 and not url:
        yield Problem((table, url_key), f"is missing; {sum_key} is its checksum")


def _driver_rules(pool: Pool, kinds: list[Kind]) -> Iterator[Problem]:
    driver = pool.driver
    if driver.url and driver.source != "auto":
        yield Problem(("driver", "source"), "can't go with url; remove one of them")
    if driver.version and driver.branch and not is_within(driver.version, str(driver.branch)):
        yield Problem(
            ("driver", "branch"), f"is not that of version {driver.version}", driver.version.split(".")[0]
        )
    if pool.runtime.nvidia_default and not pool.runtime.manage:
        yield Problem(("runtime", "nvidia_default"), "has no effect with manage = false; remove one of them")
    nvidia, amd = ([kind for kind in kinds if kind.vendor == vendor] for vendor in ("nvidia", "amd"))
    given = driver.model_fields_set | set(driver.install)
    for vendor, has, keys in (
        ("NVIDIA", nvidia, "branch version module cuda cudnn url"),
        ("AMD", amd, "rocm"),
    ):
        for key in sorted(given & set(keys.split())) if len(kinds) == len(pool.gpu) > 0 and not has else ():
            where = key if key in driver.model_fields_set else "install"
            yield Problem(("driver", where), f"{key} is for {vendor}'s GPUs, and the pool has none")
    if nvidia or (not pool.gpu and driver.pins != Pins()):
        yield from _nvidia_rules(pool, nvidia or [_ANY_NVIDIA])
    if amd and (driver.rocm or "rocm" in driver.install):
        yield from refusal(("driver", "rocm"), choose_amd, amd, driver.rocm)


def _nvidia_rules(pool: Pool, kinds: list[Kind]) -> Iterator[Problem]:
    if problems := refusal(("gpu",), choose_nvidia, kinds, Pins()):
        yield from problems
        return
    pins = pool.driver.pins
    branch_key = "branch" if pool.driver.branch else "version"
    alone = {
        branch_key: Pins(branch=pins.branch),
        "module": Pins(module=pins.module),
        "cuda": Pins(cuda=pins.cuda),
        "cudnn": Pins(cudnn=pins.cudnn),
    }
    problems = [each for key in alone for each in refusal(("driver", key), choose_nvidia, kinds, alone[key])]
    if problems := problems or refusal(("driver",), choose_nvidia, kinds, pins):
        yield from problems
    elif (branch := choose_nvidia(kinds, pins).branch).has_ended(date.today()):
        path = ("driver", branch_key) if pins.branch else ("gpu",)
        yield Problem(
            path, f"support for R{branch.number} has ended: it gets no security fixes", is_warning=True
        )


def _partition_rules(pool: Pool, kinds: list[Kind]) -> Iterator[Problem]:
    modes = pool.partitions
    if modes and kinds and not any(kind.architecture in ("CDNA 3", "CDNA 4", None) for kind in kinds):
        yield Problem(
            ("partitions",), "only AMD's MI300 and later can be partitioned; NVIDIA's cards use [mig]"
        )
    if modes and modes.compute == "SPX" and modes.memory not in (None, "NPS1"):
        yield Problem(
            ("partitions", "memory"), "can't be divided further than compute, which is SPX", '"NPS1"'
        )
    if pool.mig:
        yield from (replace(each, path=("mig", *each.path)) for each in _mig_rules(pool.mig, kinds, pool))


def _mig_rules(mig: Mig, kinds: list[Kind], pool: Pool) -> Iterator[Problem]:
    def fit(kind: Kind, words: list[str]) -> None:
        if names := parse_mix(words):
            place(card_for(kind, names), names)

    if mig.config and (extra := sorted(mig.model_fields_set - {"config", "name"})):
        yield Problem((extra[0],), "can't go with config, which decides it; remove one of them")
    if bool(mig.config) != bool(mig.name):
        yield Problem(("name" if mig.config else "config",), "is missing; config and name go together")
    if mig.profiles and not mig.enabled:
        yield Problem(("profiles",), "can't go with enabled = false; remove one of them")
    if not (mig.profiles or mig.config or mig.name) and mig.enabled:
        yield Problem(("profiles",), "is missing; a GPU with MIG on and no instances can do no work")
    if mig.gpus and pool.gpus_per_node and max(mig.gpus) >= pool.gpus_per_node:
        yield Problem(("gpus",), f"GPUs are numbered from 0 to {pool.gpus_per_node - 1}")
    # On a mixed host, the indices tell which kind is meant, and only the host knows them.
    for kind in kinds if len(kinds) == 1 or mig.gpus is None else ():
        yield from refusal(("profiles",), fit, kind, mig.profiles)
    if not (mig.config and mig.name):
        return
    try:
        entries = mig_parted.config_named(mig_parted.load_configs(Path(mig.config)), mig.name)
    except GpuyardError as error:
        yield Problem(("name" if isinstance(error, NotFoundError) else "config",), str(error))
        return
    for kind in kinds:
        for entry in entries:
            ids = tuple(each for each in kind.device_ids if entry.is_for([each]))
            if ids and (len(kinds) == 1 or entry.devices == "all"):
                yield from refusal(("name",), fit, replace(kind, device_ids=ids), entry.words)


def _vgpu_rules(pool: Pool, kinds: list[Kind]) -> Iterator[Problem]:
    settings = pool.vgpu
    if settings.time_slice_ms and settings.scheduler in (None, "best-effort"):
        yield Problem(("vgpu", "scheduler"), "must be equal-share or fixed-share, since time_slice_ms is set")
    if settings.scheduler not in (None, "best-effort") and any(
        each.architecture == "Maxwell" for each in kinds
    ):
        yield Problem(("vgpu", "scheduler"), "Maxwell cards have only one scheduler", '"best-effort"')
    refused = [problem for kind in kinds for problem in refusal(("use",), vgpu.type_prefixes, kind)]
    yield from refused
    prefixes = [] if refused else [prefix for kind in kinds for prefix in vgpu.type_prefixes(kind)]
    sizes = [most_memory_mib(kind) for kind in kinds]
    names = [vgpu.short_type_name(name) for name in settings.types]
    for name in settings.types:
        path = ("vgpu", "types", name)
        if not (parsed := vgpu.parse_type(name)):
            yield Problem(
                path, "is not a time-sliced vGPU type, such as T4-8Q; `gpuyard vgpu types` lists them"
            )
        elif prefixes and parsed[0] not in prefixes:
            close = f"{nearest(parsed[0], prefixes, cutoff=0)}-{parsed[1]}{parsed[2]}"
            yield Problem(path, f"is not a type of {listed(kind.model for kind in kinds)}", close)
        elif sizes and all(size and size < parsed[1] * 1024 for size in sizes):
            largest = max(filter(None, sizes)) // 1024
            yield Problem(
                path, f"is larger than the card's {largest} GiB", f"{parsed[0]}-{largest}{parsed[2]}"
            )
        elif names.count(vgpu.short_type_name(name)) > 1:
            yield Problem(path, "is listed twice; keep one")
