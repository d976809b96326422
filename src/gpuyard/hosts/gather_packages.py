"""Gathering, for a bundle, all that the hosts' plans would download."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuyard.bundle.apt_download import PackageRequest, check_apt, download_packages
from gpuyard.bundle.contents import HostKind, PackageSets, Say
from gpuyard.bundle.download import download
from gpuyard.bundle.packages import INSTALLER_PREFIX, write_package_set
from gpuyard.common.text import redacted
from gpuyard.hosts.plan.bundled import kind_of, planned_installers
from gpuyard.hosts.plan.package_managers import PACKAGE_MANAGERS
from gpuyard.hosts.plan.steps import HostPlan
from gpuyard.hosts.plan.transaction import planned_packages
from gpuyard.hosts.survey.facts import Facts


def gather_packages(
    plans: Iterable[tuple[HostPlan, Facts]],
    more: Sequence[str],
    archive_url: str | None,
    scratch: Path,
    say: Say,
) -> PackageSets:
    """Write a package set for each kind of host into `scratch`. Every set has the packages `more`."""
    requests: dict[HostKind, set[PackageRequest]] = {}
    installers: dict[HostKind, dict[str, str]] = {}
    for plan, facts in plans:
        request = _request(plan, facts, more)
        requests.setdefault(kind_of(facts), set()).add(request)
        installers.setdefault(kind_of(facts), {}).update(planned_installers(plan))
    sets = {}
    for kind in sorted(requests):
        folder = scratch / "-".join(kind)
        for request in requests[kind]:
            say(f"Gathering for {kind.system} on {kind.architecture}: {' '.join(request.words)}")
            download_packages(request, archive_url, folder)
        for checksum, url in installers[kind].items():
            say(f"Gathering {redacted(url)}")
            shutil.copyfile(download(url, checksum), folder / f"{INSTALLER_PREFIX}{checksum}")
        sets[kind] = scratch / f"{folder.name}.tar"
        write_package_set(folder, sets[kind])
        shutil.rmtree(folder)
    return sets


def _request(plan: HostPlan, facts: Facts, more: Sequence[str]) -> PackageRequest:
    assert facts.system
    check_apt(facts.system)
    manager = PACKAGE_MANAGERS[facts.system.id]
    settings = {path: facts.content(path) for path in facts.paths("etc/apt/preferences.d/*gpuyard*")}
    for change in (change for step in plan.steps for change in step.files):
        if change.path.startswith("/etc/apt/preferences.d/"):
            settings[change.path] = change.new
    for repository in plan.repositories:
        settings |= {path: text for path, text, _ in manager.repository_files(repository)}
    return PackageRequest(
        facts.system,
        kind_of(facts).architecture,
        tuple(dict.fromkeys([*planned_packages(plan.steps, facts), *more])),
        tuple((path, text) for path, text in settings.items() if text),
        tuple((path, each.key_url) for each in plan.repositories if (path := manager.keyring(each))),
    )
