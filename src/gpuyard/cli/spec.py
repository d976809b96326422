"""`gpuyard init`, `check` and `schema`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.console import AsJson, print_json, say
from gpuyard.cli.host_options import DEFAULT_SPEC, SpecFile, check_spec, problem_line
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.files import replace_file
from gpuyard.common.host_names import LOCAL, Target, parse_target, parse_targets
from gpuyard.common.text import counted, redacted

if TYPE_CHECKING:
    from gpuyard.hardware.inventory import Inventory
    from gpuyard.spec.schema import ClusterSpec, Ssh

SshConfig = Annotated[Path | None, typer.Option(metavar="F", help="In place of ~/.ssh/config.")]


def init(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="HOST", help="Such as admin@gpu[01-16].", show_default="this machine"),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="F", help="The file to write, or - for stdout.")
    ] = DEFAULT_SPEC,
    snapshots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read saved snapshots, named for their hosts.")
    ] = None,
    ssh_config: SshConfig = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Scan hosts and write a commented spec, with a pool for each kind of host.

    Example: gpuyard init 'admin@gpu[01-16]'
    """
    from gpuyard.hosts.survey.collect import saved_snapshots

    if str(out) != "-" and os.path.lexists(out) and not force:
        raise RefusedError(f"{out} exists; choose another name with --out, or add --force")
    saved = saved_snapshots(snapshots) if snapshots else None
    targets = named_targets(hosts or ()) or [parse_target(name) for name in saved or [LOCAL]]
    text, failures = draft_for(targets, out, snapshots, ssh_config)
    for name, error in failures.items():
        say(f"{name} is left out: {error}")
    if text and str(out) == "-":
        print(text, end="")
    elif text:
        replace_file(out, text.encode())
        say(f"wrote {out}, with {counted(len(targets) - len(failures), 'host')}; next, `gpuyard plan`")
    if failures:
        raise typer.Exit(1)


def named_targets(patterns: Iterable[str]) -> list[Target]:
    return list({each.file_name: each for pattern in patterns for each in parse_targets(pattern)}.values())


def draft_for(
    targets: list[Target], out: Path, snapshots: Path | None, ssh_config: Path | None
) -> tuple[str, dict[str, GpuyardError]]:
    """Return the text of a spec for the hosts that can be read, if any, and why the others can't."""
    from gpuyard.spec.draft import draft_spec
    from gpuyard.spec.schema import Ssh

    ssh = Ssh(config=str(ssh_config.absolute()) if ssh_config else None)
    found = dict(zip((target.name for target in targets), _inventories(targets, snapshots, ssh), strict=True))
    failures = {name: each for name, each in found.items() if isinstance(each, GpuyardError)}
    gpus = {
        name: [gpu for gpu in each.gpus if not gpu.integrated]
        for name, each in found.items()
        if not isinstance(each, GpuyardError)
    }
    name = "-".join(re.findall(r"[A-Za-z0-9]+", out.absolute().parent.name))[:63].rstrip("-") or "cluster"
    return draft_spec(name, gpus, ssh) if gpus else "", failures


def _inventories(
    targets: list[Target], snapshots: Path | None, ssh: "Ssh"
) -> list["Inventory | GpuyardError"]:
    from gpuyard.cli.scan import scan_machine
    from gpuyard.hosts.survey.collect import collect_surveys

    # Scanning this machine needs no root, which a survey does.
    if not snapshots and all(target.is_local for target in targets):
        return [scan_machine().inventory] * len(targets)
    surveys = collect_surveys(dict.fromkeys(targets), ssh, snapshots, parallel=32)
    return [each if isinstance(each, GpuyardError) else each.inventory for each in surveys]


def check(spec: SpecFile = DEFAULT_SPEC, as_json: AsJson = False) -> None:
    """Report every problem in a spec, with its key, its line and the nearest valid value. Works offline.

    Example: gpuyard check cluster.toml
    """
    checked = check_spec(spec)
    if as_json:
        problems = [
            {
                "key": redacted(each.key),
                "line": each.line,
                "message": redacted(each.message),
                "nearest": each.nearest,
                "warning": each.is_warning,
            }
            for each in checked.problems
        ]
        print_json({"valid": checked.spec is not None, "problems": problems})
    else:
        for problem in checked.problems:
            print(problem_line(spec, problem))
        if checked.spec:
            print(f"{spec} is valid: {_summary(checked.spec)}.")
    if checked.spec is None:
        raise typer.Exit(1)


def _summary(spec: "ClusterSpec") -> str:
    pools = spec.pools.values()
    parts = [counted(len(pools), "pool")]
    if (hosts := sum(len(pool.targets()) for pool in pools)) or spec.platform == "hosts":
        parts.append(counted(hosts, "host"))
    nodes = sum((pool.nodes or 0) + len(pool.tke.existing) for pool in pools)
    growth = sum(pool.max_nodes - (pool.nodes or 0) for pool in pools if pool.max_nodes)
    if spec.platform != "hosts" and (nodes or not hosts):
        parts.append(counted(nodes, "node") + (f" ({nodes + growth} at most)" if growth else ""))
    return ", ".join(parts)


def schema() -> None:
    """Print the JSON Schema of a spec, for editors.

    Example: gpuyard schema > cluster.schema.json
    """
    from gpuyard.spec.schema import json_schema

    print_json(json_schema())
