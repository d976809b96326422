"""`gpuyard apply` and `gpuyard undo`."""

from functools import partial
from typing import Annotated

import typer

from gpuyard.cli.change_options import (
    ChangeOptions,
    ComputeHosts,
    Prune,
    Reinstall,
    Shrink,
    consents_for,
    with_change_options,
)
from gpuyard.cli.host_options import is_for_whole_cluster, load_spec
from gpuyard.cli.plan_status import always_json
from gpuyard.common.environment import SNAPSHOT_VARIABLE, pretend_source
from gpuyard.common.errors import RefusedError


@always_json
@with_change_options
def apply(
    options: ChangeOptions,
    shrink: Shrink = False,
    prune: Prune = False,
    reinstall: Reinstall = False,
    snapshots: ComputeHosts = None,
) -> None:
    """Show the plan, ask, and carry it out. Run it again after an interruption, and it goes on.

    Example: gpuyard apply cluster.toml --reboot
    """
    refuse_pretend_hardware()
    spec = load_spec(options.spec_file)
    consents = consents_for(spec.platform, shrink, prune, reinstall, snapshots)
    if spec.platform != "hosts":
        from gpuyard.cli.platform_changes import apply_plan
        from gpuyard.cli.platform_survey import Survey

        apply_plan(Survey(spec, options, snapshots), consents)
        return
    if is_for_whole_cluster(spec, bool(options.pools or options.hosts)):
        from gpuyard.cli.host_cluster import bring_up

        if options.kubeconfig:
            raise typer.BadParameter("--kubeconfig is not for a spec with a control plane, which has its own")
        bring_up(spec, options, None, reboots_new_hosts=False)
        return
    from gpuyard.cli.host_changes import change_hosts
    from gpuyard.hosts.plan.host import plan_host

    change_hosts(spec, options, lambda _, context: partial(plan_host, context=context))


@always_json
@with_change_options
def undo(
    options: ChangeOptions,
    everything: Annotated[
        bool, typer.Option("--all", help="Take back every apply, not just the latest settings.")
    ] = False,
) -> None:
    """Take back what `apply` did: restore the files, and say what has to stay.

    Example: gpuyard undo cluster.toml --host gpu03
    """
    refuse_pretend_hardware()
    spec = load_spec(options.spec_file)
    if spec.platform != "hosts":
        raise RefusedError(
            f"undo is for hosts; on {spec.platform}, change the spec, and apply it with --shrink or --prune"
        )
    from gpuyard.cli.host_changes import change_hosts
    from gpuyard.hosts.plan.undo import undo_planner

    change_hosts(spec, options, lambda facts, _: undo_planner(facts, everything))


def refuse_pretend_hardware() -> None:
    if pretend_source():
        raise RefusedError(
            f"only real hosts can be changed; unset {SNAPSHOT_VARIABLE}, or use `gpuyard plan`"
        )
