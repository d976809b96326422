"""`gpuyard plan`."""

from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.console import AsJson, print_json
from gpuyard.cli.host_options import (
    DEFAULT_SPEC,
    OnlyHosts,
    OnlyPools,
    Parallel,
    Snapshots,
    SpecFile,
    chosen_hosts,
    is_for_whole_cluster,
    load_spec,
)
from gpuyard.cli.plan_status import DRIFT_STATUS, ExitCode, always_json
from gpuyard.common.environment import pretend_source
from gpuyard.common.errors import GpuyardError, RefusedError

_PLATFORM_WAIT_S = 120


@always_json
def plan(
    spec_file: SpecFile = DEFAULT_SPEC,
    snapshots: Snapshots = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save each host's snapshot there.")] = None,
    pools: OnlyPools = None,
    hosts: OnlyHosts = None,
    parallel: Parallel = 32,
    exit_code: ExitCode = False,
    as_json: AsJson = False,
) -> None:
    """Show what `apply` would change on each host or on the platform, and why. Changes nothing.

    Example: gpuyard plan cluster.toml
    """
    spec = load_spec(spec_file)
    if spec.platform != "hosts":
        if save:
            raise RefusedError('--save is for platform = "hosts"; `gpuyard snapshot` saves a host')
        from gpuyard.cli.platform_changes import show_plan
        from gpuyard.cli.platform_survey import Survey

        options = ChangeOptions(
            pools=pools, hosts=hosts, wait=_PLATFORM_WAIT_S, parallel=parallel, as_json=as_json
        )
        if show_plan(Survey(spec, options, snapshots)) and exit_code:
            raise typer.Exit(DRIFT_STATUS)
        return
    if is_for_whole_cluster(spec, bool(pools or hosts or snapshots or save or pretend_source())):
        from gpuyard.cli.host_cluster import show_cluster_plan

        if show_cluster_plan(spec, parallel, as_json) and exit_code:
            raise typer.Exit(DRIFT_STATUS)
        return
    from gpuyard.cli.plan_view import PlannedHost, print_plans
    from gpuyard.hosts.plan.host import plan_host
    from gpuyard.hosts.plan.steps import HostPlan
    from gpuyard.hosts.survey.collect import collect_surveys
    from gpuyard.hosts.survey.facts import Facts
    from gpuyard.hosts.survey.saving import save_snapshot

    members = chosen_hosts(spec, pools, hosts)
    configs = {target: context.pool.runtime.config for target, context in members}
    surveys = collect_surveys(configs, spec.ssh, snapshots, parallel)
    plans = []
    for (target, context), survey in zip(members, surveys, strict=True):
        if isinstance(survey, GpuyardError):
            plans.append(PlannedHost(target.name, context.name, HostPlan(refusals=[str(survey)])))
            continue
        plans.append(PlannedHost(target.name, context.name, plan_host(Facts(survey), context)))
        if save:
            save.mkdir(parents=True, exist_ok=True)
            save_snapshot(survey.tree, save / f"{target.file_name}.tar.gz", context.pool.runtime.config)
    if as_json:
        print_json({"hosts": [each.to_json() for each in plans]})
    else:
        print_plans(plans)
    if any(each.plan.refusals for each in plans):
        raise typer.Exit(1)
    if exit_code and not all(each.plan.is_empty for each in plans):
        raise typer.Exit(DRIFT_STATUS)
