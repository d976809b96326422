"""`gpuyard gpu`: the health of this machine's GPUs, taking one out of service, and repairing it."""

import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.common.environment import pretend_source
from gpuyard.common.errors import RefusedError
from gpuyard.common.text import printable

app = typer.Typer(
    help="See GPUs' health, take one out of service, or repair it.\n\nExample: gpuyard gpu status",
    no_args_is_help=True,
)

GpuName = Annotated[
    str, typer.Argument(metavar="GPU", help="Its PCI address or UUID, or its number in `gpuyard scan`.")
]


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show each GPU's load, job, faults and next repair. The exit status is 1 if any is out of service.

    Example: gpuyard gpu status
    """
    from gpuyard.cli.gpu_holders import describe_holders, find_holders
    from gpuyard.hardware.source import scan
    from gpuyard.health.commands import health_report
    from gpuyard.health.monitor import HealthMonitor
    from gpuyard.repair.commands import advise

    with closing(HealthMonitor(pretend_source(), scan(pretend_source()))) as monitor:
        report, advice = health_report(monitor), advise(monitor)
    holders = find_holders(report)
    if as_json:
        repairs = {address: asdict(each) for address, each in advice.items()}
        gpus = [
            each.to_json() | holders[each.address] | {"repair": repairs.get(each.address)} for each in report
        ]
        print_json({"version": 1, "gpus": gpus})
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
        if advice:
            print("", *(printable(each.text) for each in advice.values()), sep="\n")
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
    """Put a GPU back in service, and forget its Xids and its repairs.

    Example: gpuyard gpu enable 0000:3b:00.0
    """
    from gpuyard.health import commands

    say(commands.enable(pretend_source(), gpu, force))


@app.command()
def repair(
    gpu: GpuName,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="If it takes a reboot, do that without asking.")
    ] = False,
) -> None:
    """Run once the repair that `gpu status` shows, and test the GPU. It returns to service if it passes.

    Example: sudo gpuyard gpu repair 0000:3b:00.0
    """
    from gpuyard.repair.commands import repair_once

    def confirm_reboot() -> None:
        warning = "this takes a reboot, which ends all that runs on the host"
        if not yes and not (sys.stdin.isatty() and typer.confirm(f"T{warning[1:]}. Reboot now?", err=True)):
            raise RefusedError(
                f"{warning}; add --yes, or let `gpuyard drain NODE --reboot` wait until it is empty"
            )

    say(repair_once(pretend_source(), gpu, say, confirm_reboot))


@app.command()
def report(
    gpu: GpuName,
    out: Annotated[
        Path | None,
        typer.Option(metavar="F", help="The new archive.", show_default="gpu-ADDRESS-TIME.tar.gz"),
    ] = None,
) -> None:
    """Gather what a vendor asks for before it replaces a GPU, and print the archive's name.

    Example: sudo gpuyard gpu report 0000:3b:00.0
    """
    from gpuyard.repair.vendor_report import write_report

    path, missing = write_report(pretend_source(), gpu, out)
    for each in missing:
        say(f"the archive lacks {each}")
    print(printable(str(path)))
