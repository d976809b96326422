"""Planning the move to a pinned kernel. tests/vm/test_kernel_upgrade.py boots one."""

from types import SimpleNamespace

import pytest

from gpuyard.hosts.apply.host_run import Outcome
from gpuyard.hosts.apply.rollout import roll_out
from gpuyard.hosts.journal import StepRecord
from gpuyard.hosts.plan.undo import rollback_planner
from tests.hosts.test_plan_containers import BARE
from tests.support.surveys import installs, keys

NEW = "6.99.0-1-generic"
PINNED = f'kernel = "{NEW}"\n{BARE}'


def journal(host, *steps):
    for number, step in enumerate(steps, 1):
        record = StepRecord(key=step.key, title=step.title, use="containers", settings="", undo=step.undo)
        host.write(f"var/lib/gpuyard/journal/{number:06}/step.json", record.model_dump_json())
        host.write(f"var/lib/gpuyard/journal/{number:06}/done", "")


@pytest.mark.parametrize(
    ("system", "present", "expected"),
    [
        ("debian-13", "linux-headers-{}\nlinux-headers-amd64", "linux-image linux-headers"),
        (
            "ubuntu-24.04",
            "linux-modules-extra-{0}\nlinux-modules-nvidia-580-server-open-{0}\nlinux-headers-6.1.0-1-generic",
            "linux-image linux-modules-extra linux-modules-nvidia-580-server-open",
        ),
        ("rocky-9.4", "kernel-devel", "kernel kernel-devel"),
    ],
)
def test_the_new_kernel_gets_what_the_running_one_has(surveyed, system, present, expected):
    host = surveyed(system).with_driver()
    host.add(packages="".join(f"{name} 1\n" for name in present.format(host.kernel).split()))
    assert installs(host.plan(PINNED)) == [f"{name}-{NEW}" for name in expected.split()]


def test_it_is_kept_once_it_runs_and_can_be_taken_back_until_it_passes(surveyed):
    host = surveyed().with_driver()
    assert "kernel" not in keys(host.plan(f'kernel = "{host.kernel}"\n{BARE}'))
    plan = host.plan(PINNED)
    trial, verify = plan.steps[-2:]
    assert (trial.key, trial.is_deferred, verify.key, verify.is_deferred) == ("kernel", False, "verify", True)

    journal(host, trial)
    host.write("proc/sys/kernel/osrelease", NEW)
    plan = host.add(kernels=f"{NEW} 580.95.05 Dual MIT/GPL").plan(PINNED)
    assert (keys(plan)[0], keys(plan)[-1], plan.needs_reboot) == ("keep-kernel", "verify", False)
    journal(host, trial, plan.steps[0])
    back = rollback_planner(host.facts())(host.facts())
    assert (back.steps[-1].calls, back.needs_reboot) == ((("boot_kernel", host.kernel),), True)
    journal(host, trial, plan.steps[0], verify)
    assert rollback_planner(host.facts()) is None
    assert not {"kernel", "keep-kernel", "verify"} & set(keys(host.plan(PINNED)))


def test_a_driver_and_a_kernel_never_change_together(surveyed):
    plan = surveyed().with_driver().plan(f"{PINNED}driver.branch = 590")
    assert ("driver" in keys(plan), "kernel" in keys(plan)) == (True, False)
    assert f"the kernel {NEW} follows once the driver has passed verify" in plan.notes
    bare = surveyed()
    bare.card()
    assert keys(bare.plan(PINNED)) == ["kernel"]


@pytest.mark.parametrize(("first", "second"), [("changed", "changed"), ("failed", "halted")])
def test_one_host_goes_first(surveyed, first, second):
    class Run:
        def __init__(self, name):
            host = surveyed().with_driver()
            self.name, self.is_local, self.context = name, False, SimpleNamespace(name="a", digest="")
            self.facts, self.plan = host.facts(), host.plan(PINNED)

        def run(self):
            return Outcome(first)

    ended = []
    roll_out([Run("gpu01"), Run("gpu02")], 2, lambda run, outcome: ended.append((run.name, outcome.state)))
    assert ended == [("gpu01", first), ("gpu02", second)]
