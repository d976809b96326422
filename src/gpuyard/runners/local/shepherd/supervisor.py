"""Following a started job until no process of it is left, and enforcing its limits."""

from __future__ import annotations

import os
import select
import signal
import time

from gpuyard.runners.local.shepherd.children import (
    KILL_INTERVAL_S,
    USAGE,
    received_signals,
    usage_of,
    wait_for,
)
from gpuyard.runners.local.shepherd.commands import Commands
from gpuyard.runners.local.shepherd.control import PAUSES, Control
from gpuyard.runners.local.shepherd.processes import (
    PASSED_ON,
    descendants,
    handlers_of,
    signal_all,
    signal_each,
    uses_more_than,
)
from gpuyard.runners.local.shepherd.pumps import Pumps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuyard.runners.local.shepherd.launcher import Launcher
    from gpuyard.runners.local.shepherd.requests import ControlMessage, Limits, ShepherdRequest
    from gpuyard.runners.local.shepherd.streams import Streams

_MEMORY_INTERVAL_S = 1.0


class Supervisor:
    def __init__(self, launcher: Launcher, request: ShepherdRequest, streams: Streams) -> None:
        self.status: int | None = None
        self.cancelled = self.was_warned = False
        self.cause: str | None = None
        self.reason: str | None = None
        self.setup_error: tuple[str, str] | None = None
        self.usage: dict[str, float] = {}
        self._job = 0
        """The pid of the job's first process, once the launcher has started that."""
        self._launcher, self._request, self._started_at = launcher, request, time.monotonic()
        self._pumps, self._commands = Pumps(request, streams), Commands(request)
        self._is_stopping = False
        self._ended_with: set[int] = set()
        """The signals that have been sent to end the job."""
        self._deadlines: dict[str, float] = {}
        self._warnings: list[tuple[float, str, str]] = []
        """When each warning that is still to come is due, its signal and its target."""
        self._warned: set[tuple[str, str]] = set()
        self._set_time_limits(request["time_limits"])
        if request["memory_mib"]:
            self._deadlines["memory"] = self._started_at + _MEMORY_INTERVAL_S

    def run(self, control: Control) -> None:
        pumps, commands = self._pumps, self._commands
        try:
            while True:
                if control.messages:
                    control.messages = [each for each in control.messages if not self._obey(each)]
                ready = self._wait(control)
                for number in (signals := received_signals(ready)):
                    if number in PASSED_ON:
                        self._is_stopping = True
                        self._end(number)
                is_alive = self._reap(signal.SIGCHLD in signals)
                pumps.advance(is_alive, self._is_stopping or bool(self.cause))
                if pumps.failure and not self.cause:
                    self.cause, self.reason = pumps.failure
                    self._end(signal.SIGKILL)
                commands.advance(ready, is_alive)
                if not (is_alive or pumps.holds_output or commands.are_being_read):
                    return
        finally:
            commands.close()

    def _wait(self, control: Control) -> dict[int, int]:
        """Act on what is due, and sleep until there is more to do. Returns the files' events."""
        pumps, commands = self._pumps, self._commands
        due = pumps.due() + commands.due()
        if self._deadlines or self._warnings:
            self._check_deadlines()
            due += self._deadlines.values()
            due += [each[0] for each in self._warnings if self._has_started]
        events = [
            (control.file, select.POLLIN),
            *self._launcher.events(),
            *pumps.events(),
            *commands.events(),
        ]
        if control.file in (ready := wait_for(events, due)):
            control.read()
        return ready

    @property
    def _has_started(self) -> bool:
        return bool(self._job) or self.status is not None

    def _processes(self) -> list[int]:
        """Until the job has started, the launcher stands for it, and may hang on the job's files."""
        return [pid for pid in descendants() if pid != self._launcher.pid or not self._has_started]

    def _obey(self, message: ControlMessage) -> bool:
        """Returns False if the message must wait until the job has started."""
        if "stop" in message and message["stop"] not in PAUSES:
            self.cancelled |= self.status is None
            self._is_stopping = True
            self._end(message["stop"])
        elif "time_limits" in message:
            if not self._ended_with:
                self._set_time_limits(message["time_limits"])
        elif not self._has_started:
            return False
        elif "stop" in message:
            signal_each(self._processes(), message["stop"])
        elif "signal" in message:
            self._deliver(*message["signal"])
        elif "listen" in message:
            self._commands.listen(self._job)
        return True

    def _deliver(self, name: str, target: str) -> None:
        number = signal.Signals[f"SIG{name}"]
        if target == "steps":
            self._commands.signal_steps(number)
        elif target == "job":
            signal_each(self._processes(), number)
        elif target == "handlers":
            signal_each(handlers_of(pids := self._processes(), number) or pids, number)
        elif self.status is None:
            signal_each([self._job], number)

    def _set_time_limits(self, limits: Limits) -> None:
        self._limits, ran_s = limits, time.monotonic() - self._started_at
        self._deadlines.pop("runtime", None)
        if limits["runtime_s"]:
            self._deadlines["runtime"] = self._started_at + limits["runtime_s"]
        # A warning that a shorter limit has made overdue is sent at once, but not twice.
        self._warnings = []
        for after_s, name, target in sorted(limits["warnings"]):
            if after_s > ran_s or (name, target) not in self._warned:
                self._warnings.append((self._started_at + after_s, name, target))

    def _reap(self, has_sigchld: bool) -> bool:
        """Collect the children that have ended, and return whether any remains."""
        had_ended = self.status is not None
        self._hear_launcher()
        if self.status is None and self._launcher.pid and not has_sigchld:
            return True
        if self.status is not None and self._launcher.pid:
            if not self._ended_with and self._launcher.can_stay():
                return False
            self._launcher.dismiss()
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                # A child of the launcher may have had its last word after the launcher had died.
                self._hear_launcher()
                return False
            if not pid:
                break
            if pid == self._launcher.pid:
                self._lose_launcher(status)
                continue
            self._count(usage_of(usage))
            if pid == self._job and self.status is None:
                self.status = status
            else:
                self._commands.note_exit(pid, status)
        if self.status is not None and not had_ended:
            # What a job leaves behind would keep using GPUs that now go to the next job.
            self._deadlines = {name: due for name, due in self._deadlines.items() if name == "kill"}
            # A second TERM could interrupt a process that is saving its work after the first.
            if signal.SIGTERM not in self._ended_with:
                self._end(signal.SIGTERM)
            self._commands.end_with_job()
        return True

    def _hear_launcher(self) -> None:
        reports = self._launcher.reports()
        self.setup_error = reports.get("failure", self.setup_error)
        if "job" in reports:
            self._job = reports["job"]
            self._launcher.leave_cgroups()
            # It may have started just after these were sent.
            for number in self._ended_with:
                signal_each(self._processes(), number)
        if "status" in reports:
            self.status = reports["status"]
            self._count(reports["usage"])

    def _lose_launcher(self, status: int) -> None:
        """A job that it has started is now the shepherd's child."""
        self._launcher.pid = 0
        self._hear_launcher()
        if self.status is not None:
            return
        if self._job not in descendants():
            self.status = status
        elif os.WIFSIGNALED(status) and not (self._request["user"] or self._ended_with):
            # A signal to the job's parent is meant for the shepherd, if its sender may signal that too.
            os.kill(os.getpid(), os.WTERMSIG(status))

    def _count(self, more: Sequence[float]) -> None:
        usage = dict(zip(USAGE, more, strict=True))
        for name, before in self.usage.items():
            usage[name] = max(usage[name], before) if name == "maxrss" else usage[name] + before
        self.usage = usage | {"utime": round(usage["utime"], 6), "stime": round(usage["stime"], 6)}

    def _end(self, number: int) -> None:
        """Signal all of the job's processes, and follow up with KILL after a grace period."""
        self._ended_with.add(number)
        self._warnings, self._commands.is_job_stopping = [], True
        # The owner may have stopped the launcher, which would then never report.
        signal_each(descendants() if number == signal.SIGKILL else self._processes(), number)
        signal_all(signal.SIGCONT)
        delays = {int(signal.SIGKILL): KILL_INTERVAL_S, signal.SIGUSR2: self._request["notify_s"]}
        due = time.monotonic() + delays.get(number, self._request["grace_s"])
        self._deadlines["kill"] = min(due, self._deadlines.get("kill", due))

    def _check_deadlines(self) -> None:
        while self._has_started and self._warnings and self._warnings[0][0] <= time.monotonic():
            _, name, target = self._warnings.pop(0)
            self._warned.add((name, target))
            self.was_warned = True
            self._deliver(name, target)
        for name in [name for name, due in self._deadlines.items() if due <= time.monotonic()]:
            del self._deadlines[name]
            if name == "kill":
                self._end(signal.SIGKILL)
            elif name == "runtime":
                number = signal.Signals[f"SIG{self._limits['limit_signal']}"]
                if number not in self._ended_with:
                    self._exceed(name, f"run time of {self._limits['runtime_s']} s", number)
            elif uses_more_than(self._processes(), limit_mib := self._request["memory_mib"]):
                self._exceed(name, f"{limit_mib} MiB of memory", signal.SIGKILL)
            else:
                self._deadlines[name] = time.monotonic() + _MEMORY_INTERVAL_S

    def _exceed(self, cause: str, limit: str, number: int) -> None:
        if not self.cause:
            self.cause, self.reason = cause, f"it went over its {limit}"
        self._end(number)
