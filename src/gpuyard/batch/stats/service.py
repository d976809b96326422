"""`StatsService`: takes a runner's samples, and holds attempts to their shares and to the idle policy."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Protocol

from gpuyard.batch.config.server import QueueConfig
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.state.attempt import Attempt
from gpuyard.batch.stats.idle import IdlePolicy
from gpuyard.batch.stats.recorder import LiveRecord
from gpuyard.common.background import start_background
from gpuyard.common.errors import StorageError
from gpuyard.common.sample_times import QUICK_S
from gpuyard.hardware.sampling.samples import HolderSample
from gpuyard.jobs.types import WHOLE
from gpuyard.scheduler.nodes import Grant

log = logging.getLogger(__name__)

_PLAIN_QUEUE = QueueConfig()


class SampleSource(Protocol):
    async def follow(self, service: "StatsService") -> None:
        """Pass samples to `service.take` until cancelled."""


class StatsService:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.recorder = dispatcher, dispatcher.stats
        self._idle = IdlePolicy(dispatcher)
        self._problem: str | None = None

    async def run(self, source: SampleSource) -> None:
        """No failure here stops the queue. What is unsaved is stored when this is cancelled."""
        following = start_background(source.follow(self))
        try:
            while True:
                await asyncio.sleep(min(self.dispatcher.config.sample_s, QUICK_S))
                if following.done():
                    following = start_background(source.follow(self))
                self.save()
                try:
                    self._idle.reclaim()
                except Exception:
                    log.exception("the idle policy failed")
        finally:
            following.cancel()
            self.save(everything=True)

    def save(self, everything: bool = False) -> None:
        try:
            self.recorder.save(everything)
            self._problem = None
        except StorageError as error:
            if self._problem != str(error):
                log.error("the jobs' figures are not stored yet: %s", error)
            self._problem = str(error)

    def is_running(self, attempt: Attempt) -> bool:
        job = self.dispatcher.state.jobs.get(attempt.job.id)
        current = job.running.get(attempt.task) if job else None
        return current is not None and current.nonce == attempt.nonce

    def take(
        self, attempt: Attempt, grant: Grant, samples: Sequence[HolderSample], interval_s: float
    ) -> None:
        """Take an attempt's samples from one host, oldest first."""
        dispatcher = self.dispatcher
        queue = dispatcher.config.queues.get(attempt.job.spec.account.queue, _PLAIN_QUEUE)
        # Whoever suspends a job knows that it holds its GPUs.
        idle_below = 0 if attempt.is_suspended else queue.idle_below_percent
        node = dispatcher.state.cluster.nodes.get(grant.node)
        cards = node.shape.cards.values() if node else ()
        live = self.recorder.add(attempt, grant, cards, samples, interval_s, idle_below)
        if live.ended_at or attempt.stop_signal:
            return
        if grant.share < WHOLE and (reason := _over_its_share(live, grant)):
            dispatcher.interrupt(attempt, "gpu_memory", reason)
        else:
            self._idle.check(live, queue)


def _over_its_share(live: LiveRecord, grant: Grant) -> str | None:
    for gpu in live.record.hosts[grant.node].gpus.values():
        # Only a figure from the job's own processes counts, never the whole card's.
        used_mib = gpu.last.memory_mib if gpu.last and gpu.last.part < 1 else None
        if used_mib and gpu.memory_mib and gpu.memory_mib * gpu.share < used_mib <= gpu.memory_mib:
            return (
                f"it went over its share of GPU memory: it had {used_mib:.0f} MiB on GPU {gpu.id}, and "
                f"{gpu.share:g} of that card is {gpu.memory_mib * gpu.share:.0f} MiB; ask for a larger share"
            )
    return None
