"""Rewrite the bundled GPU names from a full pci.ids file.

usage: python scripts/extract_pci_ids.py /usr/share/misc/pci.ids
"""

import re
import sys
from pathlib import Path

from gpuyard.catalog.chips import chip_named
from gpuyard.catalog.pci_ids import parse_pci_ids
from gpuyard.catalog.vendors import VENDOR_IDS

TARGET = Path(__file__).parent.parent / "src/gpuyard/catalog/data/gpus.ids"
ACCELERATORS = re.compile(r"Xeon Phi coprocessor|\bNPU\b")


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    version = re.findall(r"Version: (\S+)", text)[0]
    lines = [
        f"# The GPUs and accelerators of pci.ids {version}, written by scripts/extract_pci_ids.py.",
        "# Copyright Martin Mares and Albert Pool, the PCI ID Project; 3-clause BSD licence (see NOTICE).",
    ]
    names = parse_pci_ids(text)
    for vendor, vendor_id in VENDOR_IDS.items():
        lines.append(f"{vendor_id}  {vendor}")
        lines += [
            f"\t{device}  {name}"
            for device, name in names[vendor].items()
            if chip_named(vendor, name) or ACCELERATORS.search(name)
        ]
    TARGET.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
