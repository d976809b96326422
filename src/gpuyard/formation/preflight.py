"""Checking, before any change, that the hosts can form the cluster. All findings are reported at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network

from gpuyard.bundle.contents import Bundle
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import listed
from gpuyard.common.versions import parse_version
from gpuyard.formation import host_checks, kubeconfig
from gpuyard.formation.host import Host, is_joined
from gpuyard.formation.kubeadm_config import kubelet_settings
from gpuyard.formation.layout import member_named, share_a_link
from gpuyard.formation.roster import Roster
from gpuyard.formation.situation import Leaver, Situation
from gpuyard.spec.nodes import parse_taint

_FORM_ANEW = "restore it in the spec, or form the cluster anew with `gpuyard down` and `gpuyard up`"


@dataclass
class Findings:
    cluster: list[str] = field(default_factory=list)
    hosts: dict[Host, list[str]] = field(default_factory=lambda: defaultdict(list))


def preflight(found: Situation, roster: Roster, bundle: Bundle, leavers: Sequence[Leaver]) -> Findings:
    findings = Findings([*found.obstacles])
    version = bundle.contents.kubernetes
    joining = [host for host in found.candidates if not found.is_guest(host)]
    kubelet = found.cluster.kubelet if found.cluster else kubelet_settings(found.spec.kubernetes)
    for host in found.candidates:
        problems = findings.hosts[host]
        try:
            bundle.check(host.facts.architecture or "")
        except GpuyardError as error:
            problems.append(str(error))
        if host not in joining:
            continue
        if problem := host_checks.ownership_problem(host, roster):
            problems.append(problem)
            continue
        problems += host_checks.host_problems(host, roster, kubelet, version)
        if not is_joined(host.facts) and _is_name_taken(found, host):
            problems.append(
                f"the cluster has another node named {host.node}; rename the host, or delete that node"
            )
    _find_twins(joining, roster, findings)
    if found.is_own:
        findings.cluster += _own_cluster_problems(found, roster, version, leavers)
    elif found.cluster and not found.cluster.config and joining:
        findings.cluster.append(
            "kubeadm did not make that cluster, "
            f"so {listed(host.name for host in joining[:5])} can't be joined to it; "
            "join them with its own installer, and run the command again"
        )
    findings.cluster += _fixed_settings(found, roster)
    return findings


def _is_name_taken(found: Situation, host: Host) -> bool:
    """Whether another machine is the node of that name. One that was installed anew or replaced is not."""
    if not (found.cluster and (node := found.cluster.nodes.get(host.node))):
        return False
    if not (known := found.earlier and found.earlier.member(host.node)):
        return True
    has_its_address = any(str(each.interface.ip) == known.address for each in host.machine.addresses)
    is_listed_too = any(member_named(found.earlier, target) == known for target in found.unread)
    return is_listed_too or (node.is_ready and not has_its_address)


def _find_twins(hosts: Sequence[Host], roster: Roster, findings: Findings) -> None:
    identities: dict[str, tuple[Callable[[Host], str | None], str]] = {
        "host name": (lambda host: host.node, "give each its own with `hostnamectl set-hostname`"),
        "machine id": (
            lambda host: host.machine.machine_id,
            "on the clones, delete /etc/machine-id, run `systemd-machine-id-setup` and reboot",
        ),
        "address": (
            lambda host: each.address if (each := roster.member(host.node)) else None,
            "list each machine once, or set kubernetes.host_subnet",
        ),
    }
    for what, (value_of, remedy) in identities.items():
        groups = defaultdict(list)
        for host in hosts:
            groups[value_of(host)].append(host)
        for value, group in groups.items():
            # Hosts of one name share an entry in the roster, and so seem to share its address.
            if value and group[1:] and (what != "address" or len({host.node for host in group}) > 1):
                for host in (each for each in group if not is_joined(each.facts)):
                    others = [each.name for each in group if each is not host]
                    findings.hosts[host].append(f"it has the same {what} as {listed(others[:3])}; {remedy}")


def _own_cluster_problems(
    found: Situation, roster: Roster, version: str, leavers: Sequence[Leaver]
) -> Iterator[str]:
    settings = found.spec.kubernetes
    if kubeconfig.is_someone_elses(path := kubeconfig.kubeconfig_path(found.spec)):
        yield (
            f"{path} exists, and gpuyard did not write it; "
            "give another file as kubernetes.kubeconfig, or none"
        )
    staying = [host for host in found.leaders if host not in [each.host for each in leavers]]
    if found.earlier and any(map(found.is_member, found.hosts)) and not staying:
        names = listed([member.host for member in found.earlier.control_plane] or ["which it did not form"])
        yield (
            f"of the cluster's control plane, {names}, "
            "no host is left that answers and is under control_plane; "
            "bring one back, or start anew with `gpuyard down`"
        )
    if roster.pod_network == "routes" and not share_a_link(roster.members):
        yield (
            'its hosts are on several subnets, which routes can\'t join; set kubernetes.pod_network = "vxlan"'
        )
    if settings.virtual_ip:
        address = IPv4Address(settings.virtual_ip)
        if outside := [each for each in roster.control_plane if address not in IPv4Network(each.link)]:
            yield (
                f"virtual_ip is not in {outside[0].link}, the subnet of {outside[0].host}; "
                "choose one there, or use load_balancer"
            )
    if found.candidates and all(_repels_pods(host) for host in found.candidates) and not found.unread:
        yield "every host has a taint, so DNS could run nowhere; leave one pool without"
    if found.cluster and found.cluster.version and found.cluster.version != version:
        yield from _upgrade_problems(found, found.cluster.version, version)


def _repels_pods(host: Host) -> bool:
    return any(parse_taint(text).effect != "PreferNoSchedule" for text in host.context.pool.taints)


def _upgrade_problems(found: Situation, running: str, wanted: str) -> Iterator[str]:
    old, new = parse_version(running), parse_version(wanted)
    if new < old:
        yield (
            f"it runs Kubernetes {running}, and can't go back to {wanted}; "
            f'set kubernetes.version = "{running}"'
        )
    elif new[:2] > (old[0], old[1] + 1):
        yield (
            f"it runs Kubernetes {running}, and takes one minor step at a time; "
            f"go to {old[0]}.{old[1] + 1} first"
        )
    elif found.unread:
        names = listed(target.name for target in [*found.unread][:5])
        yield (
            f"an upgrade needs every host, and {names} can't be read; mend that, or take them out of the spec"
        )


def _fixed_settings(found: Situation, roster: Roster) -> Iterator[str]:
    earlier = found.earlier
    if not (earlier and any(map(found.is_member, found.hosts))):
        return
    if earlier.endpoint != roster.endpoint and (roster.endpoint or not found.is_own):
        old, new = (
            each or "that of a cluster that gpuyard did not form"
            for each in (earlier.endpoint, roster.endpoint)
        )
        yield f"its API's address is {old}, and can't become {new}; {_FORM_ANEW}"
    for key in ("pod_subnet", "service_subnet") if found.is_own else ():
        if getattr(earlier, key) != getattr(roster, key):
            yield f"its {key} is {getattr(earlier, key)}, and can't change; {_FORM_ANEW}"
    if found.is_own and (earlier.pod_network == "own") != (roster.pod_network == "own"):
        yield f"its pod_network is {earlier.pod_network}, and can't become {roster.pod_network}; {_FORM_ANEW}"
