"""`StatsQueries`: what an attempt has done with its GPUs, processors and memory."""

import time

from gpuyard.batch.caller import Caller
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.job import Job
from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.batch.stats.advice import gpu_advice, host_advice, least_measured_s
from gpuyard.batch.stats.curve import Curve
from gpuyard.batch.stats.record import AttemptRecord, GpuRecord, HostRecord
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.hardware.pci import parse_address
from gpuyard.jobs.types import WHOLE, AttemptId
from gpuyard.scheduler.nodes import GLOBAL, Grant
from gpuyard.scheduler.policy import HOUR_S

JSON_VERSION = 1


class StatsQueries:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def stats(self, caller: Caller, job_id: int, task: int | None, number: int | None) -> Json:
        """The summary is accounting, which every user may see. The curves are for the owner and managers."""
        job, recorder = self._dispatcher.job(job_id), self._dispatcher.stats
        task = min(job.running, default=job.spec.first_task) if task is None else task
        if task not in job.spec.tasks:
            raise NotFoundError(f"job {job.id} has no task {task}; `qstat -t` lists them")
        runs = self._dispatcher.store.history.last_attempt(job.id, task)
        if number is not None and not 1 <= number <= runs:
            raise NotFoundError(f"job {job.id} has no run {number}; it has had {runs}")
        run = self._run(job, task, number or runs)
        record = recorder.record(AttemptId(job.id, task, number or runs))
        is_owners, running = caller.may_manage(job.owner), job.running.get(task)
        grants = [grant for grant in run["grants"] if grant.node != GLOBAL]
        gpus = [(grant.node, gpu) for grant in grants for gpu in _gpus_of(grant, record, run["gpus"])]
        cpu_s, peak_mib = _cpu_and_memory(list(record.hosts.values()), run["usage"])
        ran_s = (run["ended_at"] or time.time()) - run["started_at"] if grants else 0
        # While it runs, its CPU time is known only up to its last sample.
        cpu_known_s = (
            ran_s if run["ended_at"] else max((each.until_s for each in record.hosts.values()), default=0)
        )
        cores = cpu_s / cpu_known_s if cpu_s is not None and cpu_known_s > 0 else None
        slots, asked_mib = (
            sum(grant.slots for grant in grants),
            max((each.memory_mib for each in grants), default=0),
        )
        cpu_part = cores / slots if cores is not None and slots else None
        telling_s = least_measured_s(
            ran_s, max((each.interval_s for each in record.hosts.values()), default=0)
        )
        return {
            "version": JSON_VERSION,
            "id": job.id,
            "name": job.name,
            "owner": job.owner,
            "task": task if job.spec.is_array else None,
            "attempt": number or runs or None,
            "attempts": runs,
            "started_at": run["started_at"],
            "ended_at": run["ended_at"],
            "job_ended_at": job.ended_at,
            "ran_s": ran_s if grants else None,
            "slots": slots,
            "gpus": [_gpu_view(node, gpu, is_owners) for node, gpu in gpus],
            "cpu_seconds": _rounded(cpu_s),
            "mean_cpu_cores": _rounded(cores),
            "peak_memory_mib": _rounded(peak_mib),
            "hosts": [_host_view(name, host, is_owners) for name, host in record.hosts.items()],
            "advice": [
                *gpu_advice(
                    [gpu for _, gpu in gpus], telling_s, cpu_part, self._dispatcher.config.gpu_fractions
                ),
                *host_advice(slots, cores, ran_s, asked_mib, peak_mib),
            ],
            "warning": recorder.idle_warning(running)
            if running and is_owners and not run["ended_at"]
            else None,
        }

    def _run(self, job: Job, task: int, number: int) -> Json:
        if (attempt := job.running.get(task)) and attempt.number == number:
            start, grants = attempt.allocation.start, attempt.allocation.grants
            return {
                "started_at": start,
                "ended_at": None,
                "grants": grants,
                "gpus": attempt.gpus,
                "usage": {},
            }
        history = self._dispatcher.store.history
        if ended := history.ended_runs(job.id, (task, number - 1), task, 1) if number else []:
            gpus = next(each for each in history.attempts_of(job.id, [task]) if each["attempt"] == number)
            return ended[0] | {"gpus": gpus["assigned_gpus"]}
        return {"started_at": None, "ended_at": None, "grants": (), "gpus": [], "usage": {}}

    def holders(self, node: str) -> list[Json]:
        """Which job holds each GPU of a node. Under a device plugin, the address is known once it runs."""
        state, holders = self._dispatcher.state, []
        for task, grant in state.cluster.grants_on(node).items():
            job = state.jobs[task.job]
            attempt = job.running[task.number]
            record = self._dispatcher.stats.record(attempt.id)
            holder = {"job": job.id, "task": task.number if job.spec.is_array else None}
            holder_name = {"name": job.name, "owner": job.owner, "share": grant.share / WHOLE}
            holders += [
                {"address": _address(gpu), **holder, **holder_name}
                for gpu in _gpus_of(grant, record, attempt.gpus)
            ]
        return holders


