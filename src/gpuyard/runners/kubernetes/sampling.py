"""`ClusterSamples`: follows the agents' reports, and counts the GPUs that pods outside the queue hold."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from pydantic import ValidationError

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.stats.service import StatsService
from gpuyard.batch.stats.totals import GpuTotals
from gpuyard.common.json_types import Json
from gpuyard.common.sample_times import QUICK_S, SAMPLES_IN_A_REPORT, SETTLING_S
from gpuyard.hardware.sampling.samples import HolderSample
from gpuyard.jobs.types import WHOLE
from gpuyard.kube import load_report
from gpuyard.kube.load_report import LoadReport
from gpuyard.kube.watch import Key, Watch
from gpuyard.runners.kubernetes.nodes.source import ClusterNodes
from gpuyard.scheduler.nodes import Grant

log = logging.getLogger(__name__)

_LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{load_report.NAMESPACE}/leases"
# An agent reports within a step or two when one of the queue's pods has gone, but not if it is used again.
_REPORT_DELAY_S = 5
_MOST_CLOCK_LEAD_S = 60


class ClusterSamples:
    def __init__(self, nodes: ClusterNodes) -> None:
        self._cache, self._loads = nodes.cache, nodes.loads
        self._began = time.time()
        self._refused: set[str] = set()

    async def follow(self, service: StatsService) -> None:
        while not self._cache.is_loaded:
            await asyncio.sleep(QUICK_S)
        watch = Watch(self._cache.api, _LEASES, partial(self.lease_changed, service), load_report.KEY)
        async with asyncio.TaskGroup() as group:
            group.create_task(watch.follow())
            while True:
                sample_s, since = service.dispatcher.config.sample_s, time.time()
                service.recorder.late_s = SAMPLES_IN_A_REPORT * sample_s + _REPORT_DELAY_S
                await asyncio.sleep(min(sample_s, load_report.QUIET_REPORT_S))
                self.count_held_outside(service, since, time.time())

    def count_held_outside(self, service: StatsService, since: float, until: float) -> None:
        """This needs no agent, since the pods' requests and claims tell."""
        held = defaultdict[str, float](float)
        for host in self._cache.in_use():
            for gpu in host.details()["gpus"] if host.node and host.node.withheld else ():
                if holder := gpu.get("other_holder"):
                    held[holder.partition("/")[0]] += (host.offers[gpu["id"]].card.portion or WHOLE) / WHOLE
        service.recorder.hold_outside(held, since, until)

    def lease_changed(self, service: StatsService, key: Key, lease: Json | None) -> None:
        node = key[1].removeprefix(load_report.NAME_PREFIX)
        before = self._loads.reports.pop(node, None)
        if not (report := lease and self._read(node, lease)):
            return
        self._loads.reports[node] = report
        runs, host = self._runs_on(service, node), self._cache.hosts.get(node)
        for pod, samples in report.pods.items():
            for attempt, grant, ended_at in runs.get(pod, ()):
                begin = attempt.allocation.start + min(report.interval_s, SETTLING_S)
                end = min(ended_at, report.time)
                if own := [each for each in samples if begin <= each.time <= end]:
                    service.take(attempt, grant, own, report.interval_s)
            is_the_queues = pod.startswith(f"{self._cache.namespace}/gpuyard-")
            if not is_the_queues or (host and pod in host.tenants):
                # A report comes again when the watch starts anew.
                earlier = before.pods.get(pod) if before else None
                _count_outside(
                    service, pod, samples, earlier[-1].time if earlier else self._began, report.interval_s
                )

    def _read(self, node: str, lease: Json) -> LoadReport | None:
        try:
            report = LoadReport.model_validate_json(
                lease["metadata"].get("annotations", {}).get(load_report.KEY, "")
            )
            if report.time < time.time() + _MOST_CLOCK_LEAD_S:
                self._refused.discard(node)
                return report
            problem = "its clock is ahead of the server's; set both by NTP"
        except ValidationError:
            problem = "it can't be read; give the server and the agent the same release"
        if node not in self._refused:
            log.warning("the load that node %s reports is left out: %s", node, problem)
            self._refused.add(node)
        return None

    def _runs_on(self, service: StatsService, node: str) -> dict[str, list[tuple[Attempt, Grant, float]]]:
        """The attempts that run or have just run in each pod, with their grants and ends."""
        state = service.dispatcher.state
        running = (state.jobs[task.job].running[task.number] for task in state.cluster.grants_on(node))
        runs: dict[str, list[tuple[Attempt, Grant, float]]] = {}
        for attempt, ended_at in (
            *service.recorder.ended_on(node).items(),
            *((each, math.inf) for each in running),
        ):
            for rank, grant in enumerate(attempt.host_grants if attempt.may_have_run else ()):
                if grant.node == node:
                    pod = f"{self._cache.namespace}/{attempt.runner_handle}-{rank}"
                    runs.setdefault(pod, []).append((attempt, grant, ended_at))
        return runs


def _count_outside(
    service: StatsService, pod: str, samples: Sequence[HolderSample], counted_until: float, interval_s: float
) -> None:
    for sample in samples:
        seconds = sample.time - counted_until
        if seconds <= 0 or not sample.gpus:
            continue
        seconds = seconds if seconds <= 2 * interval_s else interval_s
        totals, counted_until = GpuTotals(sample.time - seconds, sample.time), sample.time
        for use in sample.gpus:
            if use.busy_percent is not None:
                totals.measured_s += seconds * use.part
                totals.busy_s += seconds * min(use.busy_percent / 100, use.part)
            if use.power_w is not None:
                totals.energy_j = (totals.energy_j or 0) + seconds * use.power_w
        service.recorder.count_outside(pod.partition("/")[0], totals)
