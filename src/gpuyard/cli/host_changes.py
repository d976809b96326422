"""`gpuyard apply` and `gpuyard undo` on hosts: show the plans, ask, roll them out, and report."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import typer

from gpuyard.cli.change_options import ChangeOptions
from gpuyard.cli.console import print_json
from gpuyard.cli.host_options import chosen_hosts, confirm, known_good_file, progress
from gpuyard.cli.plan_view import PlannedHost, print_plans
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import counted, printable, redacted, tally
from gpuyard.formation.kubeconfig import cluster_kubeconfig
from gpuyard.hosts.apply.host_run import HostRun, Outcome, Rollout
from gpuyard.hosts.apply.maintenance import DrainOptions
from gpuyard.hosts.apply.rollout import canaries, roll_out
from gpuyard.hosts.plan.context import PoolContext
from gpuyard.hosts.plan.steps import HostPlan, Planner
from gpuyard.hosts.survey.collect import connect, survey_hosts
from gpuyard.hosts.survey.facts import Facts
from gpuyard.kube.drain import Nodes
from gpuyard.spec.schema import ClusterSpec


def rollout_for(spec: ClusterSpec, options: ChangeOptions, kubeconfig: Path | None) -> Rollout:
    nodes = Nodes(kubeconfig) if kubeconfig else None
    drain_options = DrainOptions(options.force, options.wait, options.boot_wait, nodes)
    return Rollout(options.reboot, options.at_once, drain_options, known_good_file(spec), progress)


def change_hosts(
    spec: ClusterSpec, options: ChangeOptions, planner_for: Callable[[Facts, PoolContext], Planner]
) -> None:
    members = chosen_hosts(spec, options.pools, options.hosts)
    rollout = rollout_for(spec, options, options.kubeconfig or cluster_kubeconfig(spec))
    configs = {connect(target, spec.ssh): context.pool.runtime.config for target, context in members}
    surveys = survey_hosts(configs, options.parallel)

    leaders = [target.name for target in spec.control_plane()]
    runs, plans, outcomes = [], [], {}
    for transport, (target, context), survey in zip(configs, members, surveys, strict=True):
        if isinstance(survey, GpuyardError):
            outcomes[target.name] = Outcome("failed", str(survey))
            plans.append(PlannedHost(target.name, context.name, HostPlan(refusals=[str(survey)])))
        else:
            facts = Facts(survey)
            runs.append(HostRun(transport, context, planner_for(facts, context), facts, rollout))
            plans.append(PlannedHost(target.name, context.name, runs[-1].plan))
    with redirect_stdout(sys.stderr if options.as_json else sys.stdout):
        print_plans(plans)
        for pool, canary in canaries(runs, leaders).items():
            print(printable(f"In the pool {pool}, the new driver goes to {canary.name} first."), flush=True)
    if (changing := sum(not run.plan.is_empty for run in runs)) and not options.yes:
        confirm(f"Change {counted(changing, 'host')}{', with reboots' if options.reboot else ''}?")

    def on_end(run: HostRun, outcome: Outcome) -> None:
        outcomes[run.name] = outcome
        if not run.plan.is_empty or outcome.state != "unchanged":
            progress(f"{run.name}: {outcome.state} ({len(outcomes)} of {len(members)} hosts done)")

    roll_out(runs, options.parallel, on_end, leaders)
    if not report({target.name: outcomes[target.name] for target, _ in members}, options.as_json):
        raise typer.Exit(1)


def report(outcomes: dict[str, Outcome], as_json: bool, more: Mapping[str, str | None] | None = None) -> bool:
    """Print how each host ended, and return whether all succeeded. `more` goes into the JSON."""
    if as_json:
        rows = (
            {"host": name, **asdict(each), "detail": each.detail and redacted(each.detail)}
            for name, each in outcomes.items()
        )
        print_json(
            {"hosts": list(rows), **{key: text and redacted(text) for key, text in (more or {}).items()}}
        )
    else:
        for name, outcome in outcomes.items():
            if outcome.detail:
                first, *rest = redacted(outcome.detail).split("\n")
                for line in (f"{name} {outcome.state}: {first}", *(f"    {each}" for each in rest)):
                    print(printable(line))
        summary = tally(outcome.state for outcome in outcomes.values())
        print(f"{counted(len(outcomes), 'host')}: {summary or 'nothing to do'}.")
    return all(outcome.has_succeeded for outcome in outcomes.values())
