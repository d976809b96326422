"""The packages that a plan's steps install."""

from collections.abc import Iterator, Sequence

from gpuyard.hosts.plan.nvidia_packages import DriverPin
from gpuyard.hosts.plan.package_managers import PACKAGE_MANAGERS
from gpuyard.hosts.plan.steps import DRIVER, Step
from gpuyard.hosts.survey.facts import Facts

INSTALLING_CALLS = ("install_packages", "install_dkms", "install_like_driver")


def planned_packages(steps: Sequence[Step], facts: Facts) -> list[str]:
    """List the words with which the steps would install packages."""
    return list(dict.fromkeys(_packages(steps, facts)))


def _packages(steps: Sequence[Step], facts: Facts) -> Iterator[str]:
    driver = facts.nvidia_library
    for step in steps:
        # What a custom installer brings is not known before it has run.
        driver = None if step.key == DRIVER else driver
        for function, *words in step.calls:
            if function == "expect_driver":
                driver = words[0]
            elif function == "install_packages":
                yield from words
            elif function == "install_dkms":
                yield from ("dkms", *words)
            elif function == "install_like_driver" and driver and facts.system:
                manager, versions = PACKAGE_MANAGERS[facts.system.id], DriverPin(driver).package_versions
                yield from (manager.at_version(name, versions) for name in words)
