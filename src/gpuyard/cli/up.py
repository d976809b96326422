"""`gpuyard up` and `gpuyard down`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.apply import refuse_pretend_hardware
from gpuyard.cli.change_options import (
    ChangeOptions,
    ComputeHosts,
    Prune,
    Reinstall,
    Shrink,
    consents_for,
    with_change_options,
)
from gpuyard.cli.host_options import load_spec
from gpuyard.cli.plan_status import always_json
from gpuyard.cli.spec import SshConfig

_BundleFile = Annotated[
    Path | None,
    typer.Option(
        "--bundle", metavar="F", help="Take everything from this file, which `gpuyard bundle` makes."
    ),
]
_WHOLE_CLUSTER = ("pools", "hosts", "kubeconfig")


@always_json
@partial(with_change_options, without=("spec_file", *_WHOLE_CLUSTER))
def up(
    options: ChangeOptions,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SPEC | HOST...]",
            help="A spec, or hosts such as admin@gpu[01-16].",
            show_default="cluster.toml",
        ),
    ] = None,
    bundle: _BundleFile = None,
    ssh_config: SshConfig = None,
    shrink: Shrink = False,
    prune: Prune = False,
    reinstall: Reinstall = False,
    snapshots: ComputeHosts = None,
) -> None:
    """Make hosts a cluster that takes jobs: prepare them, form Kubernetes, start the queue, and log in to it.

    On a platform, it first makes the network and the machines.
    It shows the plan and asks once. Run it again to go on after an interruption, or after changing the spec.

    Example: gpuyard up 'admin@gpu[01-16]'
    """
    from gpuyard.cli.up_spec import completed_spec, spec_for

    refuse_pretend_hardware()
    options = replace(options, spec_file=spec_for(words or [], ssh_config, bundle))
    spec = load_spec(options.spec_file)
    consents = consents_for(spec.platform, shrink, prune, reinstall, snapshots)
    if spec.platform != "hosts":
        from gpuyard.cli.platform_changes import apply_plan
        from gpuyard.cli.platform_survey import Survey

        apply_plan(Survey(spec, options, snapshots, bundle, is_whole_cluster=True), consents)
        return
    from gpuyard.cli.host_cluster import bring_up

    spec, save = completed_spec(options.spec_file, spec, bundle)
    bring_up(spec, options, bundle, once_agreed=save)


@always_json
@partial(with_change_options, without=(*_WHOLE_CLUSTER, "reboot", "boot_wait"))
def down(options: ChangeOptions, bundle: _BundleFile = None) -> None:
    """Take down the cluster that `up` made. Hosts keep their drivers, and a platform's machines are deleted.

    Example: gpuyard down cluster.toml
    """
    refuse_pretend_hardware()
    spec = load_spec(options.spec_file)
    if spec.platform != "hosts":
        from gpuyard.cli.platform_down import take_down_platform
        from gpuyard.cli.platform_survey import Survey

        take_down_platform(Survey(spec, options, None, bundle, is_whole_cluster=True))
        return
    from gpuyard.cli.host_takedown import take_down

    take_down(spec, options, bundle)
