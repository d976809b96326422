"""Each part of the cluster fails under two running arrays, of which one may be run again."""

import json
import re
import signal
import subprocess
from collections import Counter
from datetime import UTC, datetime

import pytest

from tests.lab.cluster_yard import ClusterYard
from tests.support.waiting import until
from tests.support.yard import assert_refused

pytestmark = pytest.mark.xdist_group("one lab at a time")

TASKS, GATED = 30, 10
# Tasks from GATED on wait at the gate, so that a fault meets pods that have each run several.
SCRIPT = f"""echo "$JOB_NAME $SGE_TASK_ID $HOSTNAME" >> runs; echo "out $SGE_TASK_ID"
[ $SGE_TASK_ID -lt {GATED} ] || until [ -e gate ]; do sleep 0.1; done
echo "end $SGE_TASK_ID"; echo $JOB_NAME >> ends"""


class Arrays:
    """`once` has one of n2's GPUs, and `again` the other three."""

    def __init__(self, queue):
        self.queue = queue
        queue.out("rm -f gate; : > runs; : > ends")
        common = f"-cwd -o /kept -j y -t 1-{TASKS} -l gpu=1"
        self.jobs = {"once": queue.qsub("once", SCRIPT, f"{common} -r n -tc 1 -l h=n2")}
        self.jobs["again"] = queue.qsub("again", SCRIPT, f"{common} -r y -tc 3")
        until(lambda: len(self.gated()) == 4)
        self.on_n2 = {(name, task) for name, task, node in self.gated() if node == "n2"}
        assert len(self.on_n2) == 2

    def runs(self):
        lines = (self.queue.shared / "runs").read_text().splitlines()
        return [(name, int(task), node) for name, task, node in map(str.split, lines)]

    def gated(self):
        return [each for each in self.runs() if each[1] >= GATED]

    def pods_on_n2(self):
        return [
            each["metadata"]["name"]
            for each in self.queue.objects("pods")
            if each["spec"]["nodeName"] == "n2"
        ]

    def open_gate(self):
        (self.queue.shared / "gate").touch()

    def await_gated_ends(self):
        until(lambda: len((self.queue.shared / "ends").read_text().split()) == 2 * (GATED - 1) + 4)

    def check(self, hit=(), reason=""):
        """Every task has ended once in the records. Of those that were hit, only the rerunnable ran again."""
        self.open_gate()
        for name, job in self.jobs.items():
            view = self.queue.client.wait(job, 120)
            lost = {task for each, task in hit if each == name}
            failed = len(lost) * (name == "once")
            assert (view["tasks"]["succeeded"], view["tasks"]["failed"]) == (TASKS - failed, failed), view
            runs, records = (
                Counter(task for each, task, _ in self.runs() if each == name),
                self.queue.records(job),
            )
            expected = {task: 1 + (task in lost and name == "again") for task in range(1, TASKS + 1)}
            assert runs == Counter(each["task"] for each in records) == expected
            assert {
                each["task"]
                for each in records
                if each["cause"] == "lost" and re.search(reason, each["reason"])
            } == lost
            for task in {GATED, GATED + 1, GATED + 2} - lost:
                assert self.queue.out(f"gpuyard logs {job}.{task}") == f"out {task}\nend {task}\n"


@pytest.fixture
def arrays(queue):
    until(lambda: not any(node["closed"] for node in queue.nodes().values()))
    return Arrays(queue)


def test_the_server_is_killed(arrays, queue):
    queue.kill_server()
    assert_refused(queue("serve"), "still has jobs in the namespace default")
    arrays.open_gate()
    arrays.await_gated_ends()
    queue.start_server()
    # And once more, at no particular moment.
    queue.kill_server()
    queue.start_server()
    arrays.check()


