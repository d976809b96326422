"""`gpuyard plan`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import fleet
from gpuyard.cli.console import AsJson, print_json
from gpuyard.cli.plan_view import Planned, print_plans
from gpuyard.model.errors import GpuyardError, NotFoundError
from gpuyard.model.files import replace_file
from gpuyard.model.settings import pretend_source
from gpuyard.model.targets import Target

if TYPE_CHECKING:
    from gpuyard.remote.survey import Survey


def saved_snapshots(folder: Path) -> dict[str, Path]:
    """By the name of their host."""
    entries = (each for each in sorted(folder.iterdir()) if not each.name.startswith("."))
    return {re.sub(r"\.(tar(\.\w+)?|tgz|txt|xml|umockdev)$", "", each.name): each for each in entries}


def saved_survey(saved: dict[str, Path], target: Target) -> "Survey | GpuyardError":
    from gpuyard.remote.survey import load_survey

    if not (path := saved.get(target.file_name) or saved.get(target.name)):
        return NotFoundError(
            f"there is no snapshot {target.file_name}.tar.gz; save one with `gpuyard plan --save`"
        )
    try:
        return load_survey(str(path))
    except GpuyardError as error:
        return error


def plan(
    spec_file: fleet.SpecFile = fleet.DEFAULT_SPEC,
    snapshots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Plan from DIR/HOST.tar.gz, offline.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="DIR", help="Save each host's snapshot there.")] = None,
    pools: fleet.OnlyPools = None,
    hosts: fleet.OnlyHosts = None,
    parallel: fleet.Parallel = 32,
    as_json: AsJson = False,
) -> None:
    """Show what `apply` would change on each host, and why. Changes nothing.

    Example: gpuyard plan cluster.toml
    """
    pretend = pretend_source()
    if not snapshots and not pretend:
        fleet.patch_for_hosts()
    from gpuyard.hosts.facts import Facts
    from gpuyard.hosts.planning import plan_host
    from gpuyard.hosts.steps import Plan
    from gpuyard.remote.saving import snapshot_bytes
    from gpuyard.remote.survey import load_survey

    spec = fleet.load_spec(spec_file)
    members = fleet.chosen_hosts(spec, pools, hosts)
    targets = [target for target, _ in members]
    surveys: Iterable[Survey | GpuyardError]
    if snapshots:
        saved = saved_snapshots(snapshots)
        surveys = (saved_survey(saved, target) for target in targets)
    elif pretend:
        surveys = [load_survey(pretend)] * len(targets)
    else:
        configs = [context.pool.runtime.config for _, context in members]
        surveys = fleet.survey_all(fleet.connect(targets, spec.ssh), configs, parallel)
    plans = []
    for (target, context), survey in zip(members, surveys, strict=True):
        if isinstance(survey, GpuyardError):
            plans.append(Planned(target.name, context.name, Plan(refusals=[str(survey)])))
            continue
        plans.append(Planned(target.name, context.name, plan_host(Facts(survey), context)))
        if save:
            save.mkdir(parents=True, exist_ok=True)
            name = f"{target.file_name}.tar.gz"
            replace_file(save / name, snapshot_bytes(survey.tree, name, context.pool.runtime.config))
    if as_json:
        print_json({"hosts": [each.to_json() for each in plans]})
    else:
        print_plans(plans)
    if any(each.plan.refusals for each in plans):
        raise typer.Exit(1)
