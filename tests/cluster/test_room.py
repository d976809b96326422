"""The test hosts themselves, on which the other tests here rely."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one lab at a time")]


def test_hosts_are_bare_and_can_be_rebooted_cut_off_and_powered_off(machine_room):
    first, second = machine_room.add_hosts(2)
    assert first.sh("systemctl is-system-running; command -v containerd kubelet nft || :") == "running\n"
    assert len({host.sh("cat /etc/machine-id") for host in (first, second)}) == 2
    assert len(first.sh("nvidia-smi -L").splitlines()) == 2
    machine_room.write_spec(kubernetes="")
    assert json.loads(machine_room.gpuyard("plan", "--json").stdout)["hosts"]

    first.sh("touch /etc/kept /home/shared; ip route add 10.1.0.0/24 dev eth0")
    first.reboot()
    assert "10.1.0.0" not in first.sh("ls /etc/kept; ip route")
    second.disconnect()
    assert second.attempt("true").returncode == 255
    second.reconnect()
    second.power_off()
    second.power_on()
    assert second.sh("ls /home/shared") == "/home/shared\n"
