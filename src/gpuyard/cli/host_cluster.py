"""`plan`, `apply`, `up` and `down` for a cluster on hosts: show the plan, ask, carry it out, and report."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import typer

from gpuyard.bundle.choose import choose_bundle
from gpuyard.bundle.contents import Bundle
from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.console import print_json
from gpuyard.cli.host_changes import report, rollout_for
from gpuyard.cli.host_options import chosen_hosts, confirm, progress
from gpuyard.cli.plan_view import PlannedCluster, PlannedHost, print_plans
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.host_names import Target
from gpuyard.common.retry import Retrier
from gpuyard.common.text import counted
from gpuyard.deploy import queue
from gpuyard.deploy.site import Host as QueueHost
from gpuyard.deploy.site import Site
from gpuyard.formation import kubeconfig
from gpuyard.formation.cluster_plan import ClusterPlan
from gpuyard.formation.forming import Forming
from gpuyard.formation.host import Host
from gpuyard.formation.situation import Situation, look
from gpuyard.formation.takedown import plan_takedown, take_down_hosts, unlisted_members
from gpuyard.hosts.plan.steps import HostPlan
from gpuyard.spec.schema import ClusterSpec

# No such file can exist. One that an earlier cluster has left must not be taken for the new one's.
_NOT_YET = Path(os.devnull, "none")
# The queue deletes a pod a moment after its task has ended.
_JOB_GRACE_S = 10


@dataclass(frozen=True)
class _Shown:
    hosts: list[PlannedHost]
    cluster: PlannedCluster

    @property
    def is_empty(self) -> bool:
        return not self.cluster.changes and all(each.plan.is_empty for each in self.hosts)

    def print(self, to_stderr: bool) -> None:
        with redirect_stdout(sys.stderr if to_stderr else sys.stdout):
            print_plans(self.hosts, self.cluster)


def _look(spec: ClusterSpec, parallel: int, waits: bool) -> Situation:
    return look(spec, chosen_hosts(spec, None, None), parallel, waits)


def _planned_hosts(found: Situation, plans: Mapping[Host, HostPlan]) -> list[PlannedHost]:
    by_target: dict[Target, HostPlan] = {host.transport.target: plan for host, plan in plans.items()}
    by_target |= {target: HostPlan(refusals=[why]) for target, why in found.unread.items()}
    return [
        PlannedHost(target.name, name, by_target[target])
        for name, pool in found.spec.pools.items()
        for target in pool.targets()
    ]


def _site(found: Situation, bundle: Bundle, hosts: Iterable[Host], path: Path) -> Site:
    listed = [
        QueueHost(
            node.name if found.is_guest(host) and (node := found.node_of(host)) else host.node,
            host.context.name,
            host.network_name or _own_address(host),
            host.transport,
        )
        for host in hosts
    ]
    helm = _NOT_YET if path == _NOT_YET else bundle.helm()
    contents = bundle.contents
    return Site(
        path, helm, contents.gpuyard_image, contents.job_image, listed, found.spec.kubernetes.virtual_ip
    )


def _own_address(host: Host) -> str:
    address = host.machine.address_for(lambda _: True)
    return str(address.interface.ip) if address else host.node


def _present_kubeconfig(found: Situation) -> Path:
    if not found.api:
        return _NOT_YET
    path = kubeconfig.kubeconfig_path(found.spec)
    return (
        path if found.access and found.access.text == kubeconfig.stored_text(path) else found.api.kubeconfig
    )


def _shown(plan: ClusterPlan) -> _Shown:
    found, changes, refusals = plan.found, [*plan.changes()], [*plan.refusals]
    if not plan.is_blocked:
        site = _site(found, plan.bundle, plan.nodes, _present_kubeconfig(found))
        try:
            changes += queue.plan(found.spec, site)
        except GpuyardError as error:
            refusals.append(str(error))
        finally:
            _close(found)
    return _Shown(_planned_hosts(found, plan.previews), PlannedCluster(found.spec.name, changes, refusals))


def _close(found: Situation) -> None:
    for host in found.hosts:
        host.transport.close()


def show_cluster_plan(spec: ClusterSpec, parallel: int, as_json: bool) -> bool:
    """Print the plan, and return whether it changes anything."""
    shown = _shown(ClusterPlan(_look(spec, parallel, waits=False), None, parallel, waits=False))
    if as_json:
        print_json({"hosts": [each.to_json() for each in shown.hosts], "cluster": shown.cluster.to_json()})
    else:
        shown.print(to_stderr=False)
    if shown.cluster.refusals or any(each.plan.refusals for each in shown.hosts):
        raise typer.Exit(1)
    return not shown.is_empty


def bring_up(
    spec: ClusterSpec,
    options: ChangeOptions,
    bundle_file: Path | None,
    reboots_new_hosts: bool = True,
    once_agreed: Callable[[], None] | None = None,
) -> Path:
    """Make the cluster and its queue match the spec, and return the kubeconfig."""
    found = _look(spec, options.parallel, waits=True)
    plan = ClusterPlan(found, bundle_file, options.parallel, waits=True)
    shown = _shown(plan)
    shown.print(options.as_json)
    if plan.is_blocked or shown.cluster.refusals:
        raise RefusedError("nothing was changed; mend what is refused above, and run the command again")
    if not (shown.is_empty or options.yes):
        confirm(_question(plan, options.reboot, reboots_new_hosts))
    if once_agreed:
        once_agreed()
    forming = Forming(plan, rollout_for(spec, options, None), options.parallel, reboots_new_hosts)
    path, lines = kubeconfig.kubeconfig_path(spec), []
    result: dict[str, str | None] = {"kubeconfig": None, "queue": None}
    try:
        forming.run()
        if forming.api:
            result["kubeconfig"] = str(path)
            installed = queue.install(spec, _site(found, plan.bundle, forming.nodes(), path), progress)
            forming.wait_for_dns()
            result["queue"], lines = installed.url, [f"The kubeconfig is {path}.", *installed.lines]
    except GpuyardError as error:
        report(forming.outcomes, options.as_json, result | {"error": str(error)})
        raise
    finally:
        _close(found)
    has_succeeded = report(forming.outcomes, options.as_json, result)
    for line in lines:
        print(line, file=sys.stderr if options.as_json else sys.stdout)
    if not has_succeeded:
        raise typer.Exit(1)
    return path


def _question(plan: ClusterPlan, may_reboot: bool, reboots_new_hosts: bool) -> str:
    changing = {host: each for host, each in plan.previews.items() if not each.is_empty}
    rebooting = sum(
        each.needs_reboot and (may_reboot or (reboots_new_hosts and plan.is_new(host)))
        for host, each in changing.items()
    )
    parts = [f"change {counted(len(changing), 'host')}" if changing else "change the cluster"]
    parts += [f"reboot {rebooting}"] * bool(rebooting)
    parts += [f"take {counted(len(plan.leavers), 'node')} out"] * bool(plan.leavers)
    return f"{', and '.join(parts).capitalize()}?"


def take_down(spec: ClusterSpec, options: ChangeOptions, bundle_file: Path | None = None) -> None:
    found = _look(spec, options.parallel, waits=True)
    plans = {host: plan_takedown(found, host) for host in found.hosts}
    site, changes, notes = None, [], [*found.obstacles]
    if found.obstacles and not options.force:
        raise RefusedError(f"{found.obstacles[0]}; --force goes on without saving the queue's database")
    if found.api:
        file = bundle_file or (Path(spec.kubernetes.bundle) if spec.kubernetes.bundle else None)
        site = _site(found, choose_bundle(spec, file), found.candidates, found.api.kubeconfig)
        changes = queue.plan_removal(spec, site)
    if found.leaders:
        changes.append("Delete the cluster with all its objects, its keys and its backups of etcd")
    if others := unlisted_members(found):
        notes.append(f"the spec does not list {others}, so they are left as they are")
    shown = _Shown(_planned_hosts(found, plans), PlannedCluster(spec.name, changes, notes=notes))
    shown.print(options.as_json)
    api = found.api
    if api and changes and not (options.force or Retrier(_JOB_GRACE_S).until(lambda: not api.job_nodes())):
        raise RefusedError("jobs are running, and nothing was changed; cancel them, or use --force")
    if not (shown.is_empty or options.yes):
        confirm(f"Take the cluster {spec.name} down?")
    try:
        if site:
            _remove_queue(spec, site, options.force)
        rollout = rollout_for(spec, options, None if found.is_own or not api else api.kubeconfig)
        outcomes = take_down_hosts(found, rollout, options.parallel)
    finally:
        _close(found)
    if found.is_own and not others and (found.leaders or not found.unread):
        kubeconfig.forget_cluster(spec)
        queue.forget(spec)
    if not report(outcomes, options.as_json):
        raise typer.Exit(1)


def _remove_queue(spec: ClusterSpec, site: Site, force: bool) -> None:
    try:
        queue.remove(spec, site, progress)
    except GpuyardError as error:
        if not force:
            raise GpuyardError(
                f"{error}; --force goes on, and leaves the queue's folder on its host"
            ) from error
        progress(f"going on, as --force says: {error}")
