"""`gpuyard run`."""

import os
import signal
import threading
from queue import SimpleQueue
from typing import Annotated, Literal

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import say, write_output
from gpuyard.client.connection import Client
from gpuyard.client.context import caller_context, caller_stdin
from gpuyard.client.follow import Follower
from gpuyard.model.errors import GpuyardError
from gpuyard.model.spool import Stream


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="The program and its arguments.")
    ],
    gpus: Annotated[int, typer.Option(min=0, metavar="N", help="How many GPUs.")] = 1,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Only this model: a100, A100-80GB, 'RTX 4090', 10de:20b0.")
    ] = None,
    vendor: Annotated[
        Literal["nvidia", "amd", "intel"] | None, typer.Option(case_sensitive=False, help="Only this vendor.")
    ] = None,
    integrated: Annotated[bool, typer.Option("--integrated", help="Accept an integrated GPU.")] = False,
    slots: Annotated[int, typer.Option(min=1, metavar="N", help="How many CPU slots.")] = 1,
    name: Annotated[str | None, typer.Option(help="The job's name.", show_default="the program's")] = None,
    gpu_ids: Annotated[
        Literal["uuid", "index"] | None,
        typer.Option(help="How CUDA_VISIBLE_DEVICES names GPUs.", show_default="uuid, or as configured"),
    ] = None,
) -> None:
    """Wait for GPUs, run a command on them, and exit with its status.

    Example: gpuyard run --gpus 2 --model a100 -- python train.py
    """
    if not gpus and (model or vendor):
        raise typer.BadParameter("--model and --vendor need at least one GPU", param_hint="--gpus")
    request = {"gpus": gpus, "model": model, "vendor": vendor, "integrated": integrated, "slots": slots}
    submission = {"command": command, "name": name, "gpu_ids": gpu_ids, **request, **caller_context()}
    client = connect(to_submit=True)
    stopper = _Stopper(client)
    job = client.submit({**submission, "stdin": None if client.remote else caller_stdin()})
    stopper.watch(job["id"])
    if job["state"] == "pending":
        say(f"job {job['id']} is waiting: {job['reason']}")

    def write(stream: Stream, chunk: bytes) -> None:
        try:
            write_output(stream, chunk)
        except OSError as error:
            stopper.output_failed(error)

    job = Follower(client, job, write).follow()
    if stopper.received:
        raise typer.Exit(128 + stopper.received)
    if job["state"] == "cancelled" or job["reason"]:
        say(f"job {job['id']} {job['state']}" + (f": {job['reason']}" if job["reason"] else ""))
    # A cancelled job has not succeeded, even if its command ended with 0.
    raise typer.Exit(job["exit_status"] or int(job["state"] != "succeeded"))


class _Stopper:
    """Ends the job when this process is told to end. A second Ctrl-C kills it at once."""

    def __init__(self, client: Client) -> None:
        self.received: int | None = None
        self._client = client
        self._requests: SimpleQueue[str] = SimpleQueue()
        numbers = [signal.SIGINT, signal.SIGTERM]
        # Under nohup the job must outlive the terminal.
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, lambda number, _: self._request(number))

    def watch(self, job: int) -> None:
        """Signals that arrived while the job was being submitted take effect now."""
        threading.Thread(target=self._cancel, args=(job,), daemon=True).start()

    def output_failed(self, error: OSError) -> None:
        if not self.received:
            self._request(signal.SIGPIPE)
            if not isinstance(error, BrokenPipeError):
                say(f"can't write the job's output: {error.strerror}; the job is ended, see `gpuyard logs`")

    def _request(self, number: int) -> None:
        if number == signal.SIGINT:
            self._requests.put("KILL" if self.received else "INT")
        elif not self.received:
            # A closing terminal, or `timeout`, sends its signal twice; the job still gets its grace.
            self._requests.put("TERM")
        self.received = self.received or number

    def _cancel(self, job: int) -> None:
        try:
            while True:
                self._client.cancel(job, self._requests.get())
        except GpuyardError as error:
            say(f"{error}. Job {job} may go on; end it with `gpuyard cancel {job}`")
            os._exit(1)
