"""Repairs on a real cluster. The agents and the server have only the rights that the chart gives them."""

import json
import os
import subprocess
from importlib.resources import files
from unittest.mock import patch

import pytest
import yaml

from tests.lab.cluster_yard import ClusterYard
from tests.support.repairable import RepairableHost
from tests.support.waiting import until
from tests.support.yard import assert_refused
from tests.tools.table import LAB

pytestmark = [pytest.mark.xdist_group("one lab at a time"), pytest.mark.slow]

MODES = {"n1": "dra", "n2": "device-plugin"}
HOLD = "echo ran >> {0}.runs; until [ -e {0}.end ]; do sleep 0.1; done"


def chart_rights():
    names = ("agent-rights", "agent-policy", "server-rights", "device-classes")
    values = "--set=image.repository=unused,server.enabled=true,agent.mode=dra"
    command = [
        LAB.folder / "bin/helm",
        "template",
        "repair",
        files("gpuyard") / "chart",
        "-n",
        "default",
        values,
    ]
    return subprocess.check_output(
        [*command, *(f"--show-only=templates/{name}.yaml" for name in names)], text=True
    )


class Fleet:
    def __init__(self, lab, folder):
        self.lab, self.folder = lab, folder
        self.hosts = {node: RepairableHost(folder / node) for node in MODES}
        for node, host in self.hosts.items():
            (host.root / "run/containerd").symlink_to("/run/containerd")
            self._write_kubeconfig(
                node, "repair-agent", "--bound-object-kind=Node", f"--bound-object-name={node}"
            )
            self.start_agent(node)
        self.yard = ClusterYard(lab, folder / "yard", "[repair_limits]\nat_once = 1\nbreaker_minutes = 0")
        self.yard.home.config.write_text(f'repair = "reboot"\n{self.yard.home.config.read_text()}')
        self.yard.kubeconfig = self._write_kubeconfig("server", "repair-server")
        self.yard.start_server()

    def _write_kubeconfig(self, name, account, *binding):
        config = yaml.safe_load((self.lab.state / "kubeconfig").read_text())
        config["users"][0]["user"]["token"] = self.lab.kubectl("create", "token", account, *binding).strip()
        config["contexts"][0]["context"]["namespace"] = "repair-jobs"
        (file := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return file

    def start_agent(self, node):
        with patch.dict(os.environ, self.hosts[node].variables):
            options = "--mode", MODES[node], "--interval", "30"
            self.lab.start_agent(node, "", *options, kubeconfig=self.folder / f"{node}.kubeconfig")

    def reboot(self, node):
        """The lab's nodes can't reboot, so this does to the agent and the GPUs what a reboot would."""
        until(self.hosts[node].wants_reboot)
        self.lab.stop_agent(node, "KILL")
        self.hosts[node].boot()
        self.start_agent(node)

    def repairs(self):
        rows = self.yard.client.request("GET", "/v1/repairs")["repairs"]
        return {each["node"]: (each["stage"], each["waits_for"]) for each in rows}

    def node(self, name):
        return self.yard.client.request("GET", f"/v1/nodes/{name}")

    def await_whole(self, name):
        until(
            lambda: (
                (node := self.node(name))["state"] == "idle"
                and sum(each["free"] for each in node["gpus"]) == 4
            )
        )

    def events(self, node):
        """The repairs' events in no order, since Kubernetes keeps their times only to the second."""
        return sorted(
            reason
            for reason, _ in self.lab.events(node)
            if reason.startswith(("GPURe", "GPUTest", "Host"))
            and reason not in ("GPURecovered", "GPUReleased")
        )


@pytest.fixture(scope="module")
def fleet(lab, tmp_path_factory):
    rights = chart_rights()
    lab.kubectl("apply", "-f", "-", input=rights)
    made = Fleet(lab, tmp_path_factory.mktemp("repair"))
    yield made
    made.yard.end_all_jobs()
    made.yard.close()
    lab.clear()
    for node in MODES:
        subprocess.run(lab.agent_command(node, "", "--withdraw"), check=True)
        lab.on_node(node, "rm -f /var/lib/gpuyard/*.json /run/cdi/*")
    lab.kubectl("delete", "--wait=false", "-f", "-", input=rights)
    lab.kubectl("delete", "lease", "-n", "kube-node-lease", "gpuyard-repair")


def test_nodes_take_turns_and_a_repair_survives_the_death_of_the_agent_and_the_server(lab, fleet):
    yard, (first, second) = fleet.yard, fleet.hosts.values()
    for node in MODES:
        fleet.await_whole(node)
    yard.qsub("train", HOLD.format("train"), "-cwd -r y -l gpu=4,h=n1")
    yard.await_file("train.runs")
    first.state(1, "persistence").touch()
    first.switch("slow").touch()
    first.fault(1)
    until(lambda: first.calls("reset"))
    second.fault(2)
    until(lambda: fleet.repairs().get("n2") == ("waiting", "its turn"))

    lab.stop_agent("n1", "KILL")
    yard.server.kill()
    yard.server.wait()
    yard.start_server()
    assert fleet.repairs() == {"n1": ("acting", None), "n2": ("waiting", "its turn")}
    assert not second.calls("reset")
    first.switch("slow").unlink()
    fleet.start_agent("n1")

    until(lambda: (yard.shared / "train.runs").read_text() == "ran\nran\n")
    assert (first.is_broken(1), first.state(1, "persistence").exists()) == (False, True)
    (yard.shared / "train.end").touch()
    yard.wait_for("train", "succeeded")
    fleet.await_whole("n2")
    for node in MODES:
        until(lambda node=node: fleet.events(node) == ["GPURepaired", "GPUResetStarted", "GPUTestStarted"])
        assert "the agent needs" not in lab.agent_log(node).read_text()


def test_a_node_reboots_only_once_it_is_empty_and_then_returns(lab, fleet):
    yard, host = fleet.yard, fleet.hosts["n2"]
    yard.qsub("plain", HOLD.format("plain"), "-cwd -l h=n2")
    yard.await_file("plain.runs")
    host.fault(0, xid=79, cure="reboot")
    until(lambda: fleet.repairs() == {"n2": ("draining", "1 task")})
    until(lambda: lab.allocatable("n2", "nvidia.com/gpu") == 0)
    assert (fleet.node("n2")["state"], host.wants_reboot()) == ("draining", False)
    (yard.shared / "plain.end").touch()
    fleet.reboot("n2")
    fleet.await_whole("n2")
    assert {"HostRebootStarted", "HostRebooted"} <= set(fleet.events("n2"))
    assert yard.job("plain")["state"] == "succeeded"


def test_a_manager_has_a_node_rebooted(fleet):
    yard = fleet.yard
    assert_refused(yard("drain", "n3", "--reboot", "--reason", "new kernel"), "n3 can't be rebooted")
    drain = yard.start("drain", "n1", "--reboot", "--wait", "--reason", "new kernel")
    fleet.reboot("n1")
    assert drain.communicate(timeout=60)[0] == "Node n1 has rebooted, and is resumed.\n"
    fleet.await_whole("n1")
