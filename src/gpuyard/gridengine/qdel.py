"""usage: qdel [-f] [-u users] job[.tasks]|name|pattern [-t tasks] ...

Ends jobs, or takes them out of the queue.

Example: qdel 7 8.1-10
"""

from __future__ import annotations

from gpuyard.common.json_types import Json
from gpuyard.gridengine.command import run, warn
from gpuyard.gridengine.selection import act, read_jobs, subject

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator


def main() -> int:
    return run(_qdel, __doc__)


def _qdel(words: list[str]) -> int:
    flags, jobs = read_jobs(words, {"-f": 0})
    if "-f" in flags:
        warn("-f has no effect: a job leaves the queue once its processes have ended")
    return act("cancel", jobs, flags.get("-u", ""), _describe)


def _describe(user: str, result: Json) -> Iterator[str]:
    for task in result["running"]:
        yield f"{user} has registered the {subject(result, task)} for deletion"
    if not (tasks := result["waiting"]):
        return
    if result["whole"]:
        yield f"{user} has deleted job {result['job']}"
    elif tasks.isdigit():
        yield f"{user} has deleted {subject(result, tasks)}"
    else:
        yield f"{user} has deleted job-array tasks {tasks} of job {result['job']}"
