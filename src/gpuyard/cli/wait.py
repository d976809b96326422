"""`gpuyard wait`."""

import math
import time
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json
from gpuyard.cli.resource_options import parse_seconds
from gpuyard.client.connection import Connection
from gpuyard.client.fetch import bring_back
from gpuyard.common.errors import NotFoundError
from gpuyard.common.json_types import Json
from gpuyard.common.text import is_number, printable

_TIMED_OUT = 124


def wait(
    selectors: Annotated[
        list[str], typer.Argument(metavar="JOB", help="Ids, or your own names or patterns.")
    ],
    timeout_s: Annotated[
        int | None,
        typer.Option("--timeout", parser=parse_seconds, metavar="T", help="Give up then, with status 124."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until jobs have ended. Exit with 0 if all succeeded, or else as the first that did not.

    Example: gpuyard wait 7 8 && echo done
    """
    server, deadline = connect(), time.monotonic() + (timeout_s or math.inf)
    views, statuses = [], []
    for job in dict.fromkeys([job for word in selectors for job in _find(server, word)]):
        views.append(view := server.wait(job, deadline - time.monotonic()))
        statuses.append(_status(view))
        bring_back(server, view)
        if not as_json:
            why = server.request("GET", f"/v1/jobs/{job}/why")
            words = why["outcome"] or why["reason"] or f"it is {why['status']}"
            print(printable(f"Job {job} ({view['name']}): {words}."), flush=True)
    if as_json:
        print_json({"jobs": views})
    raise typer.Exit(_TIMED_OUT if None in statuses else next(filter(None, statuses), 0))


def _find(server: Connection, word: str) -> list[int]:
    """A name or pattern stands for the caller's active jobs, and for the latest job of each name."""
    if is_number(word, 18):
        return [server.request("GET", f"/v1/jobs/{word}")["id"]]
    owner = server.request("GET", "/v1/server")["user"]
    jobs = server.pages("/v1/jobs", "jobs", all=True, owner=owner)
    if not (named := [job for job in jobs if job["name"] == word or fnmatchcase(job["name"], word)]):
        raise NotFoundError(
            f'you have no job "{word}"; give a whole job\'s id or name from `gpuyard jobs --all`'
        )
    latest = {job["name"]: job for job in named}
    return [job["id"] for job in named if not job["ended_at"] or latest[job["name"]] is job]


def _status(job: Json) -> int | None:
    """None if it is still to end. A job in the error state never would, and counts as failed."""
    if job["ended_at"]:
        return int(job["exit_status"] or job["state"] != "succeeded")
    tasks = job["tasks"]
    return 1 if tasks["error"] == tasks["pending"] + tasks["running"] else None
