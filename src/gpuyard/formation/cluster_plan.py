"""The whole plan for a cluster: each host's steps, and what is done through the API."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from gpuyard.bundle.contents import Bundle
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import counted
from gpuyard.common.versions import parse_version
from gpuyard.formation import kubeconfig
from gpuyard.formation.access import api_names
from gpuyard.formation.host import Host, is_joined, membership
from gpuyard.formation.host_checks import host_notes
from gpuyard.formation.kubeadm_config import Invitation, init_config
from gpuyard.formation.plan import membership as steps
from gpuyard.formation.plan.context import NodeContext
from gpuyard.formation.plan.node import plan_images, plan_node
from gpuyard.formation.preflight import preflight
from gpuyard.formation.roster import Roster
from gpuyard.formation.situation import (
    Leaver,
    Situation,
    bundle_for,
    find_leavers,
    is_known_node,
    survey_unlisted,
    try_network,
    wanted_roster,
)
from gpuyard.hosts.plan.bundled import from_bundle
from gpuyard.hosts.plan.host import plan_host
from gpuyard.hosts.plan.steps import HostPlan, PlanDraft, Planner
from gpuyard.hosts.survey.facts import Facts

Part = Callable[[PlanDraft], None]

_FIRST_KERNEL_WITH_NFTABLES = (5, 13)


class ClusterPlan:
    """It reads nothing from the hosts, so all its planners are pure."""

    def __init__(self, found: Situation, bundle: Bundle, roster: Roster, leavers: list[Leaver]) -> None:
        self.found, self.spec, self.bundle, self.roster, self.leavers = (
            found,
            found.spec,
            bundle,
            roster,
            leavers,
        )
        self._findings = preflight(found, roster, bundle, leavers)
        self.refusals = self._findings.cluster

    @cached_property
    def leaders(self) -> list[Host]:
        """The hosts that are to be in the control plane. One whose `kubeadm init` was cut off comes first."""
        by_target = {host.transport.target: host for host in self.found.candidates}
        hosts = [by_target[target] for target in self.spec.control_plane() if target in by_target]
        return sorted(hosts, key=lambda host: not host.facts.is_unfinished("init"))

    @property
    def is_upgrade(self) -> bool:
        cluster = self.found.cluster
        return bool(self.found.is_own and cluster and cluster.version != self.bundle.contents.kubernetes)

    def is_managed(self, host: Host) -> bool:
        """Whether gpuyard makes it a node, and keeps it one."""
        return host.is_for_cluster and not self.found.is_guest(host) and bool(self.roster.member(host.node))

    def is_new(self, host: Host) -> bool:
        return self.is_managed(host) and not is_joined(host.facts)

    @property
    def nodes(self) -> list[Host]:
        """The hosts that are to be nodes, the control plane first."""
        return [*self.leaders, *(host for host in self.found.candidates if host not in self.leaders)]

    def refusals_of(self, host: Host) -> list[str]:
        return self._findings.hosts.get(host, [])

    def _node(self, host: Host) -> NodeContext:
        member = self.roster.member(host.node)
        assert member is not None
        return NodeContext(
            self.spec.kubernetes, self.roster, member, self.bundle, host.facts.architecture or ""
        )

    def _node_part(self, host: Host) -> Part | None:
        if self.is_managed(host):
            return partial(plan_node, node=self._node(host), machine=host.machine)
        if host.is_for_cluster and self.found.is_guest(host):
            contents = self.bundle.contents
            names = (contents.gpuyard_image, contents.job_image, *contents.extra_images)
            return partial(plan_images, bundle=self.bundle, names=names)
        return None

    def _planner(self, host: Host, *parts: Part | None) -> Planner:
        def plan(facts: Facts) -> HostPlan:
            try:
                if not facts.system:
                    raise RefusedError(f"gpuyard does not support its system, {facts.os_name}")
                draft = PlanDraft(facts, facts.system, host.context)
                # A reboot that is due is for the GPUs' plan to see to.
                draft.plan.reboot_due = []
                for part in filter(None, parts):
                    part(draft)
            except GpuyardError as error:
                return HostPlan(refusals=[str(error)])
            return from_bundle(draft.plan, facts, self.bundle.packages)

        return plan

    def node_planner(self, host: Host) -> Planner:
        """Plan what the host needs as a node, and nothing for its GPUs."""
        return self._planner(host, self._node_part(host))

    def preparing_planner(self, host: Host) -> Planner:
        part = self._node_part(host)
        return lambda facts: from_bundle(plan_host(facts, host.context, part), facts, self.bundle.packages)

    def init_planner(self, host: Host) -> Planner:
        node, settings = self._node(host), self.spec.kubernetes
        kernels = (parse_version(each.facts.kernel or "") for each in self.found.candidates)
        has_nftables = min(kernels) >= _FIRST_KERNEL_WITH_NFTABLES
        names = api_names(self.spec, self.leaders)
        pool, contents = host.context.pool, self.bundle.contents
        config = init_config(settings, self.roster, node.member, pool, contents, names, has_nftables)
        return self._planner(host, partial(steps.plan_init, node=node, machine=host.machine, config=config))

    def join_planner(self, host: Host, invitation: Invitation | None) -> Planner:
        part = partial(steps.plan_join, node=self._node(host), machine=host.machine, invitation=invitation)
        return self._planner(host, part)

    def control_plane_upgrader(self, host: Host, is_first: bool) -> Planner:
        return self._planner(
            host, partial(steps.plan_control_plane_upgrade, node=self._node(host), is_first=is_first)
        )

    def kubelet_upgrader(self, host: Host) -> Planner:
        return self._planner(host, partial(steps.plan_kubelet_upgrade, node=self._node(host)))

    @cached_property
    def previews(self) -> dict[Host, HostPlan]:
        """Each host's steps from all phases."""
        return {host: self._preview(host) for host in self.found.hosts}

    def _preview(self, host: Host) -> HostPlan:
        refusals = self.refusals_of(host)
        if host.is_for_cluster and membership(host.facts) == "foreign" and refusals:
            return HostPlan(refusals=refusals)
        plan = self.preparing_planner(host)(host.facts)
        if refusals:
            return HostPlan(notes=plan.notes, refusals=refusals + plan.refusals)
        if not self.is_managed(host):
            return plan
        if plan.refusals:
            # A node gets routes to new hosts, whatever is wrong with its GPUs.
            return replace(
                plan, steps=self.node_planner(host)(host.facts).steps if is_joined(host.facts) else []
            )
        is_founder = self.found.is_own and not self.found.leaders and self.leaders[:1] == [host]
        later = [
            self.init_planner(host) if is_founder else self.join_planner(host, None),
            self.control_plane_upgrader(host, is_first=False),
            self.kubelet_upgrader(host),
        ]
        plan.steps += [step for planner in later for step in planner(host.facts).steps]
        plan.notes += host_notes(host, self.roster.member(host.node))
        return plan

    @property
    def is_blocked(self) -> bool:
        """Whether nothing may be changed. Trouble with a host that is a node already stops only that host."""
        found = self.found
        refused = (host for host, plan in self.previews.items() if plan.refusals and host.is_for_cluster)
        listed = {target for pool in self.spec.node_pools().values() for target in pool.targets()}
        return bool(
            self.refusals
            or any(not (found.is_member(host) or found.is_guest(host)) for host in refused)
            or any(not is_known_node(found, target) for target in listed & set(found.unread))
        )

    def changes(self) -> Iterator[str]:
        """Describe what is done besides the hosts' steps."""
        found, roster = self.found, self.roster
        for leaver in self.leavers:
            if leaver.host:
                yield f"Drain {leaver.name} and take it out of the cluster: {leaver.reason}"
            else:
                yield (
                    f"Delete the node {leaver.node}: {leaver.reason}. Its host can't be reached, "
                    "and is not cleaned"
                )
        version = self.bundle.contents.kubernetes
        if found.is_own and not any(map(found.is_member, found.hosts)):
            leaders = counted(len(roster.control_plane), "host")
            yield (
                f"Form a cluster of Kubernetes {version}, with {leaders} in its control plane, "
                f"at {roster.endpoint}"
            )
        if self.is_upgrade and found.cluster:
            yield f"Upgrade from Kubernetes {found.cluster.version} to {version}, the control plane first"
        for host in found.candidates:
            if (node := found.node_of(host)) and node.pool_patch(host.context.pool):
                yield f"Give the node {node.name} the labels and taints of the pool {host.context.name}"
        path = kubeconfig.kubeconfig_path(self.spec)
        if found.is_own and (not found.access or found.access.text != kubeconfig.stored_text(path)):
            yield f"Write the kubeconfig {path}"


def plan_cluster(found: Situation, bundle_file: Path | None, parallel: int, waits: bool) -> ClusterPlan:
    bundle, roster = bundle_for(found, bundle_file), wanted_roster(found)
    try_network(found, roster)
    leavers = find_leavers(found, roster, survey_unlisted(found, roster, parallel, waits))
    return ClusterPlan(found, bundle, roster, leavers)
