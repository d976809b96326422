"""Finding, signalling and measuring the shepherd's descendants, which are the job's processes."""

from __future__ import annotations

import os
import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
"""If the shepherd itself gets one of these, it ends the job with it."""
COMMAND_VARIABLE = "GPUYARD_COMMAND"
"""It tags a command's processes, also those that have left its session and lost their parent."""


def descendants() -> dict[int, tuple[int, int]]:
    """The parent and the session of each descendant. Parents come before their children."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as facts:
                # The name, in brackets, may itself hold brackets and spaces.
                words = facts.read().rpartition(b")")[2].split()
            children.setdefault(int(words[1]), []).append((int(name), int(words[3])))
        except (OSError, IndexError):
            continue
    family, parents = {}, [os.getpid()]
    for parent in parents:
        for pid, session in children.pop(parent, ()):
            family[pid] = parent, session
            parents.append(pid)
    return family


def of_commands(sessions: Mapping[str, int | None]) -> list[int]:
    """The processes of the commands with these names. None stands for a session that is to be left out."""
    tags = {f"{COMMAND_VARIABLE}={name}".encode() for name in sessions}
    leaders, found = set(sessions.values()), dict[int, None]()
    for pid, (parent, session) in descendants().items() if sessions else ():
        if pid in leaders or session in leaders or parent in found or not tags.isdisjoint(_environment(pid)):
            found[pid] = None
    return list(found)


def _environment(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/environ", "rb") as variables:
            return variables.read().split(b"\0")
    except OSError:
        return []


def handlers_of(pids: Iterable[int], number: int) -> list[int]:
    """Those that catch this signal."""
    found = []
    for pid in pids:
        try:
            with open(f"/proc/{pid}/status", "rb") as facts:
                mask = facts.read().rpartition(b"\nSigCgt:")[2].split()[0]
        except (OSError, IndexError):
            continue
        if int(mask, 16) >> (number - 1) & 1:
            found.append(pid)
    return found


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


def signal_all(number: int) -> None:
    signal_each(descendants(), number)


def uses_more_than(family: list[int], limit_mib: int) -> bool:
    """Tell whether the job is over its memory limit. The slow count of shared pages comes second."""
    for file, key in (("status", b"VmRSS:"), ("smaps_rollup", b"Pss:")):
        total_kib = 0
        for pid in family:
            try:
                with open(f"/proc/{pid}/{file}", "rb") as facts:
                    total_kib += sum(int(line.split()[1]) for line in facts if line.startswith(key))
            except OSError:
                continue
        if total_kib <= limit_mib << 10:
            return False
    return True
