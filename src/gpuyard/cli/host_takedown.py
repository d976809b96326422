"""`gpuyard down` for a cluster on hosts."""

from pathlib import Path

import typer

from gpuyard.bundle.choose import choose_bundle
from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.cluster_site import site_for
from gpuyard.cli.cluster_view import ShownPlan, planned_hosts
from gpuyard.cli.host_changes import report, rollout_for
from gpuyard.cli.host_options import chosen_hosts, confirm, progress
from gpuyard.cli.plan_view import PlannedCluster
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.retry import Retrier
from gpuyard.deploy import queue
from gpuyard.deploy.site import Site
from gpuyard.formation import kubeconfig
from gpuyard.formation.situation import look
from gpuyard.formation.takedown import (
    check_takedown,
    ends_cluster,
    plan_takedown,
    take_down_hosts,
    unlisted_members,
)
from gpuyard.spec.schema import ClusterSpec

# The queue deletes a pod a moment after its task has ended.
_JOB_GRACE_S = 10


def take_down(spec: ClusterSpec, options: ChangeOptions, bundle_file: Path | None = None) -> None:
    found = look(spec, chosen_hosts(spec, None, None), options.parallel, waits=True)
    plans = {host: plan_takedown(found, host) for host in found.hosts}
    site, changes, others = None, [], unlisted_members(found)
    notes = [
        *found.obstacles,
        *([f"the spec does not list {others}, which stay as they are"] if others else []),
    ]
    if not options.force:
        check_takedown(found)
    if found.api:
        file = bundle_file or (Path(spec.kubernetes.bundle) if spec.kubernetes.bundle else None)
        site = site_for(found, choose_bundle(spec, file), found.candidates, found.api.kubeconfig)
        changes = queue.plan_removal(spec, site)
    if ends_cluster(found):
        changes.append("Delete the cluster with all its objects, its keys and its backups of etcd")
    shown = ShownPlan(planned_hosts(found, plans), PlannedCluster(spec.name, changes, notes=notes))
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
        found.close()
    may_go_on = others or found.unread or any(plan.refusals for plan in plans.values())
    if found.is_own and (ends_cluster(found) or not may_go_on):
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
