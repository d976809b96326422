"""Carrying out a cluster's plan, in phases. A host that fails one is left out of the later ones."""

import secrets
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from gpuyard.common.errors import GpuyardError, HostError
from gpuyard.common.parallel import in_parallel
from gpuyard.common.retry import Retrier
from gpuyard.common.text import listed
from gpuyard.formation import kubeconfig
from gpuyard.formation.access import Access
from gpuyard.formation.api import Api
from gpuyard.formation.cluster_plan import ClusterPlan
from gpuyard.formation.host import Host, is_joined
from gpuyard.formation.kubeadm_config import Invitation, image_settings, sharing_config
from gpuyard.formation.leaving import forget_etcd_member, remove_node
from gpuyard.formation.situation import Leaver
from gpuyard.hosts.apply.host_run import HostRun, Outcome, Rollout
from gpuyard.hosts.apply.rollout import roll_out
from gpuyard.hosts.apply.step_scripts import encoded
from gpuyard.hosts.plan.steps import Planner
from gpuyard.hosts.scripts import step_library
from gpuyard.kube.drain import Nodes

_READY_WAIT_S = 600
_UPGRADE_STOPPED = "the upgrade has stopped at another host"


class Forming:
    def __init__(self, plan: ClusterPlan, rollout: Rollout, parallel: int, reboots_new_hosts: bool) -> None:
        self._plan, self._found, self._parallel, self._say = plan, plan.found, parallel, rollout.say
        self._access, self.api = plan.found.access, plan.found.api
        self.outcomes = {host.name: Outcome("unchanged") for host in plan.found.hosts}
        self.outcomes |= {target.name: Outcome("failed", why) for target, why in plan.found.unread.items()}
        for host in plan.found.hosts:
            if refusals := plan.refusals_of(host):
                self.outcomes[host.name] = Outcome("refused", listed(refusals))
        drain = replace(rollout.drain_options, nodes=Nodes(self.api.kubeconfig) if self.api else None)
        self._draining = replace(rollout, drain_options=drain)
        # For steps that stop no work, and must leave a cordon as it is.
        self._quiet = replace(rollout, drain_options=replace(drain, nodes=None), ends_maintenance=False)
        # No job runs on a new host, so all may reboot together.
        may_reboot = rollout.may_reboot or reboots_new_hosts
        self._new = replace(self._quiet, may_reboot=may_reboot, at_once=parallel, ends_maintenance=True)

    def run(self) -> None:
        """Run all phases. Afterwards `outcomes` has each host's, and `api` is set if there is a cluster."""
        if any(not plan.is_empty for plan in self._plan.previews.values()):
            self._plan.bundle.fetch(
                {host.facts.architecture or "" for host in self._found.candidates}, self._say
            )
        self._save_kubeconfig()
        if not self._remove_leavers():
            self._halt(self._found.hosts, "a node could not be taken out first")
            return
        self._prepare()
        was_joined = {host for host in self._found.hosts if is_joined(host.facts)}
        if not self.api:
            self._found_cluster()
        if not (api := self.api):
            self._halt(self._managed(), "the control plane did not start")
            return
        if self._upgrade(api):
            self._join(api)
        if new := [host for host in self._managed() if is_joined(host.facts) and host not in was_joined]:
            self._wait_until_ready(api, new)
        nodes = api.nodes()
        for host in self._fit(self._found.candidates):
            guest = self._found.node_of(host) if self._found.is_guest(host) else None
            if (node := guest or nodes.get(host.node)) and node.pool_patch(host.context.pool):
                api.give_pool_settings(node.name, host.context.pool)

    def nodes(self) -> list[Host]:
        """List the hosts that are nodes now, the control plane first."""
        return [host for host in self._plan.nodes if is_joined(host.facts) or self._found.is_guest(host)]

    def wait_for_dns(self) -> None:
        if self.api and self._found.is_own and not self.api.has_dns():
            self._say("waiting for the cluster's DNS")
            if not Retrier(_READY_WAIT_S, longest_pause_s=1).until(self.api.has_dns):
                raise HostError(
                    "the cluster's DNS does not start; see `kubectl -n kube-system logs deploy/coredns`"
                )

    def _fit(self, hosts: Iterable[Host]) -> list[Host]:
        return [host for host in hosts if self.outcomes[host.name].has_succeeded]

    def _managed(self) -> list[Host]:
        return self._fit(filter(self._plan.is_managed, self._found.hosts))

    def _record(self, name: str, outcome: Outcome) -> None:
        earlier = self.outcomes.get(name, Outcome("unchanged"))
        if outcome.state != "unchanged":
            self.outcomes[name] = replace(outcome, steps=earlier.steps + outcome.steps)
        if not outcome.has_succeeded:
            # The report comes only after the queue has started, which can take long.
            for line in f"{outcome.state}: {outcome.detail}".splitlines():
                self._say(f"{name}: {line}")

    def _halt(self, hosts: Iterable[Host], why: str) -> None:
        for host in self._fit(hosts):
            self.outcomes[host.name] = replace(self.outcomes[host.name], state="halted", detail=why)

    def _run_all(
        self, hosts: Sequence[Host], planner: Callable[[Host], Planner], rollout: Callable[[Host], Rollout]
    ) -> None:
        runs = {
            HostRun(host.transport, host.context, planner(host), host.facts, rollout(host)): host
            for host in hosts
        }
        leaders = [host.name for host in self._found.leaders]
        roll_out(list(runs), self._parallel, lambda run, outcome: self._record(run.name, outcome), leaders)
        for run, host in runs.items():
            host.facts = run.facts

    def _run_one(self, host: Host, planner: Planner, rollout: Rollout) -> bool:
        run = HostRun(host.transport, host.context, planner, host.facts, rollout)
        outcome = run.run()
        host.facts = run.facts
        self._record(host.name, outcome)
        return outcome.has_succeeded

    def _save_kubeconfig(self) -> None:
        if self._access:
            kubeconfig.save(kubeconfig.kubeconfig_path(self._plan.spec), self._access.text)

    def _remove_leavers(self) -> bool:
        leavers = self._plan.leavers
        leader = next(
            (host for host in self._found.leaders if host not in [each.host for each in leavers]), None
        )

        def remove(leaver: Leaver) -> bool:
            assert self.api is not None
            self._record(leaver.name, outcome := remove_node(leaver, self.api, leader, self._draining))
            return outcome.has_succeeded

        # etcd keeps its majority only if its lost members go first, and all go one at a time.
        leaders = sorted((each for each in leavers if each.etcd_address), key=lambda each: bool(each.host))
        workers = [each for each in leavers if not each.etcd_address]
        return all(map(remove, leaders)) and all(in_parallel(remove, workers, self._draining.at_once))

    def _prepare(self) -> None:
        hosts = self._fit(self._found.hosts)
        nodes = [host for host in hosts if is_joined(host.facts) or self._found.is_guest(host)]
        # A node gets its routes first, since its GPUs' steps may be refused or may wait for a drain.
        self._run_all(nodes, self._plan.node_planner, lambda _: self._quiet)
        if lost := [
            target.name for target in self._plan.spec.control_plane() if target in self._found.unread
        ]:
            rebooting = (host for host in self._found.leaders if self._plan.previews[host].needs_reboot)
            self._halt(rebooting, f"the control plane can't spare it for a reboot while {lost[0]} is down")
        self._run_all(
            self._fit(hosts),
            self._plan.preparing_planner,
            lambda host: self._new if self._plan.is_new(host) else self._draining,
        )

    def _found_cluster(self) -> None:
        founder = next(iter(self._fit(self._plan.leaders)), None)
        if founder and self._run_one(founder, self._plan.init_planner(founder), self._quiet):
            self._fetch_kubeconfig([founder])

    def _fetch_kubeconfig(self, leaders: Sequence[Host]) -> None:
        self._access = Access(self._plan.spec, self._plan.roster.endpoint, leaders)
        self.api = self._access.api
        self._save_kubeconfig()

    def _upgrade(self, api: Api) -> bool:
        """Bring the nodes to the wanted release, and return whether all have it."""
        nodes = [host for host in self._plan.nodes if self._plan.is_managed(host) and is_joined(host.facts)]
        leaders = [host for host in nodes if host in self._plan.leaders]
        workers = [host for host in nodes if host not in leaders]
        old_leaders = [host for host in leaders if self._plan.kubelet_upgrader(host)(host.facts).steps]
        is_going = self._upgrade_control_plane(api, leaders, nodes)

        def upgrade_kubelet(host: Host) -> None:
            nonlocal is_going
            if (planner := self._plan.kubelet_upgrader(host))(host.facts).is_empty:
                return
            if not is_going:
                self._halt([host], _UPGRADE_STOPPED)
            elif not self._run_one(host, planner, self._draining):
                is_going = False

        in_parallel(upgrade_kubelet, self._fit(leaders), 1)
        if is_going and old_leaders and self._fit(leaders) == leaders:
            # Each `kubeadm upgrade` there has renewed the administrator's certificate.
            self._fetch_kubeconfig(self._found.leaders)
        in_parallel(upgrade_kubelet, self._fit(workers), self._draining.at_once)
        if not is_going:
            self._halt(filter(self._plan.is_new, self._found.hosts), _UPGRADE_STOPPED)
        return is_going

    def _upgrade_control_plane(self, api: Api, leaders: Sequence[Host], nodes: Sequence[Host]) -> bool:
        plan = self._plan
        stale = [host for host in leaders if plan.control_plane_upgrader(host, False)(host.facts).steps]
        # The upgrade replaces kube-proxy everywhere, so every node must have got the new images.
        if stale and self._fit(nodes) != nodes:
            return False
        if plan.is_upgrade:
            api.update_config(image_settings(plan.bundle.contents))
        stale.sort(key=lambda host: not host.facts.is_unfinished("upgrade"))
        return all(
            self._run_one(
                host, plan.control_plane_upgrader(host, plan.is_upgrade and host is stale[0]), self._quiet
            )
            for host in stale
        )

    def _join(self, api: Api) -> None:
        if not (joining := [host for host in self._managed() if not is_joined(host.facts)]):
            return
        # A host that was installed anew, or whose joining was cut off, may have left its node and its etcd
        # member behind.
        for name in {host.node for host in joining} & set(api.nodes()):
            api.delete_node(name)
        earlier = self._found.earlier
        for member in earlier.control_plane if earlier and self._found.is_own else ():
            if member.node in {host.node for host in joining}:
                forget_etcd_member(self._joined_leader(), member.address)
        with api.bootstrap_token() as token:
            invitation = Invitation(token, api.discovery())
            for host in (each for each in self._plan.leaders if each in joining):
                self._join_control_plane(api, host, invitation)
            workers = [host for host in joining if host not in self._plan.leaders]
            self._run_all(
                workers, partial(self._plan.join_planner, invitation=invitation), lambda _: self._quiet
            )

    def _joined_leader(self) -> Host:
        return next(host for host in self._plan.leaders if is_joined(host.facts))

    def _join_control_plane(self, api: Api, host: Host, invitation: Invitation) -> None:
        roster = self._plan.roster
        leader = self._joined_leader()
        sharer = roster.member(leader.node)
        assert sharer
        key = secrets.token_hex(32)
        try:
            config = sharing_config(sharer, api.state(_READY_WAIT_S).config, key)
            with closing(leader.transport):
                leader.transport.run(
                    f"{step_library()}set -eu\n{shlex.join(['share_keys', encoded(config)])}"
                )
        except GpuyardError as error:
            self._record(host.name, Outcome("failed", f"{leader.name} could not let it in: {error}"))
            return
        self._run_one(
            host, self._plan.join_planner(host, replace(invitation, certificate_key=key)), self._quiet
        )

    def _wait_until_ready(self, api: Api, hosts: Sequence[Host]) -> None:
        def late() -> list[Host]:
            nodes = api.nodes()
            return [host for host in hosts if not (host.node in nodes and nodes[host.node].is_ready)]

        limit_s: float = _READY_WAIT_S
        if self._found.is_own and self._plan.roster.pod_network == "own" and not self._found.cluster:
            limit_s = self._draining.drain_options.wait_s
            self._say(
                "now install your network plugin, "
                f"with the kubeconfig {kubeconfig.kubeconfig_path(self._plan.spec)}"
            )
        self._say("waiting for the new nodes to be Ready")
        if not Retrier(limit_s, longest_pause_s=0.5).until(lambda: not late()):
            for host in late():
                self._record(
                    host.name, Outcome("failed", "its node is not Ready; see `journalctl -u kubelet` there")
                )
        if self._found.is_own and len(api.nodes()) > 1:
            api.spread_dns()
