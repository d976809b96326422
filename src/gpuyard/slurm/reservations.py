"""Advance reservations, as `scontrol show reservation` and `sinfo -T` print them."""

import time

from gpuyard.common.json_types import Json
from gpuyard.common.text import printable
from gpuyard.dialects.slurm.hostlists import compress, in_order
from gpuyard.dialects.slurm.moments import format_moment
from gpuyard.dialects.slurm.values import format_time
from gpuyard.slurm.details import Lines

NO_RESERVATIONS = "No reservations in the system"


def reservation_lines(reservation: Json) -> Lines:
    start, end = reservation["start"], reservation["end"]
    users, accounts = (",".join(reservation[key]) or None for key in ("users", "projects"))
    return [
        {
            "ReservationName": reservation["id"],
            "StartTime": format_moment(start),
            "EndTime": format_moment(end),
            "Duration": format_time(end - start, padded=True),
        },
        {
            "Nodes": compress(in_order(reservation["nodes"])),
            "NodeCnt": len(reservation["nodes"]),
            "Flags": "SPEC_NODES,MAGNETIC" if users or accounts else "MAINT,SPEC_NODES",
        },
        {"Users": users, "Accounts": accounts, "State": "ACTIVE" if start <= time.time() else "INACTIVE"},
    ]


def reservation_table(reservations: list[Json]) -> str:
    if not reservations:
        return NO_RESERVATIONS
    rows = [["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"]]
    for each in reservations:
        fields = {name: str(value) for line in reservation_lines(each) for name, value in line.items()}
        names = ("ReservationName", "State", "StartTime", "EndTime", "Duration", "Nodes")
        rows.append([printable(fields[name]) for name in names])
    return "\n".join("{:9}  {:>8}  {:>19}  {:>19}  {:>11}  {}".format(*row) for row in rows)
