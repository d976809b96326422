"""Samples for a queue over a fake runner. Its attempts' starts are moved back, so that no test waits."""

import time

from gpuyard.batch.stats.service import StatsService
from gpuyard.batch.views.stats import StatsQueries
from gpuyard.batch.views.usage import Period, UsageQueries
from gpuyard.hardware.sampling.samples import GpuUse, HolderSample

INTERVAL_S = 10


class Sampled:
    def __init__(self, queue):
        self.queue, self.dispatcher = queue, queue.dispatcher
        self.service = StatsService(self.dispatcher)

    async def start(self, ago_s, **options):
        """Submit a job that starts at once, as if it had done so that long ago."""
        job = await self.queue.submit(**options)
        attempt, cluster = self.queue.attempt(job), self.dispatcher.state.cluster
        attempt.allocation = cluster.remove(attempt.allocation.task)._replace(start=time.time() - ago_s)
        cluster.add(attempt.allocation)
        with self.dispatcher.store.transaction():
            self.dispatcher.store._execute(
                "UPDATE attempt SET started_at = ? WHERE job = ?", attempt.allocation.start, job
            )
        return job

    def feed(self, job, times, *gpus, cores=None, memory_mib=None):
        """A sample at each of these seconds after its start. Each GPU is the figures of a `GpuUse`."""
        attempt = self.queue.attempt(job)
        for grant in attempt.host_grants:
            uses = [
                GpuUse(card, grant.share / 1000, *each) for card, each in zip(grant.cards, gpus, strict=True)
            ]
            samples = [HolderSample(attempt.allocation.start + at, uses, cores, memory_mib) for at in times]
            self.service.take(attempt, grant, samples, INTERVAL_S)

    def stats(self, job, caller=None, number=None):
        return StatsQueries(self.dispatcher).stats(caller or self.queue.service.caller, job, None, number)

    def usage(self, since=0, until=None):
        return {row["user"]: row for row in UsageQueries(self.dispatcher).rows(Period.of(1, since, until))}


def every(first, last):
    return range(first, last + 1, INTERVAL_S)
