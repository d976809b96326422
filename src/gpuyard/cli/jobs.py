"""`gpuyard jobs`, `why`, `cancel`, `extend`, `hold` and `release`."""

import time
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.cli.job_tables import print_attempts, print_jobs
from gpuyard.cli.resource_options import parse_seconds
from gpuyard.client.http import query
from gpuyard.common.errors import GpuyardError
from gpuyard.common.json_types import Json
from gpuyard.common.text import counted, printable
from gpuyard.common.units import format_duration
from gpuyard.jobs.signals import signal_name

Selectors = Annotated[list[str], typer.Argument(metavar="JOB", help="Ids, ID.TASKS, names or patterns.")]


def jobs(
    job: Annotated[
        int | None, typer.Argument(min=0, metavar="[ID]", help="Show this job, with its tasks and runs.")
    ] = None,
    finished_too: Annotated[bool, typer.Option("--all", help="Include jobs that have ended.")] = False,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only failed jobs, or a job's failed tasks.")
    ] = False,
    waiting: Annotated[
        bool, typer.Option("--waiting", help="Only waiting jobs, in the order in which they should start.")
    ] = False,
    owner: Annotated[str | None, typer.Option("--user", metavar="NAME", help="Only this user's.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the queue: who has which GPU, and why a job waits.

    Example: gpuyard jobs --all
    """
    if waiting and (job is not None or finished_too or failed):
        raise typer.BadParameter("it goes with neither an id, --all nor --failed", param_hint="--waiting")
    if job is not None:
        if owner:
            raise typer.BadParameter("give either a job's id or a user", param_hint="--user")
        _show_job(job, failed, as_json)
        return
    if waiting:
        listing = connect().request("GET", f"/v1/jobs/waiting{query(owner=owner)}")["jobs"]
    else:
        state = "failed" if failed else None
        listing = list(
            connect().pages("/v1/jobs", "jobs", all=finished_too or failed, owner=owner, state=state)
        )
    if as_json:
        print_json({"jobs": listing})
    elif listing:
        print_jobs(listing)
    elif finished_too or failed or waiting:
        print("No jobs.")
    else:
        print("No job is pending or running; --all shows those that have ended.")


def _show_job(job: int, failed: bool, as_json: bool) -> None:
    client, path = connect(), f"/v1/jobs/{job}"
    view = client.request("GET", path)
    summary = client.request("GET", f"{path}/tasks?limit=1")["summary"]
    # A task in the error state has failed too. Tasks that never ran are in the summary alone.
    statuses = [each for each in summary if not failed or each in ("failed", "error")]
    tasks = sorted(
        (
            task
            for status in statuses
            for task in client.pages(f"{path}/tasks", "tasks", status=status)
            if task["attempts"]
        ),
        key=lambda task: task["task"],
    )
    if as_json:
        print_json({"jobs": [view], "summary": summary, "tasks": tasks})
        return
    print_jobs([view])
    if view["array"]:
        print()
        print_table(
            ("STATE", "COUNT", "TASKS"),
            ((name, each["count"], each["tasks"]) for name, each in summary.items()),
        )
    print_attempts(view, tasks)
    if failed and not tasks:
        print("\nNo task has failed.")


def why(
    job: Annotated[int, typer.Argument(min=0, metavar="ID", help="The job's id.")], as_json: AsJson = False
) -> None:
    """Say what a job waits for, and when it should start, or why it ended.

    Example: gpuyard why 7
    """
    answer = connect().request("GET", f"/v1/jobs/{job}/why")
    if as_json:
        print_json(answer)
        return
    _print_explanation(job, answer)
    if note := answer.get("hardware"):
        print(printable(f"{note[0].upper()}{note[1:]}."))


def _print_explanation(job: int, answer: Json) -> None:
    if not answer["reason"]:
        now = printable(answer["outcome"] or f"it is {answer['status']}")
        print(f"Job {job} does not wait: {now}.")
        return
    print(f"Job {job} waits: {printable(answer['reason'])}.")
    if answer["ahead"] is not None:
        kept = " Room is being kept for it." if answer["reserved"] else ""
        print(f"It has {counted(answer['ahead'], 'job')} ahead of it.{kept}")
        if ahead := answer["jobs_ahead"]:
            names = [f"{each['id']} ({each['name']} of {each['owner']})" for each in ahead]
            rest = "; `gpuyard jobs --waiting` lists all" if answer["ahead"] > len(ahead) else ""
            print(f"Ahead of it: {printable(', '.join(names))}{rest}.")
        if start := answer.get("estimated_start"):
            when = f"{time.ctime(start)}, in {format_duration(max(0, start - time.time()))}"
            print(f"Estimated start: about {when}. That is a guess, from run times so far.")
        elif start := answer["expected_start"]:
            print(f"It should start by {time.ctime(start)}, in {format_duration(start - time.time())}.")
        else:
            print("Its start can't be foreseen: what it waits for has no known end, or it is far back.")


def cancel(
    selectors: Selectors,
    signal: Annotated[
        str | None,
        typer.Option(
            "--signal",
            "-s",
            metavar="[B:]SIG",
            help="INT, TERM or KILL ends them. Others, such as USR1, are only sent; with B:, to the script.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """End jobs, with all their processes, or send them a signal.

    Example: gpuyard cancel 7 8.1-10
    """
    try:
        name = signal_name("TERM" if signal is None else signal.removeprefix("B:"))
    except GpuyardError as error:
        raise typer.BadParameter(str(error), param_hint="--signal") from error
    if signal and signal.startswith("B:"):
        _act("signal", selectors, as_json, signal=name, target="shell")
    else:
        _act("cancel" if name in ("INT", "TERM", "KILL") else "signal", selectors, as_json, signal=name)


def extend(
    job: Annotated[int, typer.Argument(min=0, metavar="ID", help="The job's id.")],
    more_s: Annotated[int, typer.Argument(parser=parse_seconds, metavar="T", help="Such as 90m or 4h.")],
    as_json: AsJson = False,
) -> None:
    """Add to a job's limit on its run time. Once it runs, only a manager may.

    Example: gpuyard extend 7 2h
    """
    view = connect().extend(job, more_s)
    if as_json:
        print_json(view)
    else:
        print(f"Job {job} may now run for {format_duration(view['request']['runtime_s'])}.")


def hold(selectors: Selectors, as_json: AsJson = False) -> None:
    """Keep jobs from starting.

    Example: gpuyard hold 7
    """
    _act("hold", selectors, as_json)


def release(selectors: Selectors, as_json: AsJson = False) -> None:
    """Let held jobs start.

    Example: gpuyard release 7
    """
    _act("release", selectors, as_json)


def _act(action: str, selectors: list[str], as_json: bool, **more: str) -> None:
    client, views, status = connect(), [], 0
    for result in client.act(action, selectors, **more):
        selector = result["selector"]
        try:
            # To cancel a job that has ended is no error.
            if "error" in result and (result["job"] or action != "cancel" or not selector.isdecimal()):
                raise GpuyardError(result["error"])
            if as_json or "error" in result:
                views.append(client.request("GET", f"/v1/jobs/{result['job'] or int(selector)}"))
        except GpuyardError as error:
            say(str(error))
            status = 1
            continue
        if not as_json:
            label = result["job"] if result.get("whole") else selector
            print(f"Job {label} {_outcome(action, result, more.get('signal'))}.")
    if as_json:
        print_json({"jobs": views})
    raise typer.Exit(status)


def _outcome(action: str, result: Json, signal: str | None) -> str:
    if action == "signal":
        return f"is sent {signal}, and is not cancelled"
    if action != "cancel":
        return "is held" if action == "hold" else "is released"
    return (
        "had already ended"
        if "error" in result
        else "is being ended"
        if result["running"]
        else "is cancelled"
    )
