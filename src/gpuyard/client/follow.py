"""Following a job's output to its end, through restarts of the server."""

import base64
import time
from collections.abc import Callable

from gpuyard.client import embedded
from gpuyard.client.connection import Connection
from gpuyard.client.http import ServerGoneError, query
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.jobs.spool import STREAMS, Spool, Stream

_WAIT_S = 30
_POLL_S = 0.1
# Time for whoever stopped the server to start it again, with options of their own.
_RESTART_GRACE_S = 5
_RECONNECT_S = 60


def write_output(stream: Stream, chunk: bytes) -> None:
    """Write a job's output to this process's stream of the same name, byte for byte."""
    with open(1 if stream == "stdout" else 2, "wb", closefd=False) as file:
        file.write(chunk)


class Follower:
    """Reads the output that the server keeps for a job, and passes each chunk to `write`."""

    def __init__(
        self,
        client: Connection,
        job: Json,
        write: Callable[[Stream, bytes], None],
        task: int | None = None,
        *,
        is_attached: bool = False,
        on_attempt: Callable[[int], None] | None = None,
        on_reason: Callable[[str], None] = lambda _: None,
        start: tuple[int, dict[Stream, int]] | None = None,
    ) -> None:
        """With `on_attempt` it reads every run of the task, and if there are several, announces each."""
        self.job = job
        self._client = client
        self._write = write
        self._offsets = dict.fromkeys(STREAMS, 0)
        self._task = task
        self._attempt = 1 if on_attempt or is_attached else None
        self._is_attached, self._on_attempt, self._announced = is_attached, on_attempt, 0
        self._has_ended, self._on_reason = False, on_reason
        if start:
            self._attempt, self._offsets = start

    def catch_up(self) -> None:
        """Write the output that there is so far."""
        while self._write_answer(self._client.request("GET", self._path(wait_s=0))):
            pass

    def follow(self) -> Json:
        """Write all output, and return the job once it has ended."""
        last_answer = time.monotonic()
        while True:
            try:
                answer = self._client.request_once("GET", self._path(_WAIT_S), start=False)
            except ServerGoneError as error:
                if not self._client.remote and not self._client.home.is_system:
                    self._follow_without_server()
                elif time.monotonic() - last_answer > _RECONNECT_S + _WAIT_S:
                    raise GpuyardError(
                        f"{error}. Job {self.job['id']} may go on; see `gpuyard logs`"
                    ) from error
                time.sleep(_POLL_S)
                continue
            last_answer = time.monotonic()
            if not self._write_answer(answer) and self._has_ended:
                return self.job

    def _path(self, wait_s: int) -> str:
        stdout, stderr = self._offsets.values()
        where = query(stdout=stdout, stderr=stderr, task=self._task, attempt=self._attempt)
        where += "&attached=true" if self._is_attached else ""
        return f"/v1/jobs/{self.job['id']}/output{where}&state={self.job['state']}&wait={wait_s}"

    def _write_answer(self, answer: Json) -> bool:
        if self._attempt not in (None, answer["attempt"]):
            # The task is being run again.
            self._offsets = dict.fromkeys(STREAMS, 0)
        self.job, self._attempt, self._has_ended = answer["job"], answer["attempt"], answer["ended"]
        self._on_reason(self.job["reason"] or "")
        if self._on_attempt and answer.get("attempts", 1) > 1 and answer["attempt"] > self._announced:
            self._announced = answer["attempt"]
            self._on_attempt(self._announced)
        return self._write_chunks({stream: base64.b64decode(answer[stream]) for stream in STREAMS})

    def _write_chunks(self, chunks: dict[Stream, bytes]) -> bool:
        for stream, chunk in chunks.items():
            self._offsets[stream] += len(chunk)
            if chunk:
                self._write(stream, chunk)
        return any(chunks.values())

    def _follow_without_server(self) -> None:
        """Read the output from the spool while the server is stopped, and start one once the job ends."""
        home = self._client.home
        spool = Spool(home.spool, self.job["id"], self._attempt or 1, 1 if self._task is None else self._task)
        grace_ends = time.monotonic() + _RESTART_GRACE_S
        while not home.has_server():
            if not self._write_chunks(
                {stream: spool.read(stream, self._offsets[stream]) for stream in STREAMS}
            ):
                if not spool.has_shepherd() and time.monotonic() > grace_ends:
                    embedded.connect_or_start(home, self._client.snapshot).close()
                    return
                time.sleep(_POLL_S)


def read_output(client: Connection, job: Json, task: int | None = None) -> tuple[bytes, bytes]:
    """Return the stdout and stderr that the server has kept so far."""
    output = {stream: bytearray() for stream in STREAMS}
    Follower(client, job, lambda stream, chunk: output[stream].extend(chunk), task).catch_up()
    return bytes(output["stdout"]), bytes(output["stderr"])
