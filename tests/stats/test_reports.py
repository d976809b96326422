"""How the server takes the agents' reports. tests/lab/test_stats.py has the whole path."""

import time
from types import SimpleNamespace

from pytest import approx  # noqa: PT013

from gpuyard.hardware.sampling.samples import GpuUse, HolderSample
from gpuyard.jobs.types import ExitResult
from gpuyard.kube.load_report import KEY, HostLoad, LoadReport, lease_of
from gpuyard.runners.kubernetes.nodes.loads import NodeLoads
from gpuyard.runners.kubernetes.sampling import ClusterSamples
from tests.batch.queue import with_queue
from tests.stats.queue import Sampled

GPU, POD = "0000:17:00.0", "jobs/gpuyard-1-abc-0"


class Reported(Sampled):
    def __init__(self, queue):
        super().__init__(queue)
        self.samples = ClusterSamples(
            SimpleNamespace(cache=SimpleNamespace(namespace="jobs", hosts={}), loads=NodeLoads())
        )
        self.samples._began -= 1000
        self.dispatcher.stats.late_s = 35

    async def start_in_the_pod(self, ago_s):
        job = await self.start(ago_s, gpus=1)
        self.queue.attempt(job).runner_handle = "gpuyard-1-abc"
        return job

    def lease(self, pod, busy_by_age, node="n0", lead_s=0):
        now = time.time() + lead_s
        samples = [
            HolderSample(now - age, [GpuUse(GPU, 1, busy, 1, 360)]) for age, busy in busy_by_age.items()
        ]
        host = HostLoad(load=0, used_memory_bytes=0, swap_bytes=0, used_swap_bytes=0)
        return lease_of(
            node, "", LoadReport(time=now, interval_s=10, host=host, gpus={}, pods={pod: samples})
        ).to_dict()

    def send(self, lease):
        self.samples.lease_changed(self.service, ("", lease["metadata"]["name"]), lease)


@with_queue
async def test_late_samples_of_a_pod_that_is_used_again_go_to_the_task_that_ran_then(queue):
    reported = Reported(queue)
    first = await reported.start_in_the_pod(45)
    queue.dispatcher.attempt_exited(queue.attempt(first), ExitResult(0), time.time() - 15)
    await queue.step()
    second = await reported.start_in_the_pod(15)
    reported.send(reported.lease(POD, {50: 5, 30: 90, 20: 90, 14.5: 90, 10: 20, 0: 20}))
    reported.dispatcher.stats.late_s = 0
    reported.service.save()
    figures = [reported.stats(job)["gpus"][0] for job in (first, second)]
    assert [(each["address"], each["mean_busy_percent"]) for each in figures] == [(GPU, 90), (GPU, 20)]
    assert [each["energy_wh"] for each in figures] == approx([3, 1.5], abs=0.2)
    assert [key.job for key in reported.dispatcher.stats.live] == [second]


@with_queue
async def test_a_plain_pods_report_counts_once_however_often_it_comes(queue):
    reported = Reported(queue)
    lease = reported.lease("web/server", {20: 50, 18: 50, 8: 50})
    for _ in range(2):
        reported.send(lease)
    (totals,) = reported.dispatcher.stats.totals(0, time.time()).values()
    assert (totals.measured_s, totals.busy_s, totals.energy_j) == approx((22, 11, 22 * 360))


@with_queue
async def test_a_report_from_another_node_or_a_wrong_clock_or_a_newer_agent_is_left_out(queue, caplog):
    reported = Reported(queue)
    job = await reported.start_in_the_pod(30)
    reported.send(reported.lease(POD, {0: 0}, node="n1"))
    for _ in range(2):
        reported.send(reported.lease(POD, {0: 0}, lead_s=3600))
    newer = reported.lease(POD, {0: 0}, node="n2")
    newer["metadata"]["annotations"][KEY] = '{"version": 2}'
    reported.send(newer)
    assert reported.stats(job)["gpus"][0]["mean_busy_percent"] is None
    assert [message.rpartition("; ")[2] for message in caplog.messages] == [
        "set both by NTP",
        "give the server and the agent the same release",
    ]
