"""The spec rules that several platforms share. Each rule yields the problems that it finds."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import IPv4Network, ip_address
from urllib.parse import urlsplit

from gpuyard.catalog.machines import Cloud, Machine, gpu_machines
from gpuyard.common.text import counted, listed, nearest
from gpuyard.platforms.pools import gpu_kind, machine_for, read_token
from gpuyard.spec.problems import KeyPath, Problem, refusal
from gpuyard.spec.rules import url_rules
from gpuyard.spec.schema import ClusterSpec, Pool

# GKE's limit, which is the lowest.
_MOST_SOURCES = 50


def machine_rules(cloud: Cloud, pool: Pool) -> Iterator[Problem]:
    """Check that the machine type, the GPU and the number of GPUs go together."""
    kind, machine = gpu_kind(pool), machine_for(cloud, pool)
    fitting = [each for each in gpu_machines(cloud) if kind and each.has(kind) and not each.is_fraction]
    counts = sorted({each.count for each in fitting})
    if not pool.gpu:
        if machine:
            yield Problem(("gpu",), f"is missing; {machine.name} has GPUs", f'"{machine.gpu}"')
        elif not pool.machine:
            yield Problem(("machine",), "is missing; a pool without GPUs needs its machine type")
    elif not kind:
        return
    elif machine and not machine.has(kind):
        yield Problem(("machine",), f"has {machine.gpu}, not {pool.gpu[0]}", _quoted(fitting[:1]))
    elif machine and pool.gpus_per_node not in (None, machine.count):
        right = [each for each in fitting if each.count == pool.gpus_per_node]
        message = f"has {counted(machine.count, 'GPU')}, and gpus_per_node is {pool.gpus_per_node}"
        yield Problem(("machine",), message, _quoted(right[:1]))
    elif machine and not pool.machine and len(sizes := sorted({each.gpu for each in fitting})) > 1:
        yield Problem(("gpu",), f"comes in several sizes here; name {listed(sizes, 'or')}")
    elif not fitting and not pool.machine:
        offered = list(dict.fromkeys(each.gpu for each in gpu_machines(cloud)))
        yield Problem(
            ("gpu",), f"is in no machine type that gpuyard knows here; those have {listed(offered)}"
        )
    elif not machine and fitting and (pool.gpus_per_node or 1) not in counts:
        close = min(counts, key=lambda count: abs(count - (pool.gpus_per_node or 1)))
        yield Problem(("gpus_per_node",), f"must be {listed(counts, 'or')} for {pool.gpu[0]}", str(close))


def unlisted_machine(cloud: Cloud, pool: Pool) -> Problem:
    kind = gpu_kind(pool)
    names = [each.name for each in gpu_machines(cloud) if kind and each.has(kind)]
    close = nearest(pool.machine or "", names, cutoff=0)
    return Problem(
        ("machine",), f"is not a type that gpuyard knows to have {pool.gpu[0]}", close and f'"{close}"'
    )


def fractional_machine(cloud: Cloud, machine: Machine, consequence: str) -> Problem:
    whole = next(each for each in gpu_machines(cloud) if each.gpu == machine.gpu)
    return Problem(("machine",), f"has only a part of a card, {consequence}", f'"{whole.name}"')


def licence_rules(path: KeyPath, token_file: str | None, is_needed: bool = True) -> Iterator[Problem]:
    if token_file:
        yield from refusal(path, read_token, token_file)
    elif is_needed:
        yield Problem(path, "without a licence, vGPUs are soon throttled", is_warning=True)


def unused_keys(paths: Iterable[KeyPath], reason: str) -> Iterator[Problem]:
    return (Problem(path, f"{reason}; remove it") for path in paths)


def _quoted(machines: list[Machine]) -> str | None:
    return f'"{machines[0].name}"' if machines else None


def for_each_pool(spec: ClusterSpec, rules: Callable[[str, Pool], Iterable[Problem]]) -> Iterator[Problem]:
    for name, pool in spec.pools.items():
        yield from (replace(each, path=("pools", name, *each.path)) for each in rules(name, pool))


def pattern_rule(path: KeyPath, value: str | None, pattern: str, form: str) -> Iterator[Problem]:
    if value is not None and not re.fullmatch(pattern, value):
        yield Problem(path, f"must be {form}")


def stored_url_rules(path: KeyPath, url: str | None) -> Iterator[Problem]:
    """Check that a URL which is written to files, or handed to a platform, holds no credential."""
    if url and (url.startswith("file:") or re.search(r"[@?]", url)):
        yield Problem(
            path, "must be an http or https URL with no password or query, since it is written to files"
        )


def endpoint_rules(path: KeyPath, url: str | None) -> Iterator[Problem]:
    if not url:
        return
    if problems := list(url_rules(path, url)):
        yield from problems
        return
    parts = urlsplit(url)
    try:
        is_loopback = ip_address(parts.hostname or "").is_loopback
    except ValueError:
        is_loopback = parts.hostname == "localhost"
    if parts.scheme != "https" and not (is_loopback and parts.scheme == "http"):
        yield Problem(path, "must be an https URL, since credentials are sent to it")
    elif parts.path.strip("/") or parts.query or parts.fragment or parts.username is not None:
        yield Problem(path, "must have only a host and a port")


def source_rules(table: str, sources: Sequence[str]) -> Iterator[Problem]:
    path = (table, "allowed_sources")
    if not 0 < len(sources) <= _MOST_SOURCES:
        yield Problem(path, f"must list 1 to {_MOST_SOURCES} ranges, yours among them")
    for index, source in enumerate(sources):
        try:
            network = str(IPv4Network(source, strict=False))
        except ValueError:
            network = None
        if network != source:
            yield Problem(
                (*path, index), "must be a range such as 203.0.113.0/24", network and f'"{network}"'
            )


def one_vgpu_type_rules(pool: Pool) -> Iterator[Problem]:
    """Check that a pool of VMs gives each VM vGPUs of exactly one type."""
    counts = list(pool.vgpu.types.values())
    if len(counts) != 1 or not counts[0]:
        yield Problem(("vgpu", "types"), 'must give each VM one type, such as { "T4-8C" = 1 }')
    elif pool.gpus_per_node not in (None, counts[0]):
        yield Problem(("gpus_per_node",), "differs from the count under vgpu.types", str(counts[0]))
