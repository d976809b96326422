"""The order in which a running cluster's hosts reboot."""

import threading
from types import SimpleNamespace

from gpuyard.hosts.apply.host_run import Outcome
from gpuyard.hosts.apply.rollout import roll_out
from gpuyard.hosts.plan.steps import HostPlan


class Reboot:
    """Stands in for a host's run."""

    is_local, context = False, SimpleNamespace(name="pool")
    facts = SimpleNamespace(nvidia_library=None, loaded_nvidia=None, is_chroot=False, journal=[])

    def __init__(self, name, work):
        self.name, self.run, self.plan = name, lambda: work(name), HostPlan(reboot_due=["a new driver"])


def test_the_control_plane_reboots_after_the_workers_and_stops_at_a_failure():
    started, ended, both_workers = [], {}, threading.Barrier(2)

    def work(name):
        started.append(name)
        if name.startswith("worker"):
            both_workers.wait(60)
        return Outcome("failed" if name == "b" else "changed")

    runs = [Reboot(name, work) for name in ("a", "b", "c", "worker1", "worker2")]
    roll_out(runs, 8, lambda run, outcome: ended.update({run.name: outcome.state}), leaders=["a", "b", "c"])
    assert started[2:] == ["a", "b"]
    assert [ended[name] for name in "abc"] == ["changed", "failed", "halted"]
