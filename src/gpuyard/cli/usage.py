"""`gpuyard usage`."""

import sys
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Annotated

import typer

from gpuyard.batch.views.usage_rows import COLUMNS, usage_csv
from gpuyard.cli.connect import connect
from gpuyard.cli.console import AsJson, print_json, print_table
from gpuyard.client.http import query
from gpuyard.common.json_types import Json
from gpuyard.common.units import format_energy

_DATE = ["%Y-%m-%d"]
_MOST_YEARS = 20


def usage(
    days: Annotated[
        float | None, typer.Option(min=0.001, metavar="N", help="How far back to count.", show_default="30")
    ] = None,
    month: Annotated[
        datetime | None, typer.Option(formats=["%Y-%m"], metavar="YYYY-MM", help="Count this calendar month.")
    ] = None,
    first: Annotated[
        datetime | None, typer.Option("--from", formats=_DATE, metavar="YYYY-MM-DD", help="The first day.")
    ] = None,
    last: Annotated[
        datetime | None, typer.Option("--to", formats=_DATE, metavar="YYYY-MM-DD", help="The last day.")
    ] = None,
    by_month: Annotated[
        bool, typer.Option("--by-month", help="Give each calendar month its own rows.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show allocated and used GPU-hours and energy by project and user, fair share, and what quotas leave.

    Example: gpuyard usage --days 7
    """
    if (month and (days or first or last)) or (days and first):
        raise typer.BadParameter("give one period: --days, --month, or --from with --to")
    if as_csv and as_json:
        raise typer.BadParameter("give either --csv or --json")
    if any(not 1970 < each.year < 9999 for each in (month, first, last) if each):
        raise typer.BadParameter("give a year from 1971 to 9998")
    start, end = first, last and last + timedelta(days=1)
    if month:
        start, end = month, _next_month(month)
    period = query(days=days, since=start and start.timestamp(), until=end and end.timestamp())
    client = connect()
    answer = client.request("GET", f"/v1/usage{period}")
    if by_month:
        answer["usage"] = [
            {"month": name, **row}
            for name, since, until in _months(answer["since"], answer["until"] or time.time())
            for row in client.request("GET", f"/v1/usage{query(since=since, until=until)}")["usage"]
        ]
    if as_json:
        print_json(answer)
    elif as_csv:
        sys.stdout.buffer.write(
            usage_csv(answer["usage"], ("month", *COLUMNS) if by_month else COLUMNS).encode()
        )
    else:
        _print_usage(answer["usage"], by_month)
        if answer["quotas"]:
            print()
            print_table(("QUOTA OF", "RESOURCE", "LIMIT", "TAKEN", "LEFT"), map(_quota_row, answer["quotas"]))


def _next_month(day: datetime) -> datetime:
    return (datetime(day.year, day.month, 1) + timedelta(days=31)).replace(day=1)


def _months(since: float, until: float) -> list[tuple[str, float, float]]:
    """The name, start and end of each month's part of a period."""
    if until - since > _MOST_YEARS * 366 * 86400:
        raise typer.BadParameter(f"--by-month takes a period of up to {_MOST_YEARS} years")
    months = []
    while since < until:
        day = datetime.fromtimestamp(since)
        months.append((f"{day:%Y-%m}", since, since := min(until, _next_month(day).timestamp())))
    return months


def _print_usage(rows: list[Json], by_month: bool) -> None:
    columns: dict[str, Callable[[Json], object]] = {
        "MONTH": lambda row: row["month"],
        "PROJECT": lambda row: row["project"],
        "USER": lambda row: row["user"],
        "TASKS": lambda row: row["tasks"],
        "GPU-HOURS": lambda row: f"{row['gpu_hours']:.2f}",
        "SLOT-HOURS": lambda row: f"{row['slot_hours']:.2f}",
        "GPUS NOW": lambda row: f"{row['gpus_now']:g}",
        "ENTITLED": lambda row: f"{row['entitled']:.0%}",
        "USED": lambda row: f"{row['used']:.0%}",
        "BUSY GPU-HOURS": _busy,
        "ENERGY": lambda row: format_energy(row.get("energy_wh")),
    }
    # Those three describe the present.
    for name in ("GPUS NOW", "ENTITLED", "USED") if by_month else ("MONTH",):
        del columns[name]
    print_table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))


def _busy(row: Json) -> str | None:
    if (hours := row.get("used_gpu_hours")) is None:
        return None
    return f"{hours:.2f} ({hours / row['measured_gpu_hours']:.0%})"


def _quota_row(quota: Json) -> tuple[object, ...]:
    return (
        quota["holder"],
        quota["title"],
        *(f"{round(quota[key], 2):g}" for key in ("limit", "used", "left")),
    )
