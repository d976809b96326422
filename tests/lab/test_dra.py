"""DRA, and changing from one mode to the other, with a real scheduler, kubelet and containerd."""

import json
import subprocess

import pytest

from tests.lab.probe import NVIDIA_SHARED, PROBE, own_nodes, probe
from tests.support.machines import FakeMachine
from tests.support.waiting import until
from tests.support.yard import assert_refused

pytestmark = pytest.mark.xdist_group("one lab at a time")

P100, K80 = "gpu-0000-04-00-0", "gpu-0000-05-00-0"
ON_N1 = {"kubernetes.io/hostname": "n1"}
AT_LEAST_40_GIB = 'device.capacity["gpu.gpuyard.io"].memory.compareTo(quantity("40Gi")) >= 0'


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    """An A100 in two MIG devices, a P100, a K80, an MI210, and three V100s of which two are linked."""
    machine = FakeMachine(tmp_path_factory.mktemp("box"), real_nodes=True)
    machine.nvidia("0000:03:00.0", "20b0", "NVIDIA A100-SXM4-40GB", 40960)
    machine.mig("0000:03:00.0", "3g.20gb", "2g.10gb")
    machine.nvidia("0000:04:00.0", "15f8", "Tesla P100-PCIE-16GB", 16280, numa=1)
    machine.nvidia("0000:05:00.0", "102d", "Tesla K80", 11441)
    for bus in ("06", "07", "08"):
        machine.nvidia(f"0000:{bus}:00.0", "1db6", "Tesla V100-PCIE-32GB", 32768)
    machine.nvlink_pairs([(3, 5)])
    machine.amd("0000:27:00.0", "740f", 64)
    return machine


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "agent.toml"
    file.write_text('mode = "dra"')
    return file


@pytest.fixture(scope="module")
def started(lab, box, config):
    lab.start_agent("n1", box.root, "--config", config)
    yield lab
    lab.clear()
    lab.kubectl("delete", "deviceclass", "gpu.gpuyard.io")


@pytest.fixture
def cluster(started):
    until(lambda: len(started.devices("n1")) == 8)
    yield started
    started.kubectl("delete", "pods,resourceclaims", "--all")


def test_claims_select_on_a_mixed_node_and_pods_open_only_their_own(cluster):
    assert cluster.devices("n1")[P100] == {
        "name": P100,
        "capacity": {"memory": {"value": "16280Mi"}},
        "attributes": {
            "type": {"string": "gpu"},
            "vendor": {"string": "nvidia"},
            "model": {"string": "P100"},
            "address": {"string": "0000:04:00.0"},
            "uuid": {"string": "GPU-15f80000-0000-0000-0000-000000000001"},
            "architecture": {"string": "Pascal"},
            "profile": {"string": ""},
            "computeCapability": {"version": "6.0.0"},
            "driverVersion": {"version": "470.256.2"},
            "numaNode": {"int": 1},
            "linkGroup": {"string": "0000:04:00.0"},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:04"},
            "resource.kubernetes.io/pciBusID": {"string": "0000:04:00.0"},
        },
    }
    cluster.create_claiming_pod("p100", PROBE, "n1", 'gpu.model == "P100"')
    cluster.create_claiming_pod("large", PROBE, "n1", AT_LEAST_40_GIB)
    linked = [{"matchAttribute": "gpu.gpuyard.io/linkGroup"}]
    capable = 'gpu.computeCapability.compareTo(semver("7.0.0")) >= 0'
    cluster.create_claiming_pod("pair", PROBE, "n1", capable, count=2, constraints=linked)
    any_device = {"selectors": [{"cel": {"expression": 'device.driver == "gpu.gpuyard.io"'}}]}
    cluster.create(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "DeviceClass",
            "metadata": {"name": "any"},
            "spec": any_device,
        }
    )
    cluster.create_claiming_pod("mig", PROBE, "n1", 'gpu.profile == "2g.10gb"', device_class="any")

    assert probe(cluster, "p100")[1] == {"nvidia1", *NVIDIA_SHARED}
    assert probe(cluster, "large")[1] == {"kfd", "dri/card1", "dri/renderD128"}
    assert own_nodes(cluster, "pair") == {"nvidia3", "nvidia5"}
    assert own_nodes(cluster, "mig") == {"nvidia0", "nvidia-caps/nvidia-cap21", "nvidia-caps/nvidia-cap22"}
    assert json.loads(cluster.on_node("n1", "cat /run/cdi/gpuyard-agent-gpu.json"))["cdiVersion"] == "0.5.0"
    assert cluster.allocatable("n1", "amd.com/gpu") == 0


