"""What keeps a server's history bounded: it deletes old output and old records, and sums up usage."""

import asyncio
import logging
import time

from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.streams import JobStreams
from gpuyard.common.errors import StorageError
from gpuyard.common.text import counted
from gpuyard.jobs.home import Home
from gpuyard.scheduler.policy import DAY_S, HOUR_S

log = logging.getLogger(__name__)

_JOBS_AT_A_TIME = 200
_NOTES_S = 30 * DAY_S


async def keep_house(dispatcher: Dispatcher, home: Home) -> None:
    while True:
        try:
            await tidy(dispatcher, home, time.time())
        except (StorageError, OSError) as error:
            log.error("old output and records stay for now: %s", error)
        await asyncio.sleep(HOUR_S)


async def tidy(dispatcher: Dispatcher, home: Home, now: float) -> None:
    store, config, streams = dispatcher.store, dispatcher.config, JobStreams(dispatcher, home)
    if periods := [days for days in (config.keep_output_days, config.keep_records_days) if days]:
        await streams.delete_output(None, [], min(periods) * DAY_S)
    with store.transaction():
        store.usage.sum_days(now)
    store.files.delete_notes(now - _NOTES_S)
    if config.keep_records_days:
        # These have files that nobody has fetched, and that could not be fetched without the record.
        with_files = set(await streams.spools_by_job())
        await _delete_records(dispatcher, now - config.keep_records_days * DAY_S, with_files)


async def _delete_records(dispatcher: Dispatcher, before: float, spared: set[int]) -> None:
    retention, count, last = dispatcher.store.retention, 0, (0.0, 0)
    while page := retention.expired(before, last, _JOBS_AT_A_TIME):
        last, jobs = page[-1], [job for _, job in page if job not in spared]
        is_done = not jobs
        while not is_done:
            began = time.monotonic()
            is_done = retention.delete_some(jobs)
            # The queue gets at least half of the time.
            await asyncio.sleep(time.monotonic() - began)
        count += len(jobs)
    if count:
        log.info("deleted the records of %s, as keep_records_days asks", counted(count, "job"))
