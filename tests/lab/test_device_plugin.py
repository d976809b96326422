"""What the device plugin adds to the vendors': links, sharing, health, and keeping out of another's way."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.probe import PROBE, own_nodes, probe
from tests.support.machines import FakeMachine
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("one lab at a time")

PAIRS = [(0, 5), (1, 4), (2, 7), (3, 6)]
ON_N2, ON_N3 = ({"kubernetes.io/hostname": node} for node in ("n2", "n3"))
TAINT = "gpuyard.io/not-ready"
MEMORY_ERRORS = "<ecc_errors><volatile><dram_uncorrectable>2</dram_uncorrectable></volatile></ecc_errors>"
SETTINGS = """
mig_strategy = "mixed"
amd_strategy = "mixed"
shares = 2
shared_gpus = ["T4"]
features_dir = "{folder}/features"

[[labels]]
gpu = "T4"
min_count = 2
set = {{ "example.com/tier" = "inference" }}
"""


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    machine = FakeMachine(tmp_path_factory.mktemp("eight"), real_nodes=True)
    for bus in range(8):
        machine.nvidia(f"0000:1{bus}:00.0", "20b5", "NVIDIA A100 80GB PCIe", 81920)
    machine.nvlink_pairs(PAIRS)
    return machine


@pytest.fixture(scope="module")
def divided(tmp_path_factory):
    machine = FakeMachine(tmp_path_factory.mktemp("divided"), real_nodes=True)
    machine.nvidia("0000:03:00.0", "20b0", "NVIDIA A100-SXM4-40GB", 40960)
    machine.mig("0000:03:00.0", "3g.20gb", "2g.10gb")
    for bus in ("04", "05"):
        machine.nvidia(f"0000:{bus}:00.0", "1eb8", "Tesla T4", 15360)
    machine.amd("0000:26:00.0", "74a1", 192, partitions=2)
    machine.write("agent.toml", SETTINGS.format(folder=machine.root))
    machine.write("features/site", "example.com/rack=r12\nbad key=1")
    return machine


@pytest.fixture(scope="module")
def cluster(lab, eight, divided):
    lab.kubectl("taint", "node", "n2", f"{TAINT}=true:NoSchedule", "theirs=true:PreferNoSchedule")
    lab.kubectl("label", "--overwrite", "node", "n2", "nvidia.com/gpu.family=theirs")
    for bus in range(8):
        eight.nvidia_state(f"0000:1{bus}:00.0", "<fabric><state>In Progress</state></fabric>")
    lab.start_agent("n2", eight.root, "--listen", "127.0.0.1:9400")
    lab.start_agent("n3", divided.root, "--config", divided.root / "agent.toml")
    yield lab
    lab.clear()
    lab.kubectl("taint", "node", "n2", "theirs-")
    lab.kubectl("label", "node", "n2", "nvidia.com/gpu.family-")


def finish_fabric(eight):
    for bus in range(8):
        eight.nvidia_state(f"0000:1{bus}:00.0", "")


def test_the_start_up_taint_lifts_once_gpus_are_usable_and_what_is_others_stays(cluster, eight):
    def taints():
        return sorted(taint["key"] for taint in cluster.get("node", "n2")["spec"]["taints"])

    until(lambda: cluster.condition("n2", "GPUsHealthy").get("reason") == "Fabric")
    assert taints() == [TAINT, "theirs"]
    finish_fabric(eight)
    until(lambda: taints() == ["theirs"])
    assert cluster.allocatable("n2", "nvidia.com/gpu") > 0
    assert cluster.labels("n2")["nvidia.com/gpu.family"] == "theirs"
    assert "left as someone else set them: nvidia.com/gpu.family" in cluster.agent_log("n2").read_text()


def test_partitions_and_shares(cluster):
    expected = {
        "nvidia.com/mig-3g.20gb": 1,
        "nvidia.com/gpu.shared": 4,
        "amd.com/dpx_nps1": 2,
        "nvidia.com/gpu": 0,
        "amd.com/gpu": 0,
    }
    until(lambda: {resource: cluster.allocatable("n3", resource) for resource in expected} == expected)
    wishes = {
        "mig": {"nvidia.com/mig-3g.20gb": 1},
        "half": {"amd.com/dpx_nps1": 1},
        "share-a": {"nvidia.com/gpu.shared": 1},
        "share-b": {"nvidia.com/gpu.shared": 1},
        "greedy": {"nvidia.com/gpu.shared": 2},
    }
    for name, limits in wishes.items():
        cluster.create_pod(name, PROBE, limits, ON_N3)
    assert probe(cluster, "mig")[2] == "MIG-0-1"
    assert own_nodes(cluster, "mig") == {"nvidia0", "nvidia-caps/nvidia-cap12", "nvidia-caps/nvidia-cap13"}
    assert own_nodes(cluster, "half") == {"dri/card1", "dri/renderD128"}
    assert own_nodes(cluster, "share-a") | own_nodes(cluster, "share-b") == {"nvidia1", "nvidia2"}
    assert "ask for 1" in until(lambda: cluster.get("pod", "greedy")["status"].get("message"))
    labels = {
        "example.com/tier": "inference",
        "example.com/rack": "r12",
        "gpuyard.io/count.T4": "2",
        "nvidia.com/mig-2g.10gb.count": "1",
    }
    assert labels.items() <= cluster.labels("n3").items()
    assert (
        "features/site:2: 'feature.node.kubernetes.io/bad key' is not" in cluster.agent_log("n3").read_text()
    )


@pytest.mark.slow
def test_one_gpu_fails_and_recovers_while_the_others_take_pods_in_linked_pairs(cluster, eight):
    def linked_pair(name):
        cluster.create_pod(name, PROBE, {"nvidia.com/gpu": 2}, ON_N2)
        pair = tuple(sorted(int(node[-1]) for node in own_nodes(cluster, name)))
        assert pair in PAIRS
        return pair

    finish_fabric(eight)
    until(lambda: cluster.allocatable("n2", "nvidia.com/gpu") == 8)
    assert linked_pair("before") == (0, 5)
    container = cluster.container_of("before")

    eight.log("NVRM: Xid (PCI:0000:12:00): 13, pid=7, name=python, Graphics Exception")
    eight.log("NVRM: Xid (PCI:0000:11:00): 48, pid=7, name=python, An uncorrectable double bit error")
    eight.nvidia_state("0000:11:00.0", MEMORY_ERRORS)
    until(lambda: "memory errors" in cluster.condition("n2", "GPUsHealthy")["message"])
    (line,) = cluster.condition("n2", "GPUsHealthy")["message"].splitlines()
    assert line.startswith("A100 at 0000:11:00.0: it reported Xid 48")
    assert ("GPUUnhealthy", line) in cluster.events("n2")
    assert {linked_pair("during-a"), linked_pair("during-b")} == {(2, 7), (3, 6)}
    until(lambda: cluster.allocatable("n2", "nvidia.com/gpu") == 7)

    held = 'address="0000:10:00.0",container="main",model="A100",namespace="default",pod="before"'
    metrics = cluster.fetch("n2", "127.0.0.1:9400/metrics")
    assert any(
        line.startswith(f"gpuyard_gpu_memory_used_bytes{{{held}") and float(line.split()[-1]) == 512 << 20
        for line in metrics.splitlines()
    )
    assert 'gpuyard_gpu_fault{address="0000:11:00.0",kind="Xid",model="A100"} 1.0' in metrics
    assert [cluster.fetch("n2", f"127.0.0.1:9400/{path}") for path in ("healthz", "readyz")] == ["ok\n"] * 2

    # A reset clears the counters, which is the evidence.
    eight.nvidia_state("0000:11:00.0", "")
    assert linked_pair("after") == (1, 4)
    until(lambda: cluster.condition("n2", "GPUsHealthy")["status"] == "True")
    assert cluster.events("n2").count(("GPURecovered", "A100 at 0000:11:00.0 is healthy again")) == 2
    assert cluster.container_of("before") == container


@pytest.mark.slow
def test_another_plugins_resource_is_left_to_it_and_taken_over_when_it_goes(cluster):
    def amd_state():
        return cluster.condition("n3", "GPUsOffered")["message"]

    program = [cluster.state / "n3/in", sys.executable, Path(__file__).with_name("other_plugin.py")]
    with subprocess.Popen([*program, "amd.com/dpx_nps1", "5"], stdin=subprocess.PIPE) as other:
        until(lambda: "another plugin serves amd.com/dpx_nps1" in amd_state())
        until(lambda: cluster.allocatable("n3", "amd.com/dpx_nps1") == 5)
        assert cluster.agent_log("n3").read_text().count("registered amd.com") == 1
        assert cluster.allocatable("n3", "nvidia.com/gpu.shared") == 4
        other.stdin.close()
    cluster.await_log("n3", "registered amd.com", times=2)
