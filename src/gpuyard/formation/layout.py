"""Deciding the roster: each host's address, role and pod range. What a member has, it keeps."""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv4Network
from uuid import uuid4

from gpuyard.common.host_names import Target, parse_target
from gpuyard.formation.host import Host, is_joined
from gpuyard.formation.machine import Address
from gpuyard.formation.roster import Member, Roster, is_node_name
from gpuyard.spec.kubernetes import API_PORT, HOST_PREFIX_LENGTH, PodNetwork
from gpuyard.spec.schema import ClusterSpec


def newest_roster(name: str, hosts: Sequence[Host]) -> Roster | None:
    """Find the cluster's roster. A host that has not joined may hold one from a cluster that never formed."""
    copies = [
        (is_joined(host.facts), host.roster) for host in hosts if host.roster and host.roster.name == name
    ]
    if not copies:
        return None
    _, trusted = max(copies, key=lambda copy: (copy[0], copy[1].generation))
    return max((copy for _, copy in copies if copy.id == trusted.id), key=lambda copy: copy.generation)


def member_named(roster: Roster | None, target: Target) -> Member | None:
    members = roster.members if roster else ()
    return next((each for each in members if parse_target(each.host).file_name == target.file_name), None)


def lay_out(
    spec: ClusterSpec, earlier: Roster | None, hosts: Sequence[Host], unread: Sequence[Target]
) -> Roster:
    """Lay out the hosts that gpuyard joins. Those that are `unread` stay as the earlier roster has them.

    So does one without a valid name or a clear address, which the preflight checks report.
    """
    settings, leaders = spec.kubernetes, spec.control_plane()
    members = [member for target in unread if (member := member_named(earlier, target))]
    for host in hosts:
        known = earlier.member(host.node) if earlier and is_joined(host.facts) else None
        target, address = host.transport.target, _address(spec, host, known)
        if not (address and is_node_name(host.node)):
            members += filter(None, [known or member_named(earlier, target)])
        else:
            members.append(
                Member(
                    host=target.name,
                    node=host.node,
                    address=str(address.interface.ip),
                    link=str(address.interface.network),
                    mtu=address.mtu,
                    pods=None,
                    is_control_plane=target in leaders,
                )
            )
    members.sort(key=lambda member: member.node)
    network = _pod_network(spec, members)
    if network != "own":
        members = list(_with_pod_ranges(members, IPv4Network(settings.pod_subnet), earlier))
    roster = Roster(
        name=spec.name,
        id=earlier.id if earlier else uuid4().hex,
        generation=earlier.generation if earlier else 0,
        endpoint=_endpoint(spec, members),
        pod_network=network,
        pod_subnet=settings.pod_subnet,
        service_subnet=settings.service_subnet,
        members=tuple(members),
    )
    if not earlier or roster.as_text() != earlier.as_text():
        roster = roster.model_copy(update={"generation": roster.generation + 1})
    return roster


def _address(spec: ClusterSpec, host: Host, known: Member | None) -> Address | None:
    settings = spec.kubernetes
    if known:
        return host.machine.address_for(lambda address: str(address) == known.address)
    within, pods = IPv4Network(settings.host_subnet or "0.0.0.0/0"), IPv4Network(settings.pod_subnet)

    def is_wanted(address: IPv4Address) -> bool:
        # A host that joins again still has addresses from its pod range.
        is_pods = bool(host.roster) and address in pods
        return address in within and str(address) != settings.virtual_ip and not is_pods

    return host.machine.address_for(is_wanted)


def share_a_link(members: Sequence[Member]) -> bool:
    links = {member.link for member in members}
    return all(IPv4Address(member.address) in IPv4Network(link) for member in members for link in links)


def _pod_network(spec: ClusterSpec, members: Sequence[Member]) -> PodNetwork:
    if not spec.kubernetes.control_plane:
        return "own"
    return spec.kubernetes.pod_network or ("routes" if share_a_link(members) else "vxlan")


def _with_pod_ranges(
    members: Sequence[Member], subnet: IPv4Network, earlier: Roster | None
) -> Iterator[Member]:
    had = {
        each.node: each.pods
        for each in (earlier.members if earlier else ())
        if each.pods and IPv4Network(each.pods).subnet_of(subnet)
    }
    ranges = [str(each) for each in subnet.subnets(new_prefix=HOST_PREFIX_LENGTH)]
    taken, kept = set(had.values()), {had.get(member.node) for member in members}
    # A range that a leaving host gives up is used last, since a host that is down still routes it there.
    free = iter(sorted((each for each in ranges if each not in kept), key=lambda each: each in taken))
    for member in members:
        yield member.model_copy(update={"pods": had.get(member.node) or next(free)})


def _endpoint(spec: ClusterSpec, members: Sequence[Member]) -> str | None:
    settings = spec.kubernetes
    leaders = (member.address for member in members if member.is_control_plane)
    address = settings.control_plane and (
        settings.load_balancer or settings.virtual_ip or next(leaders, None)
    )
    if not address:
        return None
    return address if ":" in address else f"{address}:{API_PORT}"
