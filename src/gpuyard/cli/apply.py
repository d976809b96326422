"""`gpuyard apply` and `gpuyard undo`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.change_options import ChangeOptions, with_change_options
from gpuyard.cli.host_options import is_for_whole_cluster, load_spec
from gpuyard.cli.plan_status import always_json
from gpuyard.cli.platform_changes import Scope, apply_plan
from gpuyard.common.environment import SNAPSHOT_VARIABLE, pretend_source
from gpuyard.common.errors import RefusedError

if TYPE_CHECKING:
    from gpuyard.platforms.interface import Consent


@always_json
@with_change_options
def apply(
    options: ChangeOptions,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="On a platform, take machines out of pools.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="On a platform, delete pools that the spec no longer has.")
    ] = False,
    reinstall: Annotated[
        bool,
        typer.Option("--reinstall", help="On a platform, wipe machines that exist, or downgrade a chart."),
    ] = False,
    snapshots: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="On OpenStack, read the compute hosts from DIR/HOST.tar.gz."),
    ] = None,
) -> None:
    """Show the plan, ask, and carry it out. Run it again after an interruption, and it goes on.

    Example: gpuyard apply cluster.toml --reboot
    """
    refuse_pretend_hardware()
    spec = load_spec(options.spec_file)
    flags: dict[Consent, bool] = {"shrink": shrink, "prune": prune, "reinstall": reinstall}
    consents = [flag for flag in flags if flags[flag]]
    if spec.platform != "hosts":
        scope = Scope(
            options.pools,
            options.hosts,
            snapshots,
            options.parallel,
            options.kubeconfig,
            options.wait,
            options.at_once,
            options.force,
        )
        apply_plan(spec, scope, consents, options.yes, options.as_json)
        return
    if consents or snapshots:
        raise typer.BadParameter(f'--{next(iter(consents), "snapshots")} is not for platform = "hosts"')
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
