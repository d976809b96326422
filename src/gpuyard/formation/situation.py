"""Finding out how things stand: the hosts, the cluster if there is one, and the bundle."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.bundle.choose import choose_bundle
from gpuyard.bundle.contents import Bundle
from gpuyard.common.errors import GpuyardError
from gpuyard.common.host_names import Target, parse_target
from gpuyard.common.text import listed
from gpuyard.formation import kubeconfig
from gpuyard.formation.access import Access, api_servers
from gpuyard.formation.api import Api, ClusterState, NodeView
from gpuyard.formation.host import Host, is_joined, membership, survey_members
from gpuyard.formation.layout import lay_out, member_named, newest_roster
from gpuyard.formation.machine import owner_of
from gpuyard.formation.roster import Member, Roster
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.spec.schema import ClusterSpec, Pool

Members = Sequence[tuple[Target, PoolContext]]

_PATIENCE_S = 20


@dataclass(frozen=True)
class Leaver:
    """A node that is to be drained and taken out of the cluster."""

    name: str
    """Its host, as the spec named it."""
    node: str
    etcd_address: str | None
    host: Host | None
    """None if it can't be reached, or is no longer this cluster's."""
    reason: str


@dataclass
class Situation:
    spec: ClusterSpec
    hosts: list[Host]
    unread: dict[Target, str]
    earlier: Roster | None
    """The newest roster that the hosts have."""
    access: Access | None = None
    """For a cluster that gpuyard has formed."""
    api: Api | None = None
    cluster: ClusterState | None = None
    obstacles: list[str] = field(default_factory=list)
    """What was found in the way while looking."""

    @property
    def is_own(self) -> bool:
        """Whether gpuyard forms the cluster, and does not just join hosts to it."""
        return bool(self.spec.kubernetes.control_plane)

    @property
    def candidates(self) -> list[Host]:
        return [host for host in self.hosts if host.is_for_cluster]

    def close(self) -> None:
        for host in self.hosts:
            host.transport.close()

    def is_member(self, host: Host) -> bool:
        """Whether gpuyard has joined the host to this cluster."""
        return bool(
            is_joined(host.facts) and host.roster and self.earlier and host.roster.id == self.earlier.id
        )

    @property
    def leaders(self) -> list[Host]:
        """The hosts that are in the control plane now."""
        return [
            host for host in self.hosts if self.is_member(host) and membership(host.facts) == "control-plane"
        ]

    def node_of(self, host: Host) -> NodeView | None:
        nodes = self.cluster.nodes if self.cluster else {}
        by_boot = (each for each in nodes.values() if each.boot_id and each.boot_id == host.facts.boot_id)
        return nodes.get(host.node) or next(by_boot, None)

    def is_guest(self, host: Host) -> bool:
        """Whether it is a node that someone else has made, in the cluster that the spec names."""
        return not self.is_own and membership(host.facts) == "foreign" and bool(self.node_of(host))


def look(spec: ClusterSpec, members: Members, parallel: int, waits: bool) -> Situation:
    surveyed = survey_members(members, spec.ssh, parallel, waits)
    found = Situation(spec, surveyed.hosts, surveyed.unread, newest_roster(spec.name, surveyed.hosts))
    try:
        if found.leaders and found.earlier and found.is_own:
            access = found.access = Access(spec, found.earlier.endpoint, found.leaders)
            found.api, found.cluster = access.api, access.state
        elif not found.is_own and spec.kubernetes.kubeconfig:
            api = Api(kubeconfig.kubeconfig_path(spec))
            found.api, found.cluster = api, api.state(_PATIENCE_S)
    except GpuyardError as error:
        found.obstacles.append(str(error))
    return found


def wanted_roster(found: Situation) -> Roster:
    hosts = [host for host in found.candidates if not found.is_guest(host)]
    return lay_out(found.spec, found.earlier, hosts, list(found.unread))


def bundle_for(found: Situation, file: Path | None) -> Bundle:
    settings = found.spec.kubernetes
    running = found.cluster.version if found.cluster else None
    if found.is_own:
        version = settings.version or running
    else:
        version = None if all(map(found.is_guest, found.candidates)) else running
    return choose_bundle(found.spec, file or (Path(settings.bundle) if settings.bundle else None), version)


def _unlisted_members(found: Situation, roster: Roster) -> list[Member]:
    if not (found.earlier and found.cluster):
        return []
    listed_nodes = {host.node for host in found.candidates} | {each.node for each in roster.members}
    return [
        each
        for each in found.earlier.members
        if each.node not in listed_nodes and (each.node in found.cluster.nodes or each.is_control_plane)
    ]


def survey_unlisted(found: Situation, roster: Roster, parallel: int, waits: bool) -> list[Host]:
    """Read those of the members that the spec no longer lists which still answer."""
    context = PoolContext("removed", Pool(), found.spec.mirrors, [])
    targets = [(parse_target(member.host), context) for member in _unlisted_members(found, roster)]
    return survey_members(targets, found.spec.ssh, parallel, waits).hosts


def find_leavers(found: Situation, roster: Roster, unlisted: Sequence[Host]) -> list[Leaver]:
    if not found.cluster:
        return []
    reached = {host.node: host for host in unlisted}
    leavers = [_unlisted(each, reached.get(each.node), roster) for each in _unlisted_members(found, roster)]
    for host in filter(found.is_member, found.candidates):
        if (wanted := roster.member(host.node)) and (reason := _reason_to_rejoin(found, host, wanted)):
            address = wanted.address if host in found.leaders else None
            leavers.append(Leaver(host.name, host.node, address, host, reason))
    return leavers


def _unlisted(member: Member, host: Host | None, roster: Roster) -> Leaver:
    is_ours = (
        host and membership(host.facts) != "foreign" and (not host.roster or host.roster.id == roster.id)
    )
    address = member.address if member.is_control_plane else None
    return Leaver(member.host, member.node, address, host if is_ours else None, "it is no longer in the spec")


def _reason_to_rejoin(found: Situation, host: Host, wanted: Member) -> str | None:
    if wanted.is_control_plane != (host in found.leaders):
        return f"it joins again {'in' if wanted.is_control_plane else 'outside'} the control plane"
    is_listed = found.earlier and found.earlier.member(host.node)
    if not is_listed or not (found.node_of(host) or wanted.is_control_plane):
        return "the cluster has dropped it, so it joins again"
    return None


def try_network(found: Situation, roster: Roster) -> None:
    """Before a cluster is formed, see that its address is free and that this machine can get there."""
    leaders = [
        host for host in found.candidates if (each := roster.member(host.node)) and each.is_control_plane
    ]
    if not leaders or any(is_joined(host.facts) for host in found.hosts):
        return
    address = found.spec.kubernetes.virtual_ip
    # After an interruption, one of the hosts may hold it.
    held = {str(each.interface.ip) for host in found.hosts if host.roster for each in host.machine.addresses}
    if address and address not in held:
        with closing(transport := leaders[0].transport):
            if owner := owner_of(transport.run, address):
                found.obstacles.append(
                    f"the machine {owner} has the address {address}; give a free virtual_ip"
                )
    servers = api_servers(found.spec, None if address else roster.endpoint, leaders)
    if servers and not kubeconfig.can_reach(servers):
        found.obstacles.append(
            f"this machine can't reach {listed(servers, 'or')}, where the API will be; "
            "open that port, or run gpuyard on a machine in the hosts' network"
        )


def is_known_node(found: Situation, target: Target) -> bool:
    member = member_named(found.earlier, target)
    return bool(member and found.cluster and member.node in found.cluster.nodes)
