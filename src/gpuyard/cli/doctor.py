"""`gpuyard doctor` and `gpuyard verify`."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.cli.drivers import KnownGood
from gpuyard.cli.host_options import OneHost, SshFrom, known_good_file, load_spec, survey_one_host
from gpuyard.common.errors import RefusedError
from gpuyard.common.text import printable

if TYPE_CHECKING:
    from gpuyard.health.speeds import Speed
    from gpuyard.hosts.doctor.chain import Link

_BURN_IN_S = 300
_AFTER_THE_LOAD_S = 3600


def doctor(
    source: Annotated[
        str | None, typer.Argument(help="A snapshot, or a saved kernel log.", show_default="this machine")
    ] = None,
    host: OneHost = None,
    spec_file: SshFrom = None,
    use: Annotated[
        Literal["containers", "passthrough", "vgpu"] | None,
        typer.Option(help="What the host is for.", show_default="what it looks set up for"),
    ] = None,
    kubeconfig: Annotated[Path | None, typer.Option(metavar="F", help="Check the host's node too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Walk from the PCI card to the node, and name the first broken link with its fix. Changes nothing.

    Example: sudo gpuyard doctor
    """
    from gpuyard.formation.kubeconfig import cluster_kubeconfig
    from gpuyard.hosts.doctor.chain import examine, examine_log, guess_use
    from gpuyard.hosts.survey.facts import Facts
    from gpuyard.kube.drain import Nodes

    if source and not host and (log := _kernel_log(source)) is not None:
        _report(examine_log(log), None, as_json)
        return
    spec = load_spec(spec_file) if spec_file else None
    survey, _ = survey_one_host(host, spec, source)
    facts = Facts(survey)
    cluster = kubeconfig or (spec and cluster_kubeconfig(spec))
    node = Nodes(cluster).find(facts.node_names, facts.boot_id) if cluster and facts.is_live else None
    use = use or guess_use(facts)
    _report(examine(facts, use, node, has_cluster=bool(cluster and facts.is_live)), use, as_json)


def _kernel_log(source: str) -> str | None:
    from gpuyard.hardware.snapshot.archive import is_archive
    from gpuyard.hardware.snapshot.tree import MAX_FILE_BYTES, decode, oversized
    from gpuyard.hosts.doctor.kernel_log import is_kernel_log

    if source == "-":
        data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    elif os.path.isfile(source):
        with open(source, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    else:
        return None
    if not is_archive(data) and is_kernel_log(text := decode(data)):
        if len(data) > MAX_FILE_BYTES:
            raise oversized(source)
        return text
    if source == "-":
        raise RefusedError("standard input holds no kernel log; pipe in `dmesg`, or name a snapshot file")
    return None


def _report(links: list["Link"], use: str | None, as_json: bool) -> None:
    first = next((link for link in links if link.state == "broken"), None)
    if as_json:
        rows = [
            {"name": link.name, "state": link.state, "findings": list(map(asdict, link.findings))}
            for link in links
        ]
        print_json({"use": use, "first_broken": first and first.name, "links": rows})
    else:
        print_table(
            ["LINK", "STATE", "FINDING"],
            ([link.name, each.state, each.text] for link in links for each in link.findings),
        )
        fixes = [
            f"{link.name}: {each.fix}" for link in links for each in link.findings if each.state == "warning"
        ]
        if first:
            lines = [
                f"The first broken link is {first.name}: {first.findings[0].text}.",
                f"Fix: {first.findings[0].fix}.",
            ]
        else:
            unread = sum(link.state == "unknown" for link in links)
            caveat = f"; {unread} could not be checked" if unread else ""
            lines = [
                f"No broken link was found{caveat}.",
                *dict.fromkeys(fixes),
            ]
        print("", *map(printable, lines), sep="\n")
    if first:
        raise typer.Exit(1)


def verify(
    host: OneHost = None,
    spec_file: SshFrom = None,
    known_good: KnownGood = None,
    burns_in: Annotated[
        bool,
        typer.Option(
            "--burn-in",
            help="Load all GPUs, test their memory, and name slow cards and links. For idle hosts.",
        ),
    ] = False,
    seconds: Annotated[
        int | None,
        typer.Option(
            min=1, max=86400, metavar="S", help="How long --burn-in loads them.", show_default="300"
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a small kernel on each GPU, check its result, and record what passed as known good.

    Example: gpuyard verify --host gpu01
    """
    from gpuyard.hosts.apply.verify import Result, burn_in, known_good_records, verify_gpus
    from gpuyard.hosts.survey.facts import Facts
    from gpuyard.solvers.known_good import add_records

    if seconds and not burns_in:
        raise typer.BadParameter("--seconds is for --burn-in; add that")
    spec = load_spec(spec_file) if spec_file else None
    survey, shell = survey_one_host(host, spec)
    facts = Facts(survey)
    if not facts.gpus:
        raise RefusedError("there is no GPU to run a kernel on; see `gpuyard scan`")
    python, speeds = "python3" if host else sys.executable, list["Speed"]()
    if shell and burns_in:
        seconds = seconds or _BURN_IN_S
        if host:
            shell = partial(cast(Callable[..., str], shell), timeout_s=seconds + _AFTER_THE_LOAD_S)
        results, speeds = burn_in(shell, facts, python, seconds, say)
    elif shell:
        results = verify_gpus(shell, facts, python)
    else:
        results = [Result(gpu, None, "not run", "the hardware is simulated") for gpu in facts.gpus]
    rows = [
        {
            "address": each.gpu.id,
            "model": each.gpu.label,
            "mig_device": each.mig_device,
            "result": each.verdict,
            "detail": each.detail,
        }
        for each in results
    ]
    if as_json:
        print_json({"gpus": rows} | ({"speeds": [each.to_json() for each in speeds]} if burns_in else {}))
    else:
        print_table([key.upper().replace("_", " ") for key in rows[0]], (list(row.values()) for row in rows))
        _print_speeds(speeds)
    if records := known_good_records(facts, results):
        path = known_good or known_good_file(spec)
        add_records(path, records)
        say(f"recorded as known good in {path}")
    if any(each.verdict != "passed" for each in results) or any(each.is_slow for each in speeds):
        raise typer.Exit(1)


def _print_speeds(speeds: list["Speed"]) -> None:
    if not speeds:
        return
    print()
    print_table(
        ("TEST", "OF", "SPEED", "ITS LIKE"),
        (
            (
                each.test,
                " ".join(each.devices),
                f"{each.value:,.1f} {each.unit}",
                each.usual and f"{each.usual:,.1f}",
            )
            for each in sorted(speeds, key=lambda each: each.test)
        ),
    )
    slow = [printable(f"T{str(each)[1:]}.") for each in speeds if each.is_slow]
    is_compared = any(each.usual for each in speeds)
    verdict = (
        "Nothing is slower than its like." if is_compared else "No two are alike, so nothing was compared."
    )
    print("", *(slow or [verdict]), sep="\n")
