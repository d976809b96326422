"""The rows of a usage report, and their form as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import TypedDict

from gpuyard.common.text import printable


class UsageRow(TypedDict):
    project: str | None
    user: str
    tasks: float
    gpu_hours: float
    slot_hours: float
    gpus_now: float
    entitled: float
    used: float
    used_gpu_hours: float | None
    """The part of `gpu_hours` in which the GPUs computed, as far as they were read."""
    measured_gpu_hours: float
    """The part of `gpu_hours` for which there are readings."""
    energy_wh: float | None


COLUMNS = tuple(UsageRow.__annotations__)
ALLOCATION_COLUMNS = COLUMNS[: COLUMNS.index("used_gpu_hours")]


def usage_csv(usage: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    """The rows as CSV. Without the byte order mark, Excel would not take it for UTF-8."""
    text = io.StringIO()
    rows = ([_cell(row.get(name)) for name in columns] for row in usage)
    # With every text quoted, a spreadsheet that splits at semicolons finds no cell within one.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *rows])
    return f"\ufeff{text.getvalue()}"


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return round(value, 4) if isinstance(value, int | float) else ""
    # A spreadsheet would run a cell that starts like a formula.
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)