@pytest.mark.slow
def test_pods_are_deleted_while_no_server_runs(arrays, queue, lab):
    pods = arrays.pods_on_n2()
    queue.kill_server()
    lab.kubectl("delete", "pod", "--grace-period=1", *pods)
    queue.start_server()
    arrays.check(arrays.on_n2, "its pod has gone")


def test_the_api_server_is_down(arrays, queue, lab):
    lab.control("stop-apiserver")
    try:
        arrays.open_gate()
        arrays.await_gated_ends()
        until(lambda: "can't be reached" in (queue.jobs()[-1]["reason"] or ""))
    finally:
        lab.control("start-apiserver")
    arrays.check()


@pytest.mark.slow
def test_the_watch_expires_and_misses_a_deletion(arrays, queue, lab):
    pods = arrays.pods_on_n2()
    queue.server.send_signal(signal.SIGSTOP)
    try:
        # A new API server has no history from before its start, such as this change.
        lab.kubectl("annotate", "pod", *pods, "unseen=true")
        lab.kubectl("annotate", "node", "n3", "--overwrite", "unseen=true")
        lab.control("stop-apiserver")
        lab.control("start-apiserver")
        lab.kubectl("delete", "pod", "--grace-period=1", *pods)
    finally:
        queue.server.send_signal(signal.SIGCONT)
    until(lambda: "the watch of /api/v1/pods has expired" in queue.log())
    arrays.check(arrays.on_n2, "its pod has gone")


def test_pods_are_deleted(arrays, lab):
    lab.kubectl("delete", "pod", *arrays.pods_on_n2())
    arrays.check(arrays.on_n2, "its pod was deleted")


@pytest.mark.slow
def test_a_node_is_drained(arrays, queue, lab):
    try:
        lab.kubectl("drain", "n2", "--force", "--delete-emptydir-data")
        arrays.open_gate()
        assert queue.client.wait(arrays.jobs["again"])["state"] == "succeeded"
        assert (
            queue.client.request("GET", f"/v1/jobs/{arrays.jobs['once']}")["reason"] == "node n2 is cordoned"
        )
    finally:
        lab.kubectl("uncordon", "n2")
    arrays.check(arrays.on_n2, "its pod was evicted")


