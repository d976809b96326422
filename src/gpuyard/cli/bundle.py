"""`gpuyard bundle`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli.console import say
from gpuyard.cli.host_options import (
    DEFAULT_SPEC,
    Parallel,
    Snapshots,
    SpecFile,
    chosen_hosts,
    load_spec,
    progress,
)
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.text import listed

if TYPE_CHECKING:
    from gpuyard.hosts.plan.steps import HostPlan
    from gpuyard.hosts.survey.facts import Facts
    from gpuyard.spec.schema import ClusterSpec


def bundle(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The bundle to write, a tar archive.")],
    spec_file: SpecFile = DEFAULT_SPEC,
    snapshots: Snapshots = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="NAME", help="A further image to load on every host. Repeatable."),
    ] = None,
    with_packages: Annotated[
        bool,
        typer.Option("--packages/--no-packages", help="Without them, hosts use their own package sources."),
    ] = True,
    parallel: Parallel = 32,
) -> None:
    """Gather all that `up` needs into one file, for hosts that have no internet. Changes no host.

    Example: gpuyard bundle cluster.toml --out cluster.tar
    """
    from gpuyard.bundle.stored import is_bundle, write_bundle
    from gpuyard.bundle.upstream import UpstreamBundle
    from gpuyard.formation.plan.packages import system_packages
    from gpuyard.hosts.gather_packages import gather_packages
    from gpuyard.hosts.plan.bundled import kind_of

    spec = load_spec(spec_file)
    if spec.platform != "hosts":
        raise RefusedError(f'a bundle is made for platform = "hosts"; on {spec.platform}, `up` needs none')
    if os.path.lexists(out) and not is_bundle(out):
        raise RefusedError(f"{out} exists, and is not a bundle's file; give another name")
    if not os.access(out.parent, os.W_OK):
        raise RefusedError(f"can't write in {out.parent}; give a file in another folder")
    more_images = [*filter(None, [spec.queue.image]), *(images or ())]
    source = UpstreamBundle(spec.mirrors, spec.kubernetes.version, more_images)
    plans = _plans(spec, snapshots, parallel)
    architectures = {kind_of(facts).architecture for _, facts in plans}
    with TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
        packages = None
        if with_packages:
            more, archive = system_packages(spec), spec.mirrors.distribution
            packages = gather_packages(plans, more, archive, Path(scratch).absolute(), progress)
        source.fetch(architectures, progress)
        write_bundle(out, source, architectures, packages)
    hosts = listed(sorted({" on ".join(kind_of(facts)) for _, facts in plans}))
    size = f"{out.stat().st_size >> 20} MiB"
    say(f"wrote {out} ({size}): Kubernetes {source.contents.kubernetes} for {hosts}")


def _plans(spec: "ClusterSpec", snapshots: Path | None, parallel: int) -> list[tuple["HostPlan", "Facts"]]:
    from gpuyard.hosts.plan.host import plan_host
    from gpuyard.hosts.survey.collect import collect_surveys
    from gpuyard.hosts.survey.facts import Facts

    members = chosen_hosts(spec, None, None)
    if not members:
        raise RefusedError("the spec lists no hosts, and a bundle is made for its hosts; add them")
    configs = {target: context.pool.runtime.config for target, context in members}
    plans = []
    for (target, context), survey in zip(
        members, collect_surveys(configs, spec.ssh, snapshots, parallel), strict=True
    ):
        if isinstance(survey, GpuyardError):
            remedy = "" if snapshots else " (with --snapshots, no host has to be reached)"
            raise GpuyardError(f"{target.name}: {survey}{remedy}")
        facts = Facts(survey)
        if not facts.system:
            raise RefusedError(f"{target.name}: its system is unknown or unsupported; see `gpuyard plan`")
        if (plan := plan_host(facts, context)).refusals:
            raise RefusedError(f"{target.name}: {plan.refusals[0]}")
        plans.append((plan, facts))
    return plans