def test_nothing_is_written_while_nothing_changes(cluster, box):
    until(lambda: cluster.condition("n1", "GPUsOffered")["status"] == "True")

    def rounds_from_now(count):
        start = len(cluster.agent_requests())
        until(lambda: cluster.agent_requests()[start:].count(("get", "nodes")) >= count)
        return cluster.agent_requests()[start:]

    rounds_from_now(1)
    # Load goes only into the node's Lease.
    box.nvidia_state("0000:04:00.0", "<utilization><gpu_util>97 %</gpu_util></utilization>")
    assert {verb for verb, kind in rounds_from_now(3) if kind != "leases"} <= {"get", "list", "watch"}


def test_a_failed_gpu_leaves_its_slice_and_comes_back(cluster, box):
    box.log("NVRM: Xid (PCI:0000:03:00): 119, pid=7, name=python, Timeout waiting for RPC from GSP")
    until(lambda: len(cluster.devices("n1")) == 6)
    assert not [name for name in cluster.devices("n1") if "0000-03" in name]
    subprocess.run(cluster.command("n1", box.root, "gpu", "enable", "0000:03:00.0"), check=True)
    until(lambda: len(cluster.devices("n1")) == 8)


def test_a_second_agent_is_refused(cluster, box):
    second = cluster.agent_command("n1", box.root, "--mode", "device-plugin")
    assert_refused(subprocess.run(second, capture_output=True, text=True), "another gpuyard agent")


@pytest.mark.slow
def test_a_gpu_has_one_name_at_a_time_while_the_mode_changes(cluster, config):
    cluster.create_claiming_pod("claimer", PROBE, "n1", 'gpu.model == "P100"')
    assert own_nodes(cluster, "claimer") == {"nvidia1"}

    config.write_text("model_resources = true")
    until(lambda: cluster.allocatable("n1", "gpuyard.io/k80") == 1 and not cluster.slices("n1"))
    assert cluster.allocatable("n1", "gpuyard.io/p100") == 0
    until(
        lambda: (
            "default/claimer still holds it as gpu.gpuyard.io"
            in cluster.condition("n1", "GPUsOffered")["message"]
        )
    )
    cluster.create_pod("limiter", PROBE, {"gpuyard.io/k80": 1}, ON_N1)
    assert own_nodes(cluster, "limiter") == {"nvidia2"}
    # This ends only if the claim is still unprepared.
    cluster.kubectl("delete", "pod", "claimer")
    cluster.await_log("n1", "P100 at 0000:04:00.0 is offered as gpuyard.io/p100")

    config.write_text('mode = "dra"')
    assert K80 not in until(lambda: cluster.devices("n1"))
    cluster.kubectl("delete", "pod", "limiter")
    until(lambda: K80 in cluster.devices("n1"))


def test_bad_settings_on_reload_leave_the_last_good_ones(cluster, config):
    config.write_text('mode = "device-plugins"')
    reason = 'mode: must be device-plugin or dra; did you mean "device-plugin"?'
    until(lambda: any(reason in message for _, message in cluster.events("n1")))
    assert len(cluster.devices("n1")) == 8
    config.write_text('mode = "dra"')


def test_no_device_is_offered_before_the_kubelet_knows_the_driver(cluster, box):
    subprocess.run(withdraw := cluster.agent_command("n2", "", "--withdraw"), check=True)
    cluster.on_node("n2", "kill -STOP $(cat /run/kubelet.pid)")
    try:
        cluster.start_agent("n2", box.root, "--mode", "dra", awaited="labels from gpuyard")
        assert not cluster.devices("n2")
    finally:
        cluster.on_node("n2", "kill -CONT $(cat /run/kubelet.pid)")
    until(lambda: P100 in cluster.devices("n2"))
    cluster.stop_agent("n2")
    subprocess.run(withdraw, check=True)
