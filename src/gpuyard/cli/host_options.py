"""The options of the commands that deal with hosts, and loading the spec that they name."""

import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.console import say
from gpuyard.common.errors import NotFoundError, RefusedError
from gpuyard.common.host_names import Target, parse_targets
from gpuyard.common.text import listed, nearest, printable, redacted

if TYPE_CHECKING:
    from gpuyard.hosts.plan.context import PoolContext
    from gpuyard.hosts.survey.reading import Shell, Survey
    from gpuyard.spec.load import Checked
    from gpuyard.spec.problems import Problem
    from gpuyard.spec.schema import ClusterSpec

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The cluster's spec.")]
OnlyPools = Annotated[
    list[str] | None, typer.Option("--pool", metavar="NAME", help="Only this pool. Repeatable.")
]
OnlyHosts = Annotated[
    list[str] | None, typer.Option("--host", metavar="HOST", help="Only these hosts. Repeatable.")
]
Parallel = Annotated[
    int, typer.Option(min=1, max=256, metavar="N", help="How many hosts to work on at once.")
]
Snapshots = Annotated[
    Path | None,
    typer.Option("--snapshots", metavar="DIR", help="Read each host from DIR/HOST.tar.gz, offline."),
]
OneHost = Annotated[
    str | None, typer.Option("--host", metavar="HOST", help="Reach [user@]name[:port] over SSH.")
]
SshFrom = Annotated[
    Path | None, typer.Option("--spec", metavar="F", help="Take the SSH settings from this spec.")
]

DEFAULT_SPEC = Path("cluster.toml")


def problem_line(path: Path, problem: "Problem") -> str:
    return printable(redacted(f"{path}:{problem.line}: {problem}"))


def progress(text: str) -> None:
    # One write, so that lines from several threads stay whole.
    print(f"{printable(redacted(text))}\n", end="", file=sys.stderr, flush=True)


def confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise RefusedError("there is no terminal to ask on, and nothing was changed; add --yes")
    typer.confirm(question, abort=True, err=True)


def check_spec(path: Path) -> "Checked":
    from gpuyard.platforms.table import platform_rules
    from gpuyard.spec.load import check_file

    if path == DEFAULT_SPEC and not path.exists():
        raise NotFoundError(f"there is no {path} here; name a spec, or write one with `gpuyard init`")
    return check_file(path, lambda spec: [*platform_rules(spec), *_queue_rules(spec)])


def _queue_rules(spec: "ClusterSpec") -> Iterable["Problem"]:
    if "queue" not in spec.model_fields_set:
        return ()
    from gpuyard.deploy.settings import queue_rules  # The queue's settings are slow to import.

    return queue_rules(spec)


def check_names(kind: str, asked: Iterable[str], known: Collection[str]) -> None:
    for name in (each for each in asked if each not in known):
        raise RefusedError(f"the spec has no {kind} {name}", nearest(name, known, cutoff=0))


def load_spec(path: Path) -> "ClusterSpec":
    checked = check_spec(path)
    # A host's plan has notes of its own. On a platform, only a warning tells what was assumed.
    if checked.spec is None or checked.spec.platform != "hosts":
        for problem in checked.problems:
            print(problem_line(path, problem), file=sys.stderr)
    if checked.spec is None:
        raise typer.Exit(1)
    return checked.spec


def is_for_whole_cluster(spec: "ClusterSpec", is_narrowed: bool) -> bool:
    """Whether the command covers the cluster too. That takes all hosts, live."""
    if spec.kubernetes.control_plane and is_narrowed:
        say("note: with some of the hosts, or with snapshots, this covers the GPUs and not the cluster")
    return bool(spec.kubernetes.control_plane) and not is_narrowed


def survey_one_host(
    host: str | None, spec: "ClusterSpec | None", source: str | None = None
) -> tuple["Survey", "Shell | None"]:
    from gpuyard.hosts.survey.collect import survey_one

    if source and host:
        raise typer.BadParameter("give a capture or --host, not both")
    return survey_one(host, spec.ssh if spec else None, source)


def chosen_hosts(
    spec: "ClusterSpec", pools: list[str] | None, hosts: list[str] | None
) -> list[tuple[Target, "PoolContext"]]:
    from gpuyard.hosts.plan.context import PoolContext
    from gpuyard.solvers.known_good import load_records

    records = load_records(known_good_file(spec))
    contexts = [PoolContext(name, pool, spec.mirrors, records) for name, pool in spec.pools.items()]
    members = [(target, context) for context in contexts for target in context.pool.targets()]
    names = {target.name for pattern in hosts or () for target in parse_targets(pattern)}
    known_hosts = {name for target, _ in members for name in (target.name, target.address) if name}
    check_names("pool", pools or (), spec.pools)
    check_names("host", names, known_hosts)
    if empty := [
        each.name for each in contexts if not each.pool.hosts and each.name in (pools or spec.pools)
    ]:
        say(f"note: no hosts are listed for {listed(empty)}")
    return [
        (target, context)
        for target, context in members
        if context.name in (pools or spec.pools) and (not names or names & {target.name, target.address})
    ]


def known_good_file(spec: "ClusterSpec | None") -> Path:
    from gpuyard.solvers.known_good import default_path

    return Path(spec.known_good) if spec and spec.known_good else default_path()
