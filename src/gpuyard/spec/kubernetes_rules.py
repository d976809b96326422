"""The rules for the spec's `[kubernetes]` table."""

import re
from collections.abc import Iterator
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from itertools import combinations

from gpuyard.common.errors import GpuyardError
from gpuyard.common.host_names import Target, parse_targets
from gpuyard.common.text import nearest
from gpuyard.common.versions import parse_version
from gpuyard.spec.kubernetes import HOST_PREFIX_LENGTH, Kubernetes, named_by
from gpuyard.spec.problems import Problem, refusal
from gpuyard.spec.schema import ClusterSpec

# The first whose kube-proxy has nftables as a stable mode.
OLDEST_KUBERNETES = (1, 33)

_NAME = r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?"
_SHORTEST_SERVICE_PREFIX, _LONGEST_SERVICE_PREFIX = 12, 27


def kubernetes_rules(spec: ClusterSpec) -> Iterator[Problem]:
    settings = spec.kubernetes
    problems = [*_version_rules(settings), *_address_rules(settings), *_subnet_rules(settings)]
    if settings.control_plane and spec.platform == "hosts":
        try:
            hosts = [target for pool in spec.node_pools().values() for target in pool.targets()]
        except GpuyardError:
            hosts = []  # The pool's own rules report it.
        problems += _control_plane_rules(settings, hosts) if hosts or not spec.node_pools() else ()
    yield from (replace(each, path=("kubernetes", *each.path)) for each in problems)
    for name, pool in spec.node_pools().items() if settings.control_plane else ():
        if not pool.runtime.manage:
            message = "can't be false for the nodes of a cluster that gpuyard forms; remove it"
            yield Problem(("pools", name, "runtime", "manage"), message)


def _version_rules(settings: Kubernetes) -> Iterator[Problem]:
    if not settings.version:
        return
    if len(version := parse_version(settings.version)) != 3:
        yield Problem(("version",), 'must be a whole release, such as "1.34.3"')
    elif version < OLDEST_KUBERNETES:
        yield Problem(("version",), "must be {}.{} or later".format(*OLDEST_KUBERNETES))


def _control_plane_rules(settings: Kubernetes, hosts: list[Target]) -> Iterator[Problem]:
    chosen: list[Target | None] = []
    for index, pattern in enumerate(settings.control_plane):
        path = ("control_plane", index)
        if problems := refusal(path, parse_targets, pattern):
            yield from problems
            return
        found = named_by(pattern, hosts)
        chosen += found.values()
        if stranger := next((name for name, host in found.items() if not host), None):
            close = nearest(stranger, [host.name for host in hosts])
            yield Problem(path, f"{stranger} is in no pool for containers; add it to one", close)
            return
    if len(set(chosen)) < len(chosen):
        yield Problem(("control_plane",), "has a host twice; list each once")
    elif len(chosen) not in (1, 3, 5):
        yield Problem(("control_plane",), f"has {len(chosen)} hosts; etcd's majority needs 1, 3 or 5")
    elif chosen[1:] and not (settings.virtual_ip or settings.load_balancer):
        yield Problem(("virtual_ip",), "is missing; several control-plane hosts need it, or load_balancer")
    if any(host.chroot for host in hosts):
        yield Problem(("control_plane",), "a chroot can't be a node; prepare images with a spec of their own")
    if (network := _network(settings.pod_subnet)) and settings.pod_network != "own":
        room = network.num_addresses >> (32 - HOST_PREFIX_LENGTH)
        if room < len(hosts):
            yield Problem(
                ("pod_subnet",), f"has room for {room} of the {len(hosts)} hosts; shorten its prefix"
            )


def _address_rules(settings: Kubernetes) -> Iterator[Problem]:
    if settings.virtual_ip and settings.load_balancer:
        yield Problem(("load_balancer",), "can't go with virtual_ip; remove one of them")
    if settings.virtual_ip:
        try:
            IPv4Address(settings.virtual_ip)
        except ValueError:
            yield Problem(("virtual_ip",), 'must be an IPv4 address with no prefix, such as "10.0.0.100"')
    if settings.load_balancer:
        found = re.fullmatch(rf"{_NAME}(:(?P<port>[0-9]{{1,5}}))?", settings.load_balancer)
        if not (found and 0 < int(found["port"] or 1) < 65536):
            yield Problem(("load_balancer",), 'must be name[:port], such as "k8s.example.com:6443"')
    for index, name in enumerate(settings.names):
        if not re.fullmatch(_NAME, name):
            yield Problem(("names", index), "must be a DNS name or an IPv4 address")


def _network(text: str) -> IPv4Network | None:
    try:
        return IPv4Network(text) if "/" in text else None
    except ValueError:
        return None


def _subnet_rules(settings: Kubernetes) -> Iterator[Problem]:
    networks = {}
    for key in ("pod_subnet", "service_subnet", "host_subnet"):
        if not (text := getattr(settings, key)):
            continue
        if network := _network(text):
            networks[key] = network
        else:
            yield Problem((key,), 'must be an IPv4 network with its prefix, such as "10.244.0.0/16"')
    for (key, one), (other_key, other) in combinations(networks.items(), 2):
        if one.overlaps(other):
            yield Problem((other_key,), f"overlaps {key}, which is {one}; change one of them")
    services, pods = networks.get("service_subnet"), networks.get("pod_subnet")
    if services and not _SHORTEST_SERVICE_PREFIX <= services.prefixlen <= _LONGEST_SERVICE_PREFIX:
        yield Problem(
            ("service_subnet",),
            f"its prefix must be from {_SHORTEST_SERVICE_PREFIX} to {_LONGEST_SERVICE_PREFIX}",
        )
    if pods and not 8 <= pods.prefixlen <= HOST_PREFIX_LENGTH:
        yield Problem(("pod_subnet",), f"its prefix must be from 8 to {HOST_PREFIX_LENGTH}")
