"""Hosts that an earlier release has prepared, or on which it runs jobs."""

import json
import subprocess

import pytest

from tests.hosts.test_apply import CONFIG, CONTAINERD, NO_RUNTIME
from tests.support.waiting import until
from tests.support.yard import GPUYARD

pytestmark = pytest.mark.xdist_group("one lab at a time")


AGENT = {"usr/local/bin/gpuyard": "#!/bin/sh\nexec sleep infinity\n"}


def apply_until_the_agent_fails(site, release):
    result = subprocess.run(
        [release / "gpuyard", "apply", "--yes"], cwd=site.folder, capture_output=True, text=True
    )
    assert "put the agent's kubeconfig there" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_a_step_that_is_resumed_in_its_own_entry_is_undone_to_where_it_began(site, new_host, release):
    host = new_host(gpus=[], files=AGENT).wait()
    host.machine.pci("0000:26:00.0", "8086:56c0", "0380", driver="i915")
    site.spec(f'agent.kubeconfig = "/run/kubeconfig"\n{NO_RUNTIME}')
    before = host.checksums()
    apply_until_the_agent_fails(site, release)
    host.sh("touch /run/kubeconfig")
    site.must("changed", "apply")
    assert json.loads(host.sh("cat /var/lib/gpuyard/journal/*/step.json"))["version"] == 2
    site.must("changed", "undo")
    assert (host.checksums(), host.attempt("systemctl is-active gpuyard-agent").stdout) == (
        before,
        "inactive\n",
    )


def test_an_unfinished_apply_of_the_release_is_resumed_and_undone(site, new_host, mirror, release):
    host = new_host(files={CONFIG[1:]: CONTAINERD, **AGENT}).wait()
    site.spec('driver.branch = 580\nagent.kubeconfig = "/run/kubeconfig"', more=mirror.settings())

    def files():
        return [line for line in host.checksums().splitlines() if "ld.so.cache" not in line]

    def versions():
        records = map(json.loads, host.sh("cat /var/lib/gpuyard/journal/*/step.json").splitlines())
        return [(record["key"], record["version"]) for record in records]

    before = files()
    apply_until_the_agent_fails(site, release)
    written = versions()
    assert {("hold", 1), ("runtime", 1), ("boot", 1), ("agent", 1)} <= set(written)

    host.sh("touch /run/kubeconfig")
    site.must("changed", "apply")
    assert "an earlier apply did not finish it" in site.last_output
    assert versions()[: len(written) - 1] == written[:-1]
    assert host.sh("systemctl is-active gpuyard-agent; ls /run/cdi") == "active\nnvidia.yaml\n"

    # Without --all: both releases must have given the same settings the same digest.
    site.must("changed", "undo")
    assert files() == before
    assert (
        host.sh("apt-mark showhold; ls /var/lib/gpuyard/journal; grep -ls '^sleep$' /proc/[0-9]*/comm || :")
        == ""
    )


@pytest.mark.slow
def test_apply_does_not_reboot_under_a_job_of_this_or_the_earlier_release(site, new_host, mirror, release):
    host = new_host(binds=[release.parent, (release / "python").resolve().parents[1]]).wait()
    # This release of the driver has a number of two parts, which apt must find too.
    site.spec(f"[pools.gpu.driver]\nversion = 590.44\n{NO_RUNTIME}", more=mirror.settings())
    site.must("changed", "apply")
    boot = host.boot_id()
    for name, program in {"earlier": release / "gpuyard", "this": GPUYARD}.items():
        job = f"touch /run/{name}-runs; until [ -e /run/{name}-ends ]; do sleep 0.1; done"
        detached = f"systemd-run -q -E HOME=/root -E GPUYARD_HOME=/run/{name} -p KillMode=process"
        host.sh(f"{detached} {program} run --gpus 0 -- sh -c '{job}'")
    until(lambda: host.attempt("ls /run/earlier-runs /run/this-runs").returncode == 0)
    host.sh("echo test > /run/gpuyard/reboot-due")

    state, detail = site.outcomes("apply", "--reboot", "--wait", "0")["gpu01"]
    assert (state, "gave up waiting for 2 running batch jobs" in detail) == ("failed", True), detail
    assert (host.boot_id(), host.sh("ls /run/gpuyard")) == (boot, "reboot-due\n")

    host.sh("touch /run/earlier-ends /run/this-ends")
    site.must("changed", "apply", "--reboot", "--wait", "60")
    assert host.boot_id() != boot
