"""`ProcessMeter`: finds each attempt's processes, and measures their CPU time and memory."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuyard.batch.state.attempt import Attempt
from gpuyard.common.environment import ATTEMPT_VARIABLE
from gpuyard.common.units import MIB
from gpuyard.runners.local.cgroups import Cgroups
from gpuyard.runners.local.orphans import process_tag

_TICKS_PER_S, _PAGE_BYTES = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_TAG = re.compile(rb"Max file locks +([0-9]+)")
_NONCE = re.compile(rb"(?:^|\0)%b=([0-9a-f]+)\0" % ATTEMPT_VARIABLE.encode())
# The user and system time of a process, and of its ended children, among the fields after its name.
_TIMES = slice(11, 15)


class ProcessLoad(NamedTuple):
    cpu_cores: float | None
    memory_mib: float | None


class _Marks(NamedTuple):
    """What shows whose a process is. See orphans.py for the tag."""

    tag: int | None
    nonce: str | None
    is_final: bool


class ProcessMeter:
    def __init__(self, cgroups: Cgroups | None) -> None:
        self._cgroups = cgroups
        self._marks: dict[tuple[str, int], _Marks] = {}
        """By pid and by the inode of its folder, which differs if the pid is used again."""
        self._last: dict[str, tuple[float, float]] = {}
        """The time and CPU seconds at each attempt's last reading."""

    def read(self, attempts: Sequence[Attempt]) -> tuple[dict[str, ProcessLoad], dict[int, str]]:
        """Return the load of each attempt, and the attempt of each process. Attempts go by their nonces."""
        nonces = [attempt.nonce for attempt in attempts]
        # One user could copy the tag of another's job, but can't join its cgroup.
        cgroups = self._cgroups
        pids = {nonce: cgroups.processes(nonce) for nonce in nonces} if cgroups else self._by_marks(nonces)
        loads, last, self._last = {}, self._last, {}
        for attempt in attempts:
            then, cpu_s_then = last.get(attempt.nonce, (attempt.allocation.start, 0))
            now, loads[attempt.nonce] = time.time(), ProcessLoad(None, None)
            if (measured := _measure(pids[attempt.nonce])) and now > then:
                cpu_s, memory_mib = measured
                loads[attempt.nonce] = ProcessLoad(max(0, cpu_s - cpu_s_then) / (now - then), memory_mib)
                self._last[attempt.nonce] = now, cpu_s
        return loads, {pid: nonce for nonce, own in pids.items() for pid in own}

    def _by_marks(self, nonces: Sequence[str]) -> Mapping[str, list[int]]:
        pids: dict[str, list[int]] = {nonce: [] for nonce in nonces}
        by_tag: dict[int | None, str] = {process_tag(nonce): nonce for nonce in nonces}
        known, self._marks = self._marks, {}
        with os.scandir("/proc") as entries:
            keys = [(each.name, each.inode()) for each in entries if each.name.isdigit()]
        for key in keys:
            # A task's first process gets its marks just after the fork, so each process is read twice.
            if not (marks := known.get(key)) or not marks.is_final:
                marks = _read_marks(key[0], is_final=key in known)
            self._marks[key] = marks
            if (nonce := by_tag.get(marks.tag, marks.nonce)) in pids:
                pids[nonce].append(int(key[0]))
        return pids


def _read(pid: int | str, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""


def _read_marks(pid: str, is_final: bool) -> _Marks:
    tag, nonce = _TAG.search(_read(pid, "limits")), _NONCE.search(_read(pid, "environ"))
    return _Marks(int(tag[1]) if tag else None, nonce[1].decode() if nonce else None, is_final)


def _measure(pids: Iterable[int]) -> tuple[float, float] | None:
    """Return CPU seconds and MiB. Files and shared memory count once, as most processes map the same."""
    ticks, private, shared = 0, 0, []
    for pid in pids:
        # The name, in brackets, may itself hold brackets and spaces.
        words, pages = _read(pid, "stat").rpartition(b")")[2].split(), _read(pid, "statm").split()
        if words and pages:
            ticks += sum(map(int, words[_TIMES]))
            private += int(pages[1]) - int(pages[2])
            shared.append(int(pages[2]))
    return (ticks / _TICKS_PER_S, (private + max(shared)) * _PAGE_BYTES / MIB) if shared else None
