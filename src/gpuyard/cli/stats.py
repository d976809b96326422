"""`gpuyard stats`."""

import re
import sys
import time
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table
from gpuyard.cli.plots import sparkline
from gpuyard.client.http import query
from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.common.units import MIB, format_duration, format_energy, format_size

_REFRESH_S = 2
_CLEAR = "\x1b[H\x1b[2J"


def stats(
    job: Annotated[str, typer.Argument(metavar="ID[.TASK]", help="The job's id, and the task of an array.")],
    attempt: Annotated[
        int | None,
        typer.Option("--run", min=1, max=10**9, metavar="N", help="Which run.", show_default="the latest"),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Show it anew until the run ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a job does or did with its GPUs, CPU and memory, and what it could ask for instead.

    Example: gpuyard stats 7
    """
    if not (found := re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", job)):
        raise typer.BadParameter("give a job's id, such as 7, or a task, such as 7.3", param_hint="ID")
    if follow and as_json:
        raise typer.BadParameter("give either --follow or --json")
    client, task = connect(), found[2] and int(found[2])
    while True:
        view = client.request("GET", f"/v1/jobs/{found[1]}/stats{query(task=task, attempt=attempt)}")
        if as_json:
            print_json(view)
            return
        print(_CLEAR if follow and sys.stdout.isatty() else "", end="")
        _print_stats(view)
        if not follow or view["ended_at"] or view["job_ended_at"]:
            return
        print(flush=True)
        task = view["task"]
        time.sleep(_REFRESH_S)


def _print_stats(view: Json) -> None:
    label = view["id"] if view["task"] is None else f"{view['id']}.{view['task']}"
    title = printable(f"Job {label} ({view['name']})")
    if not view["attempt"]:
        print(f"{title} {'never ran' if view['job_ended_at'] else 'has not started'}.")
        return
    run = f", in run {view['attempt']} of {view['attempts']}" if view["attempts"] > 1 else ""
    print(f"{title} {'ran' if view['ended_at'] else 'has run'} for {format_duration(view['ran_s'])}{run}.\n")
    if view["gpus"]:
        _print_gpus(view)
        print()
    _print_hosts(view)
    advice = ["So far:", *view["advice"]] if view["advice"] and not view["ended_at"] else view["advice"]
    notes = [*advice, *([f"Warning: {view['warning']}."] if view["warning"] else [])]
    if any(gpu["mean_busy_percent"] is None for gpu in view["gpus"]):
        notes.append("A dash means no reading: the run was too short for a sample, or the GPU gave none.")
    if notes:
        print("", *map(printable, notes), sep="\n")


def _print_gpus(view: Json) -> None:
    has_hosts = len({gpu["node"] for gpu in view["gpus"]}) > 1
    rows = (
        (
            *([gpu["node"]] if has_hosts else []),
            gpu["address"],
            " ".join(filter(None, (gpu["share"] < 1 and f"{gpu['share']:g} x", gpu["model"], gpu["mig"]))),
            _figure(gpu["mean_busy_percent"], "{:.0f}%"),
            _memory(gpu["peak_memory_mib"], gpu["memory_mib"] and gpu["memory_mib"] * gpu["share"]),
            _figure(gpu["mean_power_w"], "{:.0f} W"),
            format_energy(gpu["energy_wh"]),
            _plot(gpu, "busy_percent", view["ran_s"], 100),
        )
        for gpu in view["gpus"]
    )
    header = ("GPU", "MODEL", "BUSY", "PEAK MEMORY", "POWER", "ENERGY", "BUSY OVER TIME")
    print_table(("NODE", *header) if has_hosts else header, rows)


def _print_hosts(view: Json) -> None:
    cores = _figure(view["mean_cpu_cores"], "{:.1f}")
    row = (
        cores and f"{cores} of {view['slots']}",
        None if view["cpu_seconds"] is None else format_duration(view["cpu_seconds"]),
        _memory(view["peak_memory_mib"]),
        _plot(view["hosts"][0], "cpu_cores", view["ran_s"], view["slots"])
        if len(view["hosts"]) == 1
        else None,
    )
    print_table(("CPU SLOTS USED", "CPU TIME", "PEAK MEMORY", "CPU OVER TIME"), [row])


def _plot(holder: Json, name: str, ran_s: float, top: float) -> str | None:
    curve = (holder["curves"] or {}).get(name)
    return sparkline(curve["values"], ran_s / curve["step_s"], top) if curve and curve["values"] else None


def _figure(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _memory(used_mib: float | None, of_mib: float | None = None) -> str | None:
    if used_mib is None:
        return None
    return " of ".join(format_size(mib * MIB) for mib in (used_mib, *([of_mib] if of_mib else [])))
