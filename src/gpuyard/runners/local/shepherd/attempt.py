"""One attempt from its claim to its record: the prolog, the job, the clean-up and the epilog."""

from __future__ import annotations

import errno
import json
import os

from gpuyard.runners.local.shepherd.cleanup import clean_up
from gpuyard.runners.local.shepherd.control import Control
from gpuyard.runners.local.shepherd.errors import NotStartedError, describe
from gpuyard.runners.local.shepherd.hooks import run_hook
from gpuyard.runners.local.shepherd.kernel import libc
from gpuyard.runners.local.shepherd.launcher import Launcher
from gpuyard.runners.local.shepherd.start import read_request
from gpuyard.runners.local.shepherd.streams import Streams
from gpuyard.runners.local.shepherd.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import ShepherdRequest

_STATUS_VERSION = 3
_STATUS_BYTES = 4096
_FIRST_STATUS = json.dumps({"version": _STATUS_VERSION})


def run_attempt(request_file: int, control: int, launcher: Launcher) -> str | None:
    """Returns why the job could not start, if so. Its folder then has the spare's name, as proof."""
    request = read_request(request_file)
    try:
        os.rename(request["spare"], request["spool"])
    except OSError as error:
        return f"its folder in the spool can't be made: {error.strerror}"
    streams = Streams(request)
    try:
        _Attempt(request, request_file, Control(control), streams, launcher).run()
    except NotStartedError as obstacle:
        # Should this fail, the answer on the socket still tells a server that runs.
        libc.rename(os.fsencode(request["spool"]), os.fsencode(request["spare"]))
        return str(obstacle)
    finally:
        streams.close()
    return None


class _Attempt:
    def __init__(
        self, request: ShepherdRequest, file: int, control: Control, streams: Streams, launcher: Launcher
    ) -> None:
        self._request, self._request_file = request, file
        self._control, self._streams, self._launcher = control, streams, launcher
        self._facts: dict[str, object] = {"version": _STATUS_VERSION}

    def run(self) -> None:
        request = self._request
        try:
            self._status = self._streams.file("status", os.O_WRONLY | os.O_CREAT)
            self._write_status(_FIRST_STATUS)
            if failure := run_hook(request, "prolog"):
                self._record(node_failure=failure)
                raise NotStartedError(failure)
        except OSError as error:
            raise NotStartedError(describe(error)) from error
        was_killed = False
        try:
            if request["hooks"] and (number := self._control.early_stop()):
                self._record_end(exit_status=None, signal=number, cancelled=True, cause=None, reason=None)
            else:
                was_killed = self._run_job()
        finally:
            clean_up(request, was_killed)
            # It also undoes the prolog of a job that could not start.
            self._run_epilog()

    def _run_job(self) -> bool:
        """Run the job to its end and record that. Returns whether it failed or was stopped."""
        request, streams = self._request, self._streams
        try:
            streams.open()
            self._launcher.start(request, self._request_file, streams.job_ends)
        except OSError as error:
            self._launcher.dismiss()
            raise NotStartedError(describe(error)) from error
        supervisor = Supervisor(self._launcher, request, streams)
        supervisor.run(self._control)
        if setup_error := supervisor.setup_error:
            supervisor.cause, supervisor.reason = setup_error
        if supervisor.cause == "obstacle":
            raise NotStartedError(supervisor.reason)
        code = os.waitstatus_to_exitcode(supervisor.status or 0)
        killed_by = -code if code < 0 else None
        self._record_end(
            exit_status=None if setup_error else 128 + killed_by if killed_by else code,
            signal=killed_by,
            cancelled=supervisor.cancelled,
            cause=supervisor.cause,
            reason=supervisor.reason,
            usage=supervisor.usage,
            was_warned=supervisor.was_warned,
        )
        return bool(code or supervisor.cancelled or supervisor.cause)

    def _run_epilog(self) -> None:
        status = self._facts.get("exit_status")
        try:
            failure = run_hook(
                self._request, "epilog", GPUYARD_EXIT_STATUS="" if status is None else f"{status}"
            )
        except OSError as error:
            failure = f"the epilog could not be started: {error.strerror}"
        if failure:
            self._record(node_failure=failure)

    def _record_end(self, **facts: object) -> None:
        if not os.fstat(self._status).st_nlink:
            # Someone has deleted the attempt's files.
            os.makedirs(self._request["spool"], 0o700, exist_ok=True)
            self._status = self._streams.file("status", os.O_WRONLY | os.O_CREAT)
        is_whole = all(output.is_whole for output in self._streams.outputs.values())
        self._record(**{"usage": {}, "output_lost": not is_whole, **facts})

    def _record(self, **facts: object) -> None:
        self._facts |= facts
        self._write_status(json.dumps(self._facts))

    def _write_status(self, status: str) -> None:
        # Each write has the same length, so that the last one succeeds even if the job has filled the disk.
        text = status.encode().ljust(_STATUS_BYTES)
        if os.pwrite(self._status, text, 0) < len(text):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
