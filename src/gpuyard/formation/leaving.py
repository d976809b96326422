"""Taking nodes out of a cluster, and their hosts back to how they were."""

import shlex
from contextlib import closing
from dataclasses import replace

from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import counted
from gpuyard.formation.api import Api
from gpuyard.formation.host import Host
from gpuyard.formation.plan.control_plane import PROGRAM
from gpuyard.formation.situation import Leaver
from gpuyard.hosts.apply.host_run import HostRun, Outcome, Rollout
from gpuyard.hosts.apply.maintenance import HostMaintenance
from gpuyard.hosts.plan.undo import leaving_planner


def clean_host(host: Host, rollout: Rollout) -> Outcome:
    """Take back the steps that made the host a node. Its drivers and its containerd stay."""
    rollout = replace(
        rollout, drain_options=replace(rollout.drain_options, nodes=None), ends_maintenance=False
    )
    run = HostRun(host.transport, host.context, leaving_planner(host.facts), host.facts, rollout)
    outcome = run.run()
    host.facts = run.facts
    return outcome


def forget_etcd_member(leader: Host, address: str) -> None:
    with closing(leader.transport):
        leader.transport.run(shlex.join([PROGRAM, "forget", address]))


def remove_node(leaver: Leaver, api: Api, leader: Host | None, rollout: Rollout) -> Outcome:
    """`leader` is a control-plane host that stays. The node is deleted last, so that a later run resumes."""
    try:
        node = api.nodes().get(leaver.node)
        if node and node.is_ready:
            _drain(leaver, api, rollout)
        if leaver.etcd_address and leader:
            rollout.say(f"{leaver.name}: leaving etcd")
            forget_etcd_member(leader, leaver.etcd_address)
        outcome = clean_host(leaver.host, rollout) if leaver.host else Outcome("changed")
        if not outcome.has_succeeded:
            return outcome
        api.delete_node(leaver.node)
    except GpuyardError as error:
        return Outcome("failed", str(error))
    if leaver.host:
        return Outcome("changed", steps=outcome.steps)
    return Outcome("changed", "if it comes back, clean it with `gpuyard down` and a spec that lists only it")


def _drain(leaver: Leaver, api: Api, rollout: Rollout) -> None:
    if not (host := leaver.host):
        if (jobs := api.job_nodes().count(leaver.node)) and not rollout.drain_options.force:
            raise RefusedError(
                f"it can't be reached, but still runs {counted(jobs, 'job')}; wait, or use --force"
            )
        return
    maintenance = HostMaintenance(
        host.transport, host.facts, rollout.drain_options, lambda text: rollout.say(f"{leaver.name}: {text}")
    )
    with closing(host.transport):
        try:
            maintenance.drain()
        finally:
            # Once it is drained, this leaves it cordoned.
            maintenance.resume(has_succeeded=False)
