"""`gpuyard reserve`, `reservations` and `unreserve`."""

import re
import time
from datetime import datetime
from typing import Annotated

import typer

from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table, say
from gpuyard.common.json_types import Json
from gpuyard.common.text import listed, printable
from gpuyard.common.units import parse_duration
from gpuyard.dialects.slurm.hostlists import compress, in_order

# A comma inside brackets belongs to a range of nodes.
_NAME = re.compile(r"(?:\[[^]]*]|[^,\s])+")


def reserve(
    nodes: Annotated[
        list[str],
        typer.Option(metavar="NODE,...", help="Names, patterns, ranges such as 'gpu[01-04]', or @GROUP."),
    ],
    length: Annotated[str, typer.Option("--for", metavar="TIME", help="How long, such as 2h or 1d12h.")],
    start: Annotated[
        str, typer.Option(metavar="WHEN", help="In local time, such as 2027-01-05T08:00.")
    ] = "now",
    users: Annotated[
        list[str] | None, typer.Option(metavar="USER,...", help="Keep the nodes for these users' jobs.")
    ] = None,
    projects: Annotated[
        list[str] | None, typer.Option(metavar="PROJECT,...", help="Keep the nodes for these projects' jobs.")
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Users see it while their jobs wait.")] = "",
    as_json: AsJson = False,
) -> None:
    """Keep nodes free for a time, for maintenance or for some users. For managers only.

    Example: gpuyard reserve --nodes 'gpu[01-04]' --start 2027-01-05T08:00 --for 2h
    """
    if not (duration_s := parse_duration(length.replace(" ", "").lower())):
        raise typer.BadParameter("give a length such as 90m, 2h or 1d12h", param_hint="--for")
    names = {"nodes": _names(nodes), "users": _names(users), "projects": _names(projects)}
    body = {**names, "start": parse_start(start), "duration_s": duration_s, "reason": reason}
    made = connect().request("POST", "/v1/reservations", body)
    if as_json:
        print_json(made)
    else:
        span = f"from {_local(made['start'])} to {_local(made['end'])}"
        print(printable(f"Reservation {made['id']} keeps {_nodes(made)} for {_guests(made)} {span}."))
    if jobs := made["overrunning_jobs"]:
        say(f"these running jobs may not have ended by then, and are left alone: {listed(jobs)}")


def reservations(as_json: AsJson = False) -> None:
    """List the reservations that have not ended.

    Example: gpuyard reservations
    """
    answer = connect().request("GET", "/v1/reservations")
    if as_json:
        print_json(answer)
    else:
        header = ("ID", "NODES", "START", "END", "FOR", "OVERRUNNING JOBS", "REASON")
        print_table(header, map(_row, answer["reservations"]))


def unreserve(
    reservation: Annotated[int, typer.Argument(metavar="ID", min=1, max=2**62)], as_json: AsJson = False
) -> None:
    """End a reservation now, whether or not it has begun. For managers only.

    Example: gpuyard unreserve 3
    """
    ended = connect().request("DELETE", f"/v1/reservations/{reservation}")
    if as_json:
        print_json(ended)
    else:
        print(f"Reservation {reservation} has ended.")


def parse_start(text: str) -> float | None:
    """None stands for now, by the server's clock."""
    if (text := text.strip().upper()) == "NOW":
        return None
    try:
        moment = datetime.fromisoformat(text)
        first, second = moment.timestamp(), moment.replace(fold=1).timestamp()
    except (ValueError, OverflowError):
        raise typer.BadParameter("write it as 2027-01-05T08:00, or as now", param_hint="--start") from None
    if first != second:
        problem = "the clocks change then; add the offset from UTC, as in 2027-10-31T02:30+01:00"
        raise typer.BadParameter(problem, param_hint="--start")
    return first


def _names(words: list[str] | None) -> list[str]:
    return [name for word in words or () for name in _NAME.findall(word) or [word]]


def _row(each: Json) -> tuple[object, ...]:
    span, jobs = map(_local, (each["start"], each["end"])), ",".join(map(str, each["overrunning_jobs"]))
    return each["id"], _nodes(each), *span, _guests(each), jobs or None, each["reason"]


def _nodes(reservation: Json) -> str:
    return compress(in_order(reservation["nodes"]))


def _guests(reservation: Json) -> str:
    names = [*reservation["users"], *(f"project {each}" for each in reservation["projects"])]
    return listed(names) if names else "maintenance"


def _local(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))
