"""What jobs and plain pods use, from the agents' samples to the server's figures."""

import json
import subprocess

import pytest
from pytest import approx  # noqa: PT013

from tests.lab.cluster_yard import ClusterYard
from tests.stats.readings import reading
from tests.support.machines import FakeMachine
from tests.support.waiting import until

pytestmark = [pytest.mark.xdist_group("one lab at a time"), pytest.mark.slow]

T4, AMD = ["0000:04:00.0", "0000:05:00.0"], "0000:06:00.0"


@pytest.fixture(scope="module")
def served(lab, tmp_path_factory):
    """n1 has two T4 through DRA, and n2 has an MI210 through the device plugin."""
    folder = tmp_path_factory.mktemp("stats")
    subprocess.run(lab.agent_command("n3", "", "--withdraw"), check=True)
    yard = ClusterYard(lab, folder / "yard")
    yard.n1, yard.n2 = (FakeMachine(folder / node, real_nodes=True) for node in ("n1", "n2"))
    for address in T4:
        yard.n1.nvidia(address, "1eb8", "Tesla T4", 15360)
    yard.n2.amd(AMD, "740f", 64)
    yard.n2.write(f"sys/bus/pci/devices/{AMD}/gpu_busy_percent", 50)
    yard.n2.write(f"sys/bus/pci/devices/{AMD}/hwmon/hwmon0/power1_average", 180_000_000)
    lab.start_agent("n1", yard.n1.root, "--mode", "dra", "--dcgm-names", "--listen", "127.0.0.1:9400")
    lab.start_agent("n2", yard.n2.root)
    yard.home.config.write_text(f"sample_s = 0.3\n{yard.config()}")
    yard.start_server()
    until(lambda: sum(gpu["free"] for node in yard.nodes().values() for gpu in node["gpus"]) == 3)
    yield yard
    yard.close()
    lab.clear()
    lab.kubectl("delete", "deviceclass", "gpu.gpuyard.io")


def stats_of(queue, job):
    return queue.client.request("GET", f"/v1/jobs/{job}/stats")


def tiles_of(queue, node):
    return queue.client.request("GET", f"/dashboard/data/node?name={node}")["gpus"]


def test_jobs_and_plain_pods_are_measured_under_dra_and_the_device_plugin(queue, lab):
    for address, busy in zip(T4, (80, 0), strict=True):
        queue.n1.nvidia_state(address, reading(busy, 36))
    job = queue.qsub("train", "until [ -e done ]; do sleep 0.1; done", "-cwd -l gpu=2")
    lab.create_pod("plain", "sleep 600 & wait", {"amd.com/gpu": 1}, {})

    def plain():
        rows = queue.client.request("GET", "/v1/usage")["usage"]
        return next(
            (row for row in rows if row["user"] == "namespace:default" and row["used_gpu_hours"]), None
        )

    row = until(plain)
    assert (row["used_gpu_hours"] / row["measured_gpu_hours"], row["gpus_now"]) == approx((0.5, 1))
    assert row["energy_wh"] > 0
    # For five minutes, the kubelet also lists the devices of an earlier test's plugin.
    until(lambda: [gpu["utilization"] for gpu in tiles_of(queue, "n2") if "utilization" in gpu] == [50])
    until(lambda: stats_of(queue, job)["cpu_seconds"])
    until(lambda: [gpu["state"] for gpu in tiles_of(queue, "n1")] == ["busy", "idle"])
    assert queue.nodes()["n1"]["used_memory_bytes"] > 100 << 20
    (pod,) = (each["metadata"]["name"] for each in queue.pods_of(job))
    metrics = lab.fetch("n1", "127.0.0.1:9400/metrics").splitlines()
    assert [line[-5:] for line in metrics if line.startswith("DCGM_FI_DEV_GPU_UTIL") and pod in line] == [
        " 80.0",
        "} 0.0",
    ]
    status = subprocess.run(lab.command("n1", queue.n1.root, "gpu", "status"), capture_output=True, text=True)
    assert status.stdout.count(f"pod default/{pod}") == 2, status.stderr
    lab.kubectl("delete", "pod", "plain")
    other = queue.qsub("amd", "until [ -e done ]; do sleep 0.1; done", "-cwd -l gpu=1")
    (gpu,) = until(lambda: (gpus := stats_of(queue, other)["gpus"]) and gpus[0]["measured_s"] and gpus)
    assert (gpu["address"], gpu["mean_busy_percent"], gpu["mean_power_w"]) == (AMD, 50, 180)
    (queue.shared / "done").touch()
    queue.wait_for("train", "succeeded")
    stats = json.loads(queue.out(f"gpuyard stats {job} --json"))
    figures = [
        (each["address"], each["mean_busy_percent"], each["peak_memory_mib"]) for each in stats["gpus"]
    ]
    assert sorted(figures) == [(T4[0], 80, 512), (T4[1], 0, 512)]
    assert stats["gpus"][0]["energy_wh"] == approx(stats["gpus"][0]["measured_s"] / 100, rel=0.01)
    assert stats["peak_memory_mib"] > 0
    assert stats["advice"][0].startswith("1 of 2 GPUs was never used")


def test_a_fraction_is_held_to_its_memory_by_its_pods_processes(queue, lab):
    seconds = {"greedy": 601, "modest": 602}
    jobs = {
        name: queue.qsub(name, f"exec sleep {each}", "-l gpu=0.25,h=n1") for name, each in seconds.items()
    }
    # The driver gives the node's pids.
    pids = {
        name: int(until(lambda each=each: lab.on_node("n1", f"pgrep -xf 'sleep {each}' || :")))
        for name, each in seconds.items()
    }
    (address,) = {queue.job(name)["assigned_gpus"][0]["id"] for name in jobs}
    queue.n1.nvidia_state(address, reading(50, 60, {pids["greedy"]: 5000, pids["modest"]: 3000}))
    assert "it had 5000 MiB" in queue.wait_for("greedy", "failed")["reason"]
    assert stats_of(queue, jobs["modest"])["gpus"][0]["peak_memory_mib"] == 3000
    assert queue.job("modest")["state"] == "running"
