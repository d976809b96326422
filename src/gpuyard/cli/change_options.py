"""The options that `gpuyard apply` and `gpuyard undo` share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuyard.cli.console import AsJson
from gpuyard.cli.host_options import DEFAULT_SPEC, OnlyHosts, OnlyPools, Parallel, SpecFile

if TYPE_CHECKING:
    from gpuyard.platforms.interface import Consent

Shrink = Annotated[bool, typer.Option("--shrink", help="On a platform, take machines out of pools.")]
Prune = Annotated[
    bool, typer.Option("--prune", help="On a platform, delete pools that the spec no longer has.")
]
Reinstall = Annotated[
    bool, typer.Option("--reinstall", help="On a platform, wipe machines that exist, or downgrade a chart.")
]
ComputeHosts = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="On OpenStack, read the compute hosts from DIR/HOST.tar.gz."),
]


@dataclass(frozen=True)
class ChangeOptions:
    spec_file: SpecFile = DEFAULT_SPEC
    pools: OnlyPools = None
    hosts: OnlyHosts = None
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask.")] = False
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot the hosts that need it.")] = False
    at_once: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many machines may be rebooted or deleted at once.")
    ] = 2
    force: Annotated[
        bool,
        typer.Option("--force", help="Don't wait for batch jobs or VMs; evict pods that have no controller."),
    ] = False
    wait: Annotated[
        float,
        typer.Option(
            min=0, metavar="S", help="How long to wait for pods and batch jobs to end, or for a platform."
        ),
    ] = 3600
    boot_wait: Annotated[
        float, typer.Option(min=1, metavar="S", help="How long to wait for a host to come back.")
    ] = 1200
    kubeconfig: Annotated[
        Path | None,
        typer.Option(metavar="F", help="The cluster in which to drain machines, or to install TKGI's chart."),
    ] = None
    parallel: Parallel = 32
    as_json: AsJson = False


def consents_for(
    platform: str, shrink: bool, prune: bool, reinstall: bool, snapshots: Path | None
) -> list["Consent"]:
    """List the flags that were given. On hosts, refuse them and `--snapshots`."""
    flags: dict[Consent, bool] = {"shrink": shrink, "prune": prune, "reinstall": reinstall}
    consents = [flag for flag in flags if flags[flag]]
    if platform == "hosts" and (consents or snapshots):
        raise typer.BadParameter(f'--{next(iter(consents), "snapshots")} is not for platform = "hosts"')
    return consents


def with_change_options(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Give a command these options in place of its first parameter. Typer has no way to share options."""
    shared = {name: each for name, each in signature(ChangeOptions).parameters.items() if name not in without}
    _, *own = signature(command).parameters.values()

    @wraps(command)
    def whole(**given: Any) -> None:
        command(ChangeOptions(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*shared.values(), *own]
    whole.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    whole.__annotations__ = {each.name: each.annotation for each in parameters}
    return whole
