"""Prometheus metrics, worked out when they are asked for."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.views.nodes import NodeQueries
from gpuyard.batch.views.repairs import RepairQueries
from gpuyard.batch.views.usage import Period, UsageQueries

_ALL_DAYS = 100_000
_READ: tuple[tuple[str, str, Literal["used_gpu_hours", "energy_wh"]], ...] = (
    ("gpu_busy_seconds", "GPU time used so far.", "used_gpu_hours"),
    ("gpu_energy_joules", "The GPUs' energy so far.", "energy_wh"),
)


def _family(name: str, text: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"gpuyard_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class QueueMetrics(Collector):
    def __init__(self, dispatcher: Dispatcher, repairs: RepairQueries) -> None:
        self._dispatcher, self._repairs = dispatcher, repairs

    def collect(self) -> Iterator[Metric]:
        dispatcher = self._dispatcher
        jobs, tasks = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
        oldest = now = time.time()
        for job in dispatcher.state.jobs.values():
            queue = job.spec.account.queue
            jobs[queue, job.state] += 1
            tasks.update({(queue, "pending"): len(job.waiting), (queue, "running"): len(job.running)})
            if job.submitted_at < oldest and not job.running and dispatcher.state.jobs.ready(job):
                oldest = job.submitted_at
        yield _family("jobs", "Jobs that have not ended.", ("queue", "state"), jobs)
        yield _family("tasks", "Tasks that have not ended.", ("queue", "state"), tasks)
        yield _family(
            "longest_wait_seconds", "Of the jobs that wait only for resources.", (), {(): now - oldest}
        )
        totals: dict[tuple[str, ...], float] = {key: n for key, n in dispatcher.feed.totals.items() if n}
        yield _family("events_total", "Events since the server started.", ("type", "state"), totals)

        gpus: dict[tuple[str, ...], float] = {}
        slots: dict[tuple[str, ...], float] = {}
        for node in NodeQueries(dispatcher).nodes():
            slots |= {
                (node["name"], "free"): node["free_slots"],
                (node["name"], "used"): node["slots"] - node["free_slots"],
            }
            for gpu in node["gpus"]:
                shares = (
                    {"unavailable": 1} if gpu["problem"] else {"free": gpu["free"], "used": 1 - gpu["free"]}
                )
                for state, share in shares.items():
                    key = (node["name"], gpu["model"], state)
                    gpus[key] = gpus.get(key, 0) + share
        yield _family("gpus", "GPUs and MIG instances.", ("node", "model", "state"), gpus)
        yield from self._repairs.metrics()
        yield _family("slots", "CPU slots.", ("node", "state"), slots)
        rows = UsageQueries(dispatcher).rows(Period.of(_ALL_DAYS))
        used: dict[tuple[str, ...], float] = {
            (row["project"] or "", row["user"]): row["gpu_hours"] * 3600 for row in rows
        }
        yield _family("gpu_usage_seconds", "GPU time held so far.", ("project", "user"), used)
        for name, text, column in _READ:
            known = {(row["project"] or "", row["user"]): row[column] for row in rows}
            sums: dict[tuple[str, ...], float] = {who: n * 3600 for who, n in known.items() if n is not None}
            yield _family(name, text, ("project", "user"), sums)
        idle: dict[tuple[str, ...], float] = {(queue,): 0 for queue in dispatcher.config.all_queues}
        for live in dispatcher.stats.live.values():
            if live.idle_s(now):
                queue = live.attempt.job.spec.account.queue
                idle[queue,] = idle.get((queue,), 0) + live.attempt.allocation.gpus
        yield _family("idle_gpus", "GPUs of tasks that use none of theirs.", ("queue",), idle)
