"""`Notifier`: hands notices to the administrator's command, without ever holding up the queue."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping

from gpuyard.batch.config.server import Config
from gpuyard.batch.notices import Message, Notices, message_about
from gpuyard.batch.state.job import Job
from gpuyard.common.background import start_background
from gpuyard.common.json_types import Json
from gpuyard.common.subprocesses import wait_or_kill
from gpuyard.common.text import printable

log = logging.getLogger(__name__)

MAX_WAITING = 10_000
_AT_ONCE = 8
_SHOWN_BYTES = 500


class Notifier:
    def __init__(self) -> None:
        self._notices, self._places = Notices(), asyncio.Semaphore(_AT_ONCE)
        self._unsent: set[asyncio.Task[None]] = set()
        self._latest: dict[int, asyncio.Task[None]] = {}
        """By job, so that each job's notices go out in order."""

    def tell(self, events: Iterable[Json], jobs: Mapping[int, Job], config: Config) -> None:
        for event in events if config.notify_command else ():
            job = jobs.get(event["job"])
            if job and job.spec.options.notices and (message := self._notices.message_for(job, event)):
                self._queue(message, config)

    def warn_of_idle_gpus(self, job: Job, warning: str, config: Config) -> None:
        """The owner need not have asked for this notice."""
        if config.notify_command:
            self._queue(message_about(job, "idle", warning), config)

    async def close(self, patience_s: float) -> None:
        """Give the unsent notices some time, and then drop them."""
        if self._unsent:
            _, late = await asyncio.wait(self._unsent, timeout=patience_s)
            for task in late:
                task.cancel()
            if late:
                log.error("the server stops; notices that are not sent: %d", len(late))
                await asyncio.wait(late)

    def _queue(self, message: Message, config: Config) -> None:
        if len(self._unsent) >= MAX_WAITING:
            log.error("the notice of job %d is dropped: notify_command is too slow", message.job)
            return
        task = start_background(self._send(message, config, self._latest.get(message.job)))
        self._latest[message.job] = task
        self._unsent.add(task)
        task.add_done_callback(self._unsent.discard)

    async def _send(self, message: Message, config: Config, earlier: asyncio.Task[None] | None) -> None:
        try:
            if earlier:
                await asyncio.wait([earlier])
            async with self._places:
                problem = await _run(message, config)
        except OSError as error:
            problem = f"could not be run: {error}"
        finally:
            if self._latest[message.job] is asyncio.current_task():
                del self._latest[message.job]
        if problem:
            log.error("the notice of job %d is not sent: notify_command %s", message.job, problem)


async def _run(message: Message, config: Config) -> str | None:
    """Returns what went wrong, if anything did."""
    # With files in place of pipes, a daemon that the command leaves behind, as `mail` does, delays nothing.
    with tempfile.TemporaryFile() as text, tempfile.TemporaryFile() as output:
        os.pwrite(text.fileno(), message.text.encode(errors="replace"), 0)
        process = await asyncio.create_subprocess_exec(
            *config.notify_command,
            stdin=text,
            stdout=output,
            stderr=output,
            cwd="/",
            env=os.environ | message.variables,
            start_new_session=True,
        )
        if (status := await wait_or_kill(process, config.notify_timeout_s)) is None:
            return f"was killed after {config.notify_timeout_s:g} s"
        said = printable(os.pread(output.fileno(), _SHOWN_BYTES, 0).decode(errors="replace").strip())
        return f"ended with status {status}: {said}" if status else None
