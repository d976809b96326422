"""This machine's main memory."""

from pathlib import Path


def memory_bytes() -> dict[str, int]:
    rows = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}
