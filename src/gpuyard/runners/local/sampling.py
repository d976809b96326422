"""`LocalSamples`: samples the attempts on this machine."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing

from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.state.nodes import whole_gpu
from gpuyard.batch.stats.service import StatsService
from gpuyard.common.sample_times import QUICK_S, SETTLING_S
from gpuyard.hardware.inventory import Gpu
from gpuyard.hardware.sampling.attribution import attribute
from gpuyard.hardware.sampling.sampler import GpuSampler
from gpuyard.hardware.sampling.samples import Extras, GpuUse, HolderSample
from gpuyard.jobs.types import WHOLE
from gpuyard.runners.local.cgroups import Cgroups
from gpuyard.runners.local.foreign_use import may_have_open
from gpuyard.runners.local.node import LocalNode
from gpuyard.runners.local.process_use import ProcessMeter


class LocalSamples:
    def __init__(self, machine: LocalNode, snapshot: str | None, cgroups: Cgroups | None) -> None:
        self._machine, self._snapshot = machine, snapshot
        self._gpus, self._processes = GpuSampler(snapshot), ProcessMeter(cgroups)

    async def follow(self, service: StatsService) -> None:
        dispatcher, sampled_at, pause_s = service.dispatcher, 0.0, 0.0
        with closing(self._gpus):
            while True:
                await asyncio.sleep(pause_s)
                running, interval_s = dispatcher.state.attempts(), dispatcher.config.sample_s
                if any(each.allocation.grants[0].share < WHOLE for each in running):
                    interval_s = min(interval_s, QUICK_S)
                old_enough = [each for each in running if _is_old_enough(each, interval_s)]
                # A job's first sample comes early, so that a short one has figures too.
                has_new = any(each.gpus and each.id not in service.recorder.live for each in old_enough)
                if has_new or (old_enough and time.monotonic() >= sampled_at + interval_s):
                    sampled_at = time.monotonic()
                    samples = await asyncio.to_thread(self.read, running)
                    for attempt in filter(service.is_running, old_enough):
                        service.take(attempt, attempt.host_grants[0], [samples[attempt.nonce]], interval_s)
                if not any(each.gpus for each in running):
                    self._gpus.close()
                due_in_s = sampled_at + interval_s - time.monotonic()
                pause_s = min(due_in_s if due_in_s > 0 else interval_s, QUICK_S)

    def read(self, attempts: Sequence[Attempt]) -> dict[str, HolderSample]:
        """Return a sample of each attempt, by its nonce."""
        parts: dict[str, dict[str, float]] = {}
        for attempt in attempts:
            grant = attempt.allocation.grants[0]
            for card in grant.cards:
                parts.setdefault(card, {})[attempt.nonce] = grant.share / WHOLE
        held = set(map(whole_gpu, parts))
        gpus = {gpu.id: gpu for gpu in self._machine.gpus if gpu.id in held}
        is_shared = any(part < 1 for holders in parts.values() for part in holders.values())
        readings, now = self._gpus.read(list(gpus.values()), Extras(processes=is_shared)), time.time()
        loads, owners = self._processes.read(attempts)
        uses: dict[str, list[GpuUse]] = {attempt.nonce: [] for attempt in attempts}
        for card, holders in parts.items():
            reading = readings.get(card)
            pids = [each.pid for each in reading.processes if each.pid in owners] if reading else []
            own = {pid: owners[pid] for pid in pids if self._can_be_on(pid, gpus.get(whole_gpu(card)))}
            for nonce, use in attribute(card, reading, holders, own.get).items():
                uses[nonce].append(use)
        return {nonce: HolderSample(now, own, *loads[nonce]) for nonce, own in uses.items()}

    def _can_be_on(self, pid: int, gpu: Gpu | None) -> bool:
        return gpu is not None and (bool(self._snapshot) or may_have_open(pid, gpu))


def _is_old_enough(attempt: Attempt, interval_s: float) -> bool:
    least_s = min(interval_s, SETTLING_S) if attempt.gpus else interval_s
    return time.time() >= attempt.allocation.start + least_s