def _gpus_of(grant: Grant, record: AttemptRecord, assigned: list[Json]) -> list[GpuRecord]:
    """The records of a grant's GPUs, and empty ones for those that have never been sampled."""
    host = record.hosts.get(grant.node)
    sampled = list(host.gpus.values()) if host else []
    facts = {each["id"]: each for each in assigned if each.get("node", grant.node) == grant.node}
    others = [
        facts.get(card, {"id": card}) for card in grant.cards if all(card != gpu.card for gpu in sampled)
    ]
    return sampled + [
        GpuRecord(
            each.get("address") or each["id"],
            each["id"],
            grant.share / WHOLE,
            each.get("model"),
            None,
            None,
            None,
        )
        for each in others
    ]


def _cpu_and_memory(hosts: list[HostRecord], usage: Json) -> tuple[float | None, float | None]:
    """The figures at a task's end cover only its first host, and samples miss its last moments."""
    sampled = [host.cpu_s for host in hosts if host.cpu_s is not None]
    times = [sum(sampled)] if sampled else []
    times += [usage["utime"] + usage["stime"]] if "utime" in usage else []
    peaks = [*(host.peak_memory_mib for host in hosts), usage.get("maxrss", 0) / 1024]
    return max(times, default=None), max(filter(None, peaks), default=None)


def _address(gpu: GpuRecord) -> str | None:
    return parse_address(whole_gpu(gpu.id))


def _gpu_view(node: str, gpu: GpuRecord, with_curves: bool) -> Json:
    energy_j = gpu.energy_j
    return {
        "address": _address(gpu),
        "node": node,
        "model": gpu.model,
        "mig": gpu.mig,
        "share": gpu.share,
        "memory_mib": gpu.memory_mib,
        "measured_s": _rounded(gpu.measured_s),
        "mean_busy_percent": _rounded(100 * gpu.busy_s / gpu.measured_s) if gpu.measured_s else None,
        "peak_busy_percent": gpu.peak_busy_percent,
        "peak_memory_mib": _rounded(gpu.peak_memory_mib),
        "mean_power_w": None if energy_j is None else _rounded(energy_j / gpu.powered_s),
        "energy_wh": None if energy_j is None else round(energy_j / HOUR_S, 6),
        "curves": _curves(gpu.curves) if with_curves else None,
    }


def _host_view(name: str, host: HostRecord, with_curves: bool) -> Json:
    return {
        "node": name,
        "cpu_seconds": _rounded(host.cpu_s),
        "peak_memory_mib": _rounded(host.peak_memory_mib),
        "curves": _curves(host.curves) if with_curves else None,
    }


def _curves(curves: dict[str, Curve]) -> Json:
    return {name: curve.to_json() for name, curve in curves.items()}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
