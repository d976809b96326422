"""The table of data-centre GPUs."""

import csv
from dataclasses import dataclass
from functools import cache
from typing import cast

from gpuyard.catalog.files import data_text
from gpuyard.catalog.vendors import Vendor


@dataclass(frozen=True)
class Product:
    vendor: Vendor
    device_id: str
    subsystem_id: str
    model: str
    name: str
    chip: str
    memory_mib: int | None


@cache
def products() -> tuple[Product, ...]:
    lines = (line for line in data_text("models.csv").splitlines() if not line.startswith("#"))
    return tuple(
        Product(
            vendor=cast(Vendor, row["vendor"]),
            device_id=row["device_id"],
            subsystem_id=row["subsystem_id"],
            model=row["model"],
            name=row["product"],
            chip=row["chip"],
            memory_mib=int(row["memory_gb"]) * 1024 if row["memory_gb"] else None,
        )
        for row in csv.DictReader(lines)
    )
