"""Taking a cluster down. Only the spec's hosts are touched, and on them only what gpuyard has made."""

from gpuyard.common.errors import RefusedError
from gpuyard.common.parallel import in_parallel
from gpuyard.common.text import listed
from gpuyard.formation.host import Host, membership
from gpuyard.formation.layout import member_named
from gpuyard.formation.leaving import clean_host, remove_node
from gpuyard.formation.situation import Leaver, Situation
from gpuyard.hosts.apply.host_run import Outcome, Rollout
from gpuyard.hosts.plan.steps import HostPlan
from gpuyard.hosts.plan.undo import leaving_planner


def plan_takedown(found: Situation, host: Host) -> HostPlan:
    if not (host.is_for_cluster or host.roster):
        return HostPlan()
    if host.roster and host.roster.name != found.spec.name:
        return HostPlan(refusals=[f"it belongs to the cluster {host.roster.name}; use that one's spec"])
    if membership(host.facts) == "foreign" and not found.is_guest(host):
        return HostPlan(
            refusals=["it is a node of a cluster that gpuyard did not make, and is left as it is"]
        )
    # Each change of members has left entries of the same kinds, of which the oldest says it all.
    steps = leaving_planner(host.facts)(host.facts).steps
    oldest = {step.key: step for step in steps}
    return HostPlan([step for step in steps if step is oldest[step.key]])


def unlisted_members(found: Situation) -> str | None:
    """Name the members that the spec does not list."""
    listed_nodes = {host.node for host in found.hosts}
    listed_nodes |= {
        member.node for target in found.unread if (member := member_named(found.earlier, target))
    }
    members = found.earlier.members if found.earlier else ()
    others = [member.host for member in members if member.node not in listed_nodes]
    return listed(others) if others else None


def ends_cluster(found: Situation) -> bool:
    """Whether the spec's hosts are needed for the cluster to go on."""
    leaders = {member.node for member in found.earlier.control_plane} if found.earlier else set()
    return bool(found.leaders) and (found.is_own or leaders <= {host.node for host in found.leaders})


def check_takedown(found: Situation) -> None:
    """Refuse to lose the queue's database, or to leave nodes without their cluster."""
    if found.obstacles:
        raise RefusedError(f"{found.obstacles[0]}; --force goes on without saving the queue's database")
    if ends_cluster(found) and not found.is_own:
        raise RefusedError(
            "its hosts are a cluster's control plane; "
            "name them in kubernetes.control_plane, so that the queue is saved"
        )
    if ends_cluster(found) and (others := unlisted_members(found)):
        raise RefusedError(
            f"the cluster also has {others}; list them in the spec, or leave them as they are with --force"
        )


def take_down_hosts(found: Situation, rollout: Rollout, parallel: int) -> dict[str, Outcome]:
    def clean(host: Host) -> Outcome:
        if refusals := plan_takedown(found, host).refusals:
            return Outcome("refused", listed(refusals))
        if found.api and not found.is_own and found.is_member(host):
            # Someone else's cluster goes on, so its pods must move first.
            return remove_node(Leaver(host.name, host.node, None, host, ""), found.api, None, rollout)
        return clean_host(host, rollout)

    outcomes = dict(
        zip((host.name for host in found.hosts), in_parallel(clean, found.hosts, parallel), strict=True)
    )
    return outcomes | {target.name: Outcome("failed", why) for target, why in found.unread.items()}
