"""Selecting jobs and tasks for qdel, qhold, qrls and qmod, and reporting what happened to them."""

from __future__ import annotations

from gpuyard.client.connection import Connection
from gpuyard.common.json_types import Json
from gpuyard.dialects.gridengine.options import UsageError
from gpuyard.gridengine.command import print_error, read_flags, split_list

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


def read_jobs(words: list[str], arity: dict[str, int]) -> tuple[dict[str, str], list[str]]:
    """Split the words into flags and job selectors. `4 -t 9-10` becomes `4.9-10`."""
    joined: list[str] = []
    for at, word in enumerate(words):
        if at > 1 and words[at - 1] == "-t":
            joined[-2:] = [f"{joined[-2]}.{word}"]
        else:
            joined.append(word)
    flags, others = read_flags(joined, {"-u": 1, **arity})
    if not others and "-u" not in flags:
        print("ERROR! no option argument")
        raise UsageError("name jobs by id, id.tasks, name or pattern, or give -u user; see -help", 1)
    return flags, split_list(*others)


def act(
    action: str,
    jobs: list[str],
    users: str,
    describe: Callable[[str, Json], Iterable[str]],
    missing_status: int = 1,
    hold: str | None = None,
) -> int:
    """`describe` takes the caller's name and one job's result, and gives the lines to print."""
    # `all` is Grid Engine's word for all of one's own jobs.
    body = {
        "action": action,
        "jobs": ["*" if job == "all" else job for job in jobs],
        "users": split_list(users),
        **({"hold": hold} if hold else {}),
    }
    answer = Connection.from_environment().request("POST", "/v1/jobs/actions", {**body, "signal": "KILL"})
    user, status, lines = answer["user"], 0, list[str]()
    if not answer["results"]:
        print_error(f"There is no job registered for the following users: {users}")
        return 1
    for result in answer["results"]:
        selector = result["selector"]
        if "error" not in result:
            lines += describe(user, result)
        elif result["job"]:
            lines.append(f"denied: {result['error']}")
            status = 1
        else:
            by_name = f"The job {selector} of user(s) {user} does not exist"
            lines.append(f'denied: job "{selector}" does not exist' if selector[0].isdigit() else by_name)
            status = status or missing_status
    if lines:
        print("\n".join(lines))
    return status


def subject(result: Json, task: int) -> str:
    return f"job-array task {result['job']}.{task}" if result["array"] else f"job {result['job']}"
