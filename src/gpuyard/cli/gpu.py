"""`gpuyard gpu`: the health of this machine's GPUs, and taking one out of service."""

from typing import Annotated

import typer

from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.common.environment import pretend_source

app = typer.Typer(
    help="See GPUs' health, and take one out of service.\n\nExample: gpuyard gpu status", no_args_is_help=True
)

GpuName = Annotated[
    str, typer.Argument(metavar="GPU", help="Its PCI address or UUID, or its number in `gpuyard scan`.")
]


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show each GPU's load, job and faults. The exit status is 1 if any has a fault or is disabled.

    Example: gpuyard gpu status
    """
    from gpuyard.cli.gpu_holders import describe_holders, find_holders
    from gpuyard.health.commands import health_report

    report = health_report(pretend_source())
    holders = find_holders(report)
    if as_json:
        print_json({"version": 1, "gpus": [each.to_json() | holders[each.address] for each in report]})
    else:
        rows = (
            (
                *(each.address, each.model, _figure(each.load.busy_percent, "%")),
                *(_figure(each.load.memory_used_mib, " MiB"), _figure(each.load.temperature_c, " C")),
                describe_holders(holders[each.address]),
                "; also, ".join(fault.text for fault in each.faults) or "no fault",
            )
            for each in report
        )
        print_table(("ADDRESS", "MODEL", "BUSY", "MEMORY USED", "TEMPERATURE", "JOB", "HEALTH"), rows)
    if any(each.faults for each in report):
        raise typer.Exit(1)


def _figure(value: float | None, unit: str) -> str | None:
    return None if value is None else f"{value:.0f}{unit}"


@app.command()
def disable(
    gpu: GpuName,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why, for whoever looks next.")
    ] = "no reason was given",
) -> None:
    """Give a GPU no new pods or jobs, also after a reboot. Those that run on it go on.

    Example: gpuyard gpu disable 0000:3b:00.0 --reason "fan rattles, ticket 4711"
    """
    from gpuyard.health import commands

    say(commands.disable(pretend_source(), gpu, reason))


@app.command()
def enable(
    gpu: GpuName,
    force: Annotated[
        bool, typer.Option("--force", help="Also overrule the faults that its driver reports now.")
    ] = False,
) -> None:
    """Put a GPU back in service, and forget its Xids.

    Example: gpuyard gpu enable 0000:3b:00.0
    """
    from gpuyard.health import commands

    say(commands.enable(pretend_source(), gpu, force))