@pytest.mark.slow
def test_a_lost_nodes_tasks_run_again_only_once_it_is_fenced(arrays, queue, lab):
    again, pods = arrays.jobs["again"], arrays.pods_on_n2()
    lab.set_link("n2", "down")
    try:
        # What the node controller writes after 50 seconds of silence.
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        silent = {
            "type": "Ready",
            "status": "Unknown",
            "reason": "NodeStatusUnknown",
            "lastTransitionTime": now,
        }
        lab.kubectl(
            "patch",
            "node",
            "n2",
            "--subresource=status",
            "-p",
            json.dumps({"status": {"conditions": [silent]}}),
        )
        until(lambda: queue.nodes()["n2"]["closed"])
        # To delete a pod's record proves nothing about its processes.
        lab.kubectl("delete", "pod", "--force", *pods)
        arrays.open_gate()

        def view():
            return queue.client.request("GET", f"/v1/jobs/{again}")

        until(lambda: view()["tasks"]["succeeded"] == TASKS - 1 and "unreachable" in view()["reason"])
        assert max(Counter(each[:2] for each in arrays.runs()).values()) == 1
        lab.kubectl("taint", "node", "n2", "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
        assert queue.client.wait(again)["state"] == "succeeded"
    finally:
        lab.set_link("n2", "up")
        lab.kubectl("taint", "node", "n2", "node.kubernetes.io/out-of-service-")
        lab.restart_kubelet("n2")
    # Both are true, and the first that the server sees is recorded.
    arrays.check(arrays.on_n2, "its pod was deleted|its node n2 was lost")


def free_gpus(queue):
    return sum(gpu["free"] for node in queue.nodes().values() for gpu in node["gpus"])


def submit_for_all_gpus(queue, reason):
    """Submit a job for both GPUs of each node, and check that it waits for this reason."""
    jobs = [queue.qsub(model, "true", f"-l gpu=2,gpu_type={model}") for model in ("t4", "a100")]
    for job in jobs:
        assert reason in queue.client.request("GET", f"/v1/jobs/{job}")["reason"]
    return jobs


@pytest.mark.slow
def test_jobs_wait_for_an_unhealthy_gpu(queue, lab):
    def on_both_nodes(*arguments):
        for node in ("n1", "n2"):
            subprocess.run(lab.command(node, queue.folder.parent / node, "gpu", *arguments), check=True)

    on_both_nodes("disable", "0000:04:00.0", "--reason", "fan")
    try:
        until(lambda: free_gpus(queue) == 2)
        jobs = submit_for_all_gpus(queue, "unhealthy")
    finally:
        on_both_nodes("enable", "0000:04:00.0")
    assert [queue.client.wait(job)["state"] for job in jobs] == ["succeeded"] * 2


@pytest.mark.slow
def test_a_server_that_starts_while_the_api_server_is_down_takes_jobs_and_loses_none(arrays, queue, lab):
    queue.kill_server()
    lab.control("stop-apiserver")
    try:
        queue.start_server()
        assert queue.health().endswith("503")
        job = queue.qsub("meanwhile", "true", "-l gpu=1,gpu_type=t4")
        queue.await_reason("meanwhile", "Kubernetes can't be used")
        assert queue.client.wait(arrays.jobs["once"], 0)["state"] == "running"
        arrays.open_gate()
        arrays.await_gated_ends()
    finally:
        lab.control("start-apiserver")
    arrays.check()
    assert (queue.client.wait(job)["state"], queue.health()[-3:]) == ("succeeded", "200")


def test_the_pod_of_an_earlier_release_is_adopted_and_runs_its_arrays_next_task(
    queue, lab, release, tmp_path
):
    yard = ClusterYard(lab, tmp_path / "yard")
    script = """echo "$SGE_TASK_ID $(stat -c %Z.%i /gpuyard-kit)" >> runs; echo before
        until [ -e gate ]; do sleep 0.1; done; echo after; exit $SGE_TASK_ID"""
    try:
        yard.start_server(release / "gpuyard")
        job = yard.qsub("old", script, "-cwd -o /kept -j y -t 1-2 -tc 1 -l gpu=1,gpu_type=t4")
        until((yard.shared / "runs").exists)
        yard.kill_server()
        yard.start_server()
        (yard.shared / "gate").touch()
        yard.client.wait(job)
        records = sorted((each["task"], each["attempt"], each["exit_status"]) for each in yard.records(job))
        assert records == [(1, 1, 1), (2, 1, 2)]
        assert yard.out(f"gpuyard logs {job}.1") == "before\nafter\n"
        tasks, pods = zip(*map(str.split, (yard.shared / "runs").read_text().splitlines()), strict=True)
        assert (tasks, len(set(pods))) == (("1", "2"), 1)
        yard.assert_nothing_is_left()
    finally:
        yard.close()


@pytest.mark.slow
def test_jobs_wait_for_agents_that_are_down_also_after_a_restart_of_the_server(queue, lab):
    modes = {"n1": "dra", "n2": "device-plugin"}
    for node in modes:
        lab.stop_agent(node)
    try:
        # The kubelet does this itself after 30 seconds.
        lab.kubectl("delete", "resourceslices", "--field-selector=spec.nodeName=n1")
        until(lambda: not lab.allocatable("n2", "nvidia.com/gpu"))
        queue.kill_server()
        queue.start_server()
        submit_for_all_gpus(queue, "GPU agent or device plugin may be down")
        # A pod that reaches a node whose agent has only just returned can take over a minute to start.
        queue.out("qdel t4 a100")
    finally:
        for node, mode in modes.items():
            lab.start_agent(node, queue.folder.parent / node, "--mode", mode, "--interval", "30")
    until(lambda: free_gpus(queue) == 4)
