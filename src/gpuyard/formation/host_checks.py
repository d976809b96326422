"""What usually breaks a host's first start as a node. The checks are pure, and each names its remedy."""

import re
from collections.abc import Iterator
from ipaddress import IPv4Network, ip_address

from gpuyard.common.json_types import Json
from gpuyard.common.text import listed
from gpuyard.common.versions import parse_version
from gpuyard.formation.host import Host, is_joined, membership
from gpuyard.formation.roster import Member, Roster, is_node_name
from gpuyard.spec.kubernetes import API_PORT

_NODE_PORTS = (10248, 10249, 10250, 10256)
_CONTROL_PLANE_PORTS = (2379, 2380, 2381, API_PORT, 10257, 10259)
_CLOCK_LIMIT_S = 30
_GIB = 1 << 30
_LEAST_FREE = 4 * _GIB
# kubeadm refuses less.
_CONTROL_PLANE_MIB = 1700
_FIRST_WITHOUT_CGROUP_V1 = (1, 35)


def ownership_problem(host: Host, roster: Roster) -> str | None:
    if membership(host.facts) == "foreign":
        return (
            "it is a node of a cluster that gpuyard did not make, and is left as it is; "
            "to use that cluster, give its kubeconfig under [kubernetes] in place of control_plane"
        )
    if (
        host.roster
        and host.roster.id != roster.id
        and (host.roster.name != roster.name or membership(host.facts))
    ):
        return (
            f"it belongs to another cluster, named {host.roster.name}; first take it out of that one's spec"
        )
    return None


def host_problems(host: Host, roster: Roster, kubelet: Json, version: str) -> Iterator[str]:
    """`kubelet` has the settings that its kubelet will get."""
    member = roster.member(host.node)
    if not is_node_name(host.node):
        yield (
            f"its host name, {host.node}, can't be a node's; "
            "give it letters, digits and dashes with `hostnamectl`"
        )
    elif not any(
        each.address == str(own.interface.ip)
        for each in roster.members
        if each.node == host.node
        for own in host.machine.addresses
    ):
        yield _address_problem(host)
    if is_joined(host.facts):
        return
    if abs(offset_s := host.machine.clock_offset_s) > _CLOCK_LIMIT_S:
        side = "ahead of" if offset_s > 0 else "behind"
        yield (
            f"its clock is {abs(offset_s):.0f} s {side} this machine's; "
            "`timedatectl set-ntp true` on the wrong one"
        )
    if not membership(host.facts):
        yield from _occupation_problems(host, member)
    yield from _resource_problems(host, member, kubelet, version)
    if roster.endpoint:
        yield from _network_problems(host, roster)


def _address_problem(host: Host) -> str:
    addresses = listed([each.interface.ip for each in host.machine.addresses] or ["no IPv4 address"])
    if is_joined(host.facts):
        return f"it now has {addresses}, and not the address with which it joined; give it that one back"
    return f"it has {addresses}, so its address in the cluster is unclear; set kubernetes.host_subnet"


def _occupation_problems(host: Host, member: Member | None) -> Iterator[str]:
    is_leader = bool(member and member.is_control_plane)
    if found := [path for path in host.machine.leftovers if is_leader or "etcd/member" not in path]:
        yield f"it has {listed(found)} from another Kubernetes; uninstall that, or delete what it has left"
    ports = (*_NODE_PORTS, *(_CONTROL_PLANE_PORTS if is_leader else ()))
    if taken := [
        f"{port} ({name})" for port, name in sorted(host.machine.listeners.items()) if port in ports
    ]:
        yield f"Kubernetes needs ports that are in use: {listed(taken)}; stop what listens there"


def _resource_problems(host: Host, member: Member | None, kubelet: Json, version: str) -> Iterator[str]:
    machine = host.machine
    if machine.swap and kubelet.get("failSwapOn", True):
        yield (
            f"it swaps to {listed(machine.swap)}, which the cluster's kubelets refuse; "
            "`swapoff -a`, and edit /etc/fstab"
        )
    if not machine.has_cgroup_v2 and kubelet.get(
        "failCgroupV1", parse_version(version) >= _FIRST_WITHOUT_CGROUP_V1
    ):
        yield "it has cgroup v1, which the kubelet refuses; boot it with systemd.unified_cgroup_hierarchy=1"
    if member and member.is_control_plane and machine.memory_mib < _CONTROL_PLANE_MIB:
        yield (
            f"it has {machine.memory_mib} MiB of memory, and a control plane needs {_CONTROL_PLANE_MIB}; "
            "choose another"
        )
    thresholds = kubelet.get("evictionHard")
    threshold = str(thresholds.get("imagefs.available", "") if isinstance(thresholds, dict) else "15%")
    share = float(found[1]) / 100 if (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)%", threshold)) else 0
    for space in dict.fromkeys(machine.space):
        if space.free < (needed := _LEAST_FREE + share * space.size):
            yield (
                f"{space.folder} has {space.free / _GIB:.1f} GiB free, and needs {needed / _GIB:.1f} "
                "for images and for the kubelet's reserve; make room there"
            )
            return


def _network_problems(host: Host, roster: Roster) -> Iterator[str]:
    routes = [each for each in host.machine.routes if each.network.prefixlen > 1]
    for key, subnet in (("pod_subnet", roster.pod_subnet), ("service_subnet", roster.service_subnet)):
        # An interrupted run has left gpuyard's own routes.
        if host.roster and getattr(host.roster, key) == subnet:
            continue
        if clash := next((each for each in routes if each.network.overlaps(IPv4Network(subnet))), None):
            yield (
                f"it reaches {clash.network} through {clash.device}, which overlaps {subnet}; "
                f"set another kubernetes.{key}"
            )
    if not any(map(_is_remote, host.machine.name_servers)):
        yield (
            "its resolv.conf names no server but itself, so the cluster's DNS would not start; "
            "add a nameserver line, even for one that does not answer"
        )


def _is_remote(server: str) -> bool:
    try:
        return not ip_address(server).is_loopback
    except ValueError:
        return False


def host_notes(host: Host, member: Member | None) -> Iterator[str]:
    if is_joined(host.facts):
        return
    machine = host.machine
    if machine.swap:
        yield f"it swaps to {listed(machine.swap)}" + (
            ", which pods will not use" if machine.has_cgroup_v2 else ""
        )
    if machine.firewalls:
        yield (
            f"it runs {listed(machine.firewalls)}, "
            "which must let in all traffic from the other hosts and from pods"
        )
    if member and member.is_control_plane and machine.cpus < 2:
        yield "a control plane is slow with one CPU"
