"""`plan`, `apply` and `up` for a cluster on hosts: show the plan, ask, carry it out, and report."""

import sys
from collections.abc import Callable
from pathlib import Path

import typer

from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.cluster_site import NOT_YET, site_for
from gpuyard.cli.cluster_view import ShownPlan, planned_hosts
from gpuyard.cli.console import print_json
from gpuyard.cli.host_changes import report, rollout_for
from gpuyard.cli.host_options import chosen_hosts, confirm, progress
from gpuyard.cli.plan_view import PlannedCluster
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import counted
from gpuyard.deploy import queue
from gpuyard.formation import kubeconfig
from gpuyard.formation.cluster_plan import ClusterPlan, plan_cluster
from gpuyard.formation.forming import Forming
from gpuyard.formation.situation import Situation, look
from gpuyard.spec.schema import ClusterSpec


def _present_kubeconfig(found: Situation) -> Path:
    if not found.api:
        return NOT_YET
    path = kubeconfig.kubeconfig_path(found.spec)
    return (
        path if found.access and found.access.text == kubeconfig.stored_text(path) else found.api.kubeconfig
    )


def _shown(plan: ClusterPlan) -> ShownPlan:
    found, changes, refusals = plan.found, [*plan.changes()], [*plan.refusals]
    if not plan.is_blocked:
        site = site_for(found, plan.bundle, plan.nodes, _present_kubeconfig(found))
        try:
            changes += queue.plan(found.spec, site)
        except GpuyardError as error:
            refusals.append(str(error))
        finally:
            found.close()
    return ShownPlan(planned_hosts(found, plan.previews), PlannedCluster(found.spec.name, changes, refusals))


def show_cluster_plan(spec: ClusterSpec, parallel: int, as_json: bool) -> bool:
    """Print the plan, and return whether it changes anything."""
    shown = _shown(
        plan_cluster(
            look(spec, chosen_hosts(spec, None, None), parallel, waits=False), None, parallel, waits=False
        )
    )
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
    found = look(spec, chosen_hosts(spec, None, None), options.parallel, waits=True)
    plan = plan_cluster(found, bundle_file, options.parallel, waits=True)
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
            installed = queue.install(spec, site_for(found, plan.bundle, forming.nodes(), path), progress)
            forming.wait_for_dns()
            result["queue"], lines = installed.url, [f"The kubeconfig is {path}.", *installed.lines]
    except GpuyardError as error:
        report(forming.outcomes, options.as_json, result | {"error": str(error)})
        raise
    finally:
        found.close()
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
