"""A plan's packages and a bundle: what to gather for the plan, and the plan that takes them from there."""

from dataclasses import replace

from gpuyard.bundle.contents import HostKind, PackageSets
from gpuyard.bundle.packages import INDEX, PackageSet, read_package_set
from gpuyard.common import paths
from gpuyard.common.text import listed, redacted
from gpuyard.hosts.plan.repositories import NON_FREE
from gpuyard.hosts.plan.steps import HostPlan, Step, Upload
from gpuyard.hosts.plan.transaction import INSTALLING_CALLS, planned_packages
from gpuyard.hosts.scripts import Call
from gpuyard.hosts.survey.facts import Facts

_FETCH_INSTALLER = "fetch_installer"


def kind_of(facts: Facts) -> HostKind:
    return HostKind(str(facts.system or facts.os_name), facts.architecture or "x86_64")


def planned_installers(plan: HostPlan) -> dict[str, str]:
    """Return the URL of each installer that the plan downloads, by its checksum."""
    return {call[2]: call[1] for step in plan.steps for call in step.calls if call[0] == _FETCH_INSTALLER}


def from_bundle(plan: HostPlan, facts: Facts, sets: PackageSets | None) -> HostPlan:
    """Make a plan that downloads nothing, or one that is refused because the bundle lacks something."""
    if sets is None:
        return plan
    sources = {NON_FREE, *(repository.name for repository in plan.repositories)}
    plan = replace(plan, steps=[step for step in plan.steps if step.key not in sources])
    if not (first := next(filter(_installs, plan.steps), None)):
        return plan
    kind = kind_of(facts)
    packages = read_package_set(sets[kind]) if kind in sets else None
    if not packages:
        return _refused(plan, f"packages for {kind.system} on {kind.architecture}")
    lacking = [word for word in planned_packages(plan.steps, facts) if not packages.offers(word)]
    installers = planned_installers(plan).items()
    lacking += [redacted(url) for checksum, url in installers if checksum not in packages.installers]
    if lacking:
        return _refused(plan, listed(lacking, "or"))
    is_there = facts.exists(f"{paths.BUNDLED_PACKAGES}/{packages.name}/{INDEX}")
    uploads = (
        () if is_there else (Upload(f"{paths.BUNDLED_PACKAGES}/{packages.name}.tar", lambda: sets[kind]),)
    )
    steps = [
        _with_set(step, packages, uploads if step is first else ()) if _installs(step) else step
        for step in plan.steps
    ]
    return replace(plan, steps=steps)


def _installs(step: Step) -> bool:
    return any(call[0] in (*INSTALLING_CALLS, _FETCH_INSTALLER) for call in step.calls)


def _refused(plan: HostPlan, lacking: str) -> HostPlan:
    refusal = f"the bundle has no {lacking}; make one for these hosts with `gpuyard bundle`"
    return HostPlan(notes=plan.notes, refusals=[*plan.refusals, refusal])


def _with_set(step: Step, packages: PackageSet, uploads: tuple[Upload, ...]) -> Step:
    calls: list[Call] = [("use_bundled_packages",)]
    for call in step.calls:
        calls.append(("bundled_installer", packages.name, *call[2:]) if call[0] == _FETCH_INSTALLER else call)
    return replace(step, calls=tuple(calls), uploads=(*step.uploads, *uploads), package_index=packages.index)
