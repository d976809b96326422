"""Waiting for the shepherd's children."""

from __future__ import annotations

import os
import select
import signal
import time
from operator import attrgetter

from gpuyard.runners.local.shepherd.kernel import set_handler, set_mask
from gpuyard.runners.local.shepherd.processes import PASSED_ON, signal_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable

KILL_INTERVAL_S = 0.1
USAGE = ("utime", "stime", "maxrss", "minflt", "majflt", "inblock", "oublock", "nvcsw", "nivcsw")
usage_of = attrgetter(*(f"ru_{name}" for name in USAGE))
_LONGEST_WAIT_S = 3600
_SET_MASK, _ALL_SIGNALS, _NO_SIGNALS = int(signal.SIG_SETMASK), b"\xff" * 128, bytes(128)

_wakeup = -1
"""The number of each signal that the shepherd gets arrives on this pipe."""


def listen_for_signals() -> None:
    """Each shepherd needs a pipe of its own, so it is not made before the fork."""
    global _wakeup
    _wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)


def fork() -> int:
    """A signal that reaches the child early acts on the child, and is not taken for one to the shepherd."""
    # The child copies each page that it touches, and the `signal` module's wrappers touch many.
    set_mask(_SET_MASK, _ALL_SIGNALS, None)
    try:
        if not (child := os.fork()):
            signal.set_wakeup_fd(-1)
            for number in PASSED_ON:
                set_handler(number, None)
        return child
    finally:
        set_mask(_SET_MASK, _NO_SIGNALS, None)


def wait_for(events: Iterable[tuple[int, int]], deadlines: Iterable[float]) -> dict[int, int]:
    """Sleep until a signal, one of the files' events or the first deadline, and return the events."""
    poll = select.poll()
    poll.register(_wakeup, select.POLLIN)
    for file, kinds in events:
        poll.register(file, kinds)
    wait_s = min(deadlines, default=float("inf")) - time.monotonic()
    return dict(poll.poll(max(0, min(wait_s, _LONGEST_WAIT_S)) * 1000))


def received_signals(ready: Container[int] | None = None) -> bytes:
    """`ready` is what `wait_for` has just returned."""
    try:
        return os.read(_wakeup, 1 << 16) if ready is None or _wakeup in ready else b""
    except BlockingIOError:
        return b""


def run_out(child: int, limit_s: float) -> int | None:
    """Wait for a child, and then kill all other descendants. Returns its status, or None if it was late."""
    deadline, status = time.monotonic() + limit_s, None
    is_late = False
    while True:
        try:
            pid, ended = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return None if is_late else status
        if pid:
            status = os.waitstatus_to_exitcode(ended) if pid == child else status
            continue
        is_late |= status is None and time.monotonic() >= deadline
        if is_late or status is not None:
            signal_all(signal.SIGKILL)
            deadline = time.monotonic() + KILL_INTERVAL_S
        wait_for((), [deadline])
        received_signals()
