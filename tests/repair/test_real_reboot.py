"""The system service reboots a test host, which has a real systemd. All of it runs inside that host."""

import json
from importlib.resources import files

import pytest

from tests.hosts.site import Container
from tests.support.repairable import stand_ins
from tests.support.waiting import until
from tests.support.yard import GPUYARD

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def host(site, host_root):
    folder = stand_ins(4)
    variables = f"LD_LIBRARY_PATH={folder} STAND_IN_DOMAIN=10000"
    content = {
        "usr/local/bin/gpuyard": f'#!/bin/sh\n{variables} exec {GPUYARD} "$@"\n',
        "etc/systemd/system/gpuyard.service": (files("gpuyard.cli") / "gpuyard.service").read_text(),
        "etc/gpuyard/config.toml": 'repair = "reboot"\nrescan_s = 3\ncgroups = false\n',
        # The GPUs' states are under /run, so the reboot itself ends them.
        "etc/tmpfiles.d/stand-in.conf": "d /run/stand-in\nL /stand-in - - - - /run/stand-in\n",
    }
    made = Container(site, host_root, "gpu01", gpus=(), files=content, binds=[folder]).wait()
    made.sh(f"ln -s {folder}/program /usr/local/bin/nvidia-smi; systemctl enable --now gpuyard")
    until(lambda: made.attempt("test -S /run/gpuyard/server.sock").returncode == 0)
    yield made
    print(made.attempt("journalctl -u gpuyard --no-pager; cat /var/lib/gpuyard/health.json").stdout)


def ask(host, command):
    """The command's JSON, or nothing while the host or its server is down."""
    output = host.attempt(f"test -S /run/gpuyard/server.sock; gpuyard {command} --json").stdout
    return json.loads(output) if output else {}


def await_reboot(host, boot):
    until(lambda: host.boot_id() not in ("", boot), timeout_s=120)

    def is_whole():
        nodes = ask(host, "nodes").get("nodes", ())
        return any(
            node["state"] == "idle" and sum(gpu["free"] for gpu in node["gpus"]) == 4 for node in nodes
        )

    until(is_whole, timeout_s=120)


def test_the_host_reboots_for_a_lost_gpu_and_for_a_manager_each_time_once_it_is_empty(host):
    boot = host.boot_id()
    host.sh(
        "nvidia-smi -i GPU-stand-in-0 -pm 1; cd /; gpuyard run --gpus 0 -- sh -c "
        "'touch /run/began; until [ -e /run/end ]; do sleep 0.1; done; touch /var/ended' > /dev/null 2>&1 &"
    )
    until(lambda: host.attempt("test -e /run/began").returncode == 0)
    host.sh("mkdir -p /stand-in/GPU-stand-in-1; touch /stand-in/GPU-stand-in-1/lost")
    until(lambda: [each["waits_for"] for each in ask(host, "repairs")["repairs"]] == ["1 task"])
    assert host.boot_id() == boot
    host.attempt("touch /run/end")
    await_reboot(host, boot)
    host.sh("test -e /var/ended; test -e /stand-in/GPU-stand-in-0/persistence")

    boot = host.boot_id()
    host.attempt("gpuyard drain gpu01 --reboot --reason 'new kernel'")
    await_reboot(host, boot)
    events = json.loads(host.sh("cat /var/lib/gpuyard/health.json"))["repairs"]["events"]
    rebooted = ["HostRebootStarted", "HostRebooted"]
    assert [each["reason"] for each in events] == [*rebooted, "GPUTestStarted", "GPURepaired", *rebooted]
