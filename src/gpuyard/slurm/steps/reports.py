"""What srun says about its tasks, in Slurm's words."""

import os
import signal
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.jobs.commands import CommandExit

_CAUSES = {
    "runtime": " DUE TO TIME LIMIT",
    "preempted": " DUE TO PREEMPTION",
    "rerun": " DUE TO JOB REQUEUE",
    "hardware": " DUE TO NODE FAILURE",
}


def say(line: str) -> None:
    """With --pty the terminal is raw, and a line feed alone does not go back to the first column."""
    with suppress(OSError):
        os.write(2, printable(line).encode() + (b"\r\n" if os.isatty(2) else b"\n"))


def inform(command: str, values: Json, message: str) -> None:
    if "quiet" not in values:
        say(f"{command}: {message}")


def exit_status(exits: Collection[CommandExit]) -> int:
    """The highest status. That of a task that a signal has ended counts before any other."""
    return max(exits, key=lambda each: (bool(each.signal), each.status)).status


def exit_lines(failures: Mapping[int, CommandExit], hosts: Sequence[str]) -> Iterator[str]:
    groups: dict[tuple[str, CommandExit], list[int]] = {}
    for rank, result in sorted(failures.items()):
        # As in a shell, whoever caused these two knows of them already.
        if result.signal not in (signal.SIGINT, signal.SIGPIPE):
            groups.setdefault((hosts[rank], result), []).append(rank)
    for (host, result), ranks in groups.items():
        how = signal.strsignal(result.signal) if result.signal else f"Exited with exit code {result.status}"
        yield f"{host}: {_tasks(ranks)}: {how}"


def state_lines(exits: Mapping[int, CommandExit], tasks: int) -> Iterator[str]:
    states = {
        "running": [rank for rank in range(tasks) if rank not in exits],
        "exited": sorted(rank for rank, result in exits.items() if not result.status),
        "exited abnormally": sorted(rank for rank, result in exits.items() if result.status),
    }
    return (f"{_tasks(ranks)}: {state}" for state, ranks in states.items() if ranks)


def cancel_notice(step: str, host: str, cause: str) -> str:
    now = time.strftime("%Y-%m-%dT%H:%M:%S")
    return f"slurmstepd: error: *** STEP {step} ON {host} CANCELLED AT {now}{_CAUSES.get(cause, '')} ***"


def _tasks(ranks: Sequence[int]) -> str:
    return f"task {ranks[0]}" if len(ranks) == 1 else f"tasks {','.join(_ranges(ranks))}"


def _ranges(ranks: Iterable[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        first, *others = (rank for _, rank in run)
        yield f"{first}-{others[-1]}" if others else str(first)
