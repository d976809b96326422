"""Changes that stop machines wait for the queue's jobs, and for the GPUs that take over."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.platforms import specs
from tests.platforms.services.queue import Queue
from tests.support.requirements import require_program

ACCOUNTS = {"gke": "google", "gce": "google", "tke": "tke", "yaook": "cloud"}
NODES = {
    "gke": lambda google: [
        node for pool, sizes in google.sizes.items() for zone in sizes for node in google.nodes_of(pool, zone)
    ],
    "gce": lambda google: [f"{name}.{zone}.c.example-project.internal" for zone, name in google.instances],
    "tke": lambda tke: [each["node"]["LanIP"] for each in tke.machines.values() if "node" in each],
    "yaook": lambda cloud: [each["name"] for each in cloud.servers.values()],
}


@pytest.fixture
def queue(serve, monkeypatch):
    made = serve(Queue)
    monkeypatch.setenv("GPUYARD_SERVER", made.url)
    monkeypatch.setenv("GPUYARD_TOKEN", "dummy")
    yield made
    assert made.killed == set()


@pytest.fixture
def start(cli, request, queue):
    def apply(platform, changes=None):
        service = request.getfixturevalue(ACCOUNTS[platform])
        queue.machines = lambda: NODES[platform](service)
        gpu = {"pools.a.gpu": "T4", "pools.a.use": "passthrough"} if platform == "yaook" else {}
        specs.applied(cli, platform, service, gpu | (changes or {}))
        return service, queue.machines()

    return apply


def rename_pool(cli):
    cli.set({"pools.b": tomllib.loads(cli.spec.read_text())["pools"]["a"], "pools.a": None})


@pytest.mark.parametrize(
    "platform", ["tke", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gke", "gce", "yaook"))]
)
def test_a_pool_goes_once_its_replacement_works_and_its_jobs_have_ended(cli, queue, clock, start, platform):
    _, old = start(platform)
    rename_pool(cli)
    cli.outcomes()
    queue.without_gpus = set(queue.machines()[-1:])
    assert (
        "the GPUs of b: "
        in cli.fails("apply", "--yes", "--prune", "--wait", 1, saying="offers 0 of 1 GPU").text
    )
    assert (queue.were_drained, queue.machines()[:2]) == (set(), old)
    queue.drained[queue.without_gpus.pop()] = "a fan"
    cli.fails("apply", "--yes", "--prune", "--wait", 1, saying="is drained: a fan")
    queue.drained, queue.busy_until[old[0]] = {}, clock() + 4000
    cli.fails("apply", "--yes", "--prune", "--wait", 20, saying=f"gave up waiting for 1 task on {old[0]}")
    # GKE deletes a pool as a whole unless there is a kubeconfig.
    assert [each in queue.machines() for each in old] == [True, platform == "gke"]
    assert set(queue.drained) == set(old)
    queue.busy_until[old[0]] = clock() + 20
    cli.succeeds("apply", "--yes", "--prune")
    assert (set(old) & set(queue.machines()), len(queue.machines()), queue.drained, cli.changes()) == (
        set(),
        2,
        {},
        [],
    )


def test_no_old_machine_is_touched_until_a_kernel_gives_the_right_result(cli, queue, start, tmp_path):
    require_program("gcc")
    source = Path(__file__).parents[1] / "support/cuda_stand_in.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    _, old = start("tke", {"pools.a.nodes": 1})
    rename_pool(cli)
    queue.environment_of = lambda node: {"LD_LIBRARY_PATH": str(tmp_path), "STAND_IN_FAULT": "flip"}
    cli.fails(
        "apply", "--yes", "--prune", saying="a test kernel failed on 10.0.0.2: the kernel's result is wrong"
    )
    assert (queue.were_drained, queue.machines()[:1]) == (set(), old)
    queue.environment_of = lambda node: {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "10.0.0.2: a test kernel gave the right result" in cli.succeeds("apply", "--yes", "--prune").stderr
    assert queue.machines() == ["10.0.0.2"]


def test_machines_are_deleted_a_few_at_a_time(cli, queue, clock, start):
    google, old = start("gce", {"pools.a.nodes": 6})
    delete, times = google.delete_instance, []
    google.delete_instance = lambda *arguments: times.append(clock()) or delete(*arguments)
    cli.set({"pools.a.nodes": 1})
    cli.succeeds("apply", "--yes", "--shrink", "--at-once", 2)
    assert ([times.count(each) for each in sorted(set(times))], queue.were_drained) == (
        [2, 2, 1],
        set(old[1:]),
    )


def test_a_tke_pool_shrinks_by_its_idle_machines(cli, queue, clock, start):
    _, old = start("tke", {"pools.a.nodes": 3})
    queue.busy_until[old[2]] = clock() + 100_000
    cli.set({"pools.a.nodes": 1})
    assert (cli.outcomes("--shrink"), queue.machines(), cli.changes()) == ({"a": "done"}, old[2:], [])


def test_a_new_driver_waits_for_jobs_and_a_managers_drain_stays(cli, queue, clock, start):
    google, old = start("gke")
    queue.busy_until[old[0]], queue.drained[old[1]] = clock() + 40, "a fan"
    cli.set({"pools.a.gke.driver": "latest"})
    assert (cli.outcomes("--wait", 5)["a"][:15], google.calls["update_pool"]) == ("failed: gave up", 0)
    cli.set({"pools.a.gke.driver": None})
    assert (cli.outcomes(), queue.drained) == ({}, {old[1]: "a fan"})
    cli.set({"pools.a.gke.driver": "latest"})
    assert (cli.outcomes(), clock() > queue.busy_until[old[0]], queue.drained) == (
        {"a": "done"},
        True,
        {old[1]: "a fan"},
    )


def test_force_does_not_wait_and_a_queue_that_is_down_stops_a_deletion(cli, queue, clock, start):
    google, old = start("gce")
    cli.set({"pools.a.nodes": 1})
    queue.failure, queue.THROTTLE = lambda *_: (503, {"detail": "down"}, {}), ()
    queue.faults["nodes"] = ["throttle"] * 20
    assert (cli.outcomes("--shrink")["lab-a-2"][:6], len(google.instances)) == ("failed", 2)
    queue.faults["nodes"], queue.busy_until[old[1]] = [], clock() + 100_000
    assert (cli.outcomes("--shrink", "--force"), queue.killed) == ({"lab-a-2": "done"}, {old[1]})
    queue.killed = set()


def test_without_a_queue_the_plan_says_so_and_none_is_started(cli, google, tmp_path):
    specs.applied(cli, "gce", google)
    cli.set({"pools.a.nodes": 1})
    assert "apply can't wait for jobs" in cli.succeeds("apply", "--yes", "--shrink").stdout
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_tkgi_drains_only_the_pool_that_changes(cli, queue, clock, tkgi):
    specs.applied(cli, "tkgi", changes={"tkgi.chart": "none", "pools.b": {"gpu": "T4", "nodes": 1}})
    tkgi.set(nodes={"one": {"gpuyard.io/pool": "a"}, "two": {"gpuyard.io/pool": "b"}})
    queue.machines, queue.busy_until = (
        lambda: ["one", "two"],
        {"one": clock() + 100_000, "two": clock() + 120},
    )
    cli.set({"pools.a.nodes": 3})
    assert (cli.outcomes(), queue.were_drained) == ({"lab": "done"}, set())
    cli.set({"pools.b.cpus": 8})
    assert "1 task on two" in cli.outcomes("--wait", 10)["lab"]
    assert (cli.outcomes(), queue.were_drained, queue.drained) == ({"lab": "done"}, {"two"}, {})
    assert tkgi.writes().count("update-cluster") == 2
