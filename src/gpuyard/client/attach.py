"""Running a job in the foreground: its output is shown here, and a signal to this process ends it."""

import os
import signal
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from gpuyard.client.connection import Connection
from gpuyard.client.fetch import bring_back
from gpuyard.client.follow import Follower, write_output
from gpuyard.client.stdin import InputSender, input_fields
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.jobs.folders import FETCH_NOTICE
from gpuyard.jobs.spool import Stream
from gpuyard.jobs.types import BEING_STARTED, IDLE_WARNING

_SILENT_S = 2


class Attachment:
    """Submits a job and cancels it on Ctrl-C, SIGTERM or SIGHUP. A second Ctrl-C kills it at once."""

    def __init__(self, client: Connection, say: Callable[[str], None]) -> None:
        self.received: int | None = None
        self._client, self._say, self._is_idle = client, say, False
        self._asked_at: float | None = None
        """When the request was sent that the server has yet to answer."""
        self._requests: SimpleQueue[str] = SimpleQueue()
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Under nohup the job must outlive the terminal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda number, _: self._on_signal(number))

    def submit(self, body: Json, with_input: bool = False) -> Json:
        """`with_input` gives the job this process's standard input."""
        self._asked_at = time.monotonic()
        body = body | input_fields(self._client) if with_input else body
        job, self._asked_at = self._client.submit(body), None
        if body.get("stdin_stream"):
            threading.Thread(target=InputSender(self._client, job["id"]).run, daemon=True).start()
        # Signals that arrived while the job was being submitted take effect now.
        threading.Thread(target=self._cancel, args=(job["id"],), daemon=True).start()
        for warning in job["warnings"]:
            if warning != FETCH_NOTICE:
                self._say(f"warning: {warning}")
        if job["state"] == "pending" and job["reason"] != BEING_STARTED:
            self._say(f"job {job['id']} is waiting: {job['reason']}")
        return job

    def follow(self, job: Json) -> Json:
        return Follower(
            self._client, job, self._write, is_attached=True, on_reason=self._warn_if_idle
        ).follow()

    def _warn_if_idle(self, reason: str) -> None:
        was_idle, self._is_idle = self._is_idle, reason.startswith(IDLE_WARNING)
        if self._is_idle and not was_idle:
            self._say(f"warning: {reason}")

    def status(self, job: Json) -> int:
        """Return the status that this process should exit with, now that the job has ended."""
        bring_back(self._client, job)
        if self.received:
            return 128 + self.received
        if job["state"] == "cancelled" or job["reason"]:
            self._say(f"job {job['id']} {job['state']}" + (f": {job['reason']}" if job["reason"] else ""))
        # A cancelled job has not succeeded, even if its command ended with 0.
        return int(job["exit_status"] or job["state"] != "succeeded")

    def _write(self, stream: Stream, chunk: bytes) -> None:
        try:
            write_output(stream, chunk)
        except OSError as error:
            if not self.received:
                self._on_signal(signal.SIGPIPE)
                if not isinstance(error, BrokenPipeError):
                    problem = f"can't write the job's output: {error.strerror}"
                    self._say(f"{problem}; the job is ended, see `gpuyard logs`")

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            if self.received and (asked_at := self._asked_at) and time.monotonic() > asked_at + _SILENT_S:
                self._say("the server does not answer. The job may go on; see `gpuyard jobs`")
                os._exit(128 + number)
            self._requests.put("KILL" if self.received else "INT")
        elif not self.received:
            # A closing terminal, or `timeout`, sends its signal twice; the job still gets its grace.
            self._requests.put("TERM")
        self.received = self.received or number

    def _cancel(self, job: int) -> None:
        try:
            while True:
                stop_signal, self._asked_at = self._requests.get(), time.monotonic()
                self._client.cancel(job, stop_signal)
                self._asked_at = None
        except GpuyardError as error:
            self._say(f"{error}. Job {job} may go on; end it with `gpuyard cancel {job}`")
            os._exit(1)
