"""Trying a plan's package transaction on its host, with copies of the package sources and lists."""

import shlex
from collections.abc import Sequence

from gpuyard.common.errors import HostError, HostLostError, RefusedError
from gpuyard.hosts.apply.step_scripts import encoded
from gpuyard.hosts.plan.steps import Step
from gpuyard.hosts.plan.transaction import planned_packages
from gpuyard.hosts.scripts import Call, step_library
from gpuyard.hosts.survey.facts import Facts
from gpuyard.hosts.survey.reading import Shell

_SOURCES = ("/etc/apt/", "/etc/yum.repos.d/")
_REMEDY = "pin what the repositories have, or mend the host's package sources"
_BUNDLE_REMEDY = "make a new bundle with `gpuyard bundle`"


def triable_packages(steps: Sequence[Step], facts: Facts) -> list[str]:
    # No package manager can try an installation that depends on an earlier removal.
    plain = [step for step in steps if all(call[0] != "remove_packages" for call in step.calls)]
    return planned_packages(plain, facts)


def dry_run(shell: Shell, steps: Sequence[Step], facts: Facts) -> list[str]:
    """Refuse steps whose packages can't be installed. Return what the user should know of the transaction."""
    calls: list[Call] = [("begin_dry_run",)]
    for change in (change for step in steps for change in step.files if change.path.startswith(_SOURCES)):
        calls.append(("dry_run_file", change.path, encoded(change.new or "")))
    if index := next(filter(None, (step.package_index for step in steps)), None):
        calls.append(("dry_run_bundle", encoded(index)))
    calls.append(("dry_run_install", *triable_packages(steps, facts)))
    try:
        output = shell(f"{step_library()}set -eu\n" + "".join(f"{shlex.join(call)}\n" for call in calls))
    except HostLostError:
        raise
    except HostError as error:
        likely = next(filter(None, (step.if_unavailable for step in steps)), None)
        remedy = likely or (_BUNDLE_REMEDY if index else _REMEDY)
        raise RefusedError(
            f"a dry run shows that its packages can't be installed; {remedy}\n{error}"
        ) from error
    return list(filter(None, output.splitlines()))
