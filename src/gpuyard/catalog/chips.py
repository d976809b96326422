"""From the chip that leads a pci.ids name to the GPU's architecture."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpuyard.catalog.files import data_text
from gpuyard.catalog.vendors import Vendor


@dataclass(frozen=True)
class Chip:
    pattern: str
    architecture: str | None = None
    capability: str | None = None
    family: str | None = None
    integrated: bool = False


@cache
def _facts() -> dict[str, Any]:
    return tomllib.loads(data_text("chips.toml"))


def chip_named(vendor: Vendor, name: str) -> Chip | None:
    """The chip of a device listed as `name`, or None if the name is not that of a known GPU."""
    if re.search(_facts()["other_functions"], name):
        return None
    return next((Chip(**row) for row in _facts()[vendor] if re.match(row["pattern"], name)), None)


def is_management_display(vendor: Vendor, device_id: str | None, name: str | None) -> bool:
    displays = _facts()["management_displays"].get(vendor, {})
    return device_id in displays or any(known in (name or "") for known in displays.values())
