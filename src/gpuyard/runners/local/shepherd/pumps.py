"""Moving a job's input and output while it runs, and waiting for room for the output."""

from __future__ import annotations

import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuyard.runners.local.shepherd.requests import ShepherdRequest
    from gpuyard.runners.local.shepherd.streams import Output, Streams

_INPUT_INTERVAL_S, _ROOM_INTERVAL_S = 0.5, 0.02
# How long output waits for room: for an attached client to take it, for the disk, and in any other case.
_WAIT_FOR_CLIENT_S, _WAIT_FOR_DISK_S, _WAIT_S = 900, 60, 5
# So much output may always use the disk's reserve.
_SMALL_OUTPUT_BYTES = 1 << 17


class Pumps:
    def __init__(self, request: ShepherdRequest, streams: Streams) -> None:
        self.failure: tuple[str, str] | None = None
        """The cause and the reason for which the job must be killed."""
        self._request, self._input, self._outputs = request, streams.input, streams.outputs

    @property
    def holds_output(self) -> bool:
        return any(output.held for output in self._outputs.values())

    def events(self) -> list[tuple[int, int]]:
        readers = [(output.reader, select.POLLIN) for output in self._outputs.values() if not output.held]
        return readers + self._input.events() if self._input else readers

    def due(self) -> list[float]:
        """When to look again, for what no file tells of."""
        if self.holds_output:
            return [time.monotonic() + _ROOM_INTERVAL_S]
        return [time.monotonic() + _INPUT_INTERVAL_S] if self._input and not self._input.has_ended else []

    def advance(self, is_alive: bool, is_stopping: bool) -> None:
        if self._input:
            self._input.advance()
            if self._input.was_read_past_cut:
                self.failure = self.failure or ("input", self._request["input_cut_off"])
        for output in self._outputs.values():
            # Once the job has ended, its pipe is emptied.
            while output.read():
                self._store(output, is_alive, is_stopping)
                if is_alive or output.held:
                    break

    def _store(self, output: Output, is_alive: bool, is_stopping: bool) -> None:
        """Store what the output holds. If there is no room for too long, it is lost and the job fails."""
        request, disk = self._request, os.fstatvfs(output.file)
        used = sum(
            os.fstat(each.file).st_blocks * 512 + each.dropped_bytes for each in self._outputs.values()
        )
        is_over_cap = used >= request["output_cap"]
        has_room = used < _SMALL_OUTPUT_BYTES or disk.f_bavail * disk.f_frsize >= request["disk_reserve"]
        if has_room and not is_over_cap:
            output.store()
        if not output.held:
            return
        if is_stopping or self.failure or output.dropped_bytes:
            patience_s = 0
        elif os.path.exists(f"{request['spool']}/attached"):
            patience_s = _WAIT_FOR_CLIENT_S
        else:
            patience_s = _WAIT_FOR_DISK_S if is_alive and not is_over_cap else _WAIT_S
        if time.monotonic() >= output.held_since + patience_s:
            output.drop()
            if is_over_cap and not is_stopping:
                self.failure = self.failure or ("output", request["over_cap"])
