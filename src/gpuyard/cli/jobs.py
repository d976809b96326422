"""`gpuyard jobs`, `logs` and `cancel`."""

from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, say, write_output
from gpuyard.cli.tables import print_jobs
from gpuyard.client.follow import Follower
from gpuyard.model.errors import GpuyardError


def jobs(
    finished_too: Annotated[bool, typer.Option("--all", help="Include jobs that have ended.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the queue: who has which GPU, and why a job waits.

    Example: gpuyard jobs --all
    """
    listing = connect().request("GET", f"/v1/jobs?all={str(finished_too).lower()}")
    if as_json:
        print_json(listing)
    elif listing["jobs"]:
        print_jobs(listing["jobs"])
    else:
        print(
            "No jobs." if finished_too else "No job is pending or running; --all shows those that have ended."
        )


def logs(
    job: Annotated[int, typer.Argument(min=0, metavar="ID", help="The job's id.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print a job's output.

    Example: gpuyard logs -f 7
    """
    client = connect()
    follower = Follower(client, client.request("GET", f"/v1/jobs/{job}"), write_output)
    if follow:
        follower.follow()
    else:
        follower.catch_up()


def cancel(
    ids: Annotated[list[int], typer.Argument(min=0, metavar="ID...", help="The jobs' ids.")],
    as_json: AsJson = False,
) -> None:
    """End jobs, with all their processes.

    Example: gpuyard cancel 7 8
    """
    client = connect()
    reached = []
    for job in ids:
        try:
            reached.append(client.cancel(job))
        except GpuyardError as error:
            say(str(error))
    if as_json:
        print_json({"jobs": reached})
    else:
        outcomes = {"running": "is being ended", "cancelled": "is cancelled"}
        for view in reached:
            print(f"Job {view['id']} {outcomes.get(view['state'], 'had already ended')}.")
    if len(reached) < len(ids):
        raise typer.Exit(1)
