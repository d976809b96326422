"""Counts, durations and sizes as Slurm reads and writes them. A reader's ValueError names the right form."""

from gpuyard.common.text import is_number

MAX_COUNT = 10_000_000
_UNITS = "KMGTP"
_NO_LIMIT = ("-1", "infinite", "unlimited")


def number_and_unit(text: str, most_digits: int) -> tuple[int, str] | None:
    """Read `16`, `16g` or `16GB`. The unit is K, M, G, T or empty."""
    unit = text.lstrip("0123456789")
    number, unit = text.removesuffix(unit), unit.upper()
    is_unit = unit in ("", "K", "KB", "M", "MB", "G", "GB", "T", "TB")
    return (int(number), unit[:1]) if is_unit and is_number(number, most_digits) else None


def parse_count(text: str, least: int = 1) -> int:
    text = text.strip()
    number, factor = (text[:-1], 1024) if text.endswith(("k", "K")) else (text, 1)
    if not is_number(number, 18) or not least <= (count := int(number) * factor) <= MAX_COUNT:
        raise ValueError(f"give a whole number from {least} to {MAX_COUNT}")
    return count


def parse_nodes(text: str) -> tuple[int, int]:
    """Read `2` or `2-4` into the least and the most."""
    counts = text.strip().split("-")
    if len(counts) > 2 or not all(map(str.isalnum, counts)):
        raise ValueError("give a number or a range, such as 2 or 2-4")
    least, most = parse_count(counts[0]), parse_count(counts[-1])
    if most < least:
        raise ValueError("give the smaller number first")
    return least, most


def parse_time(text: str) -> int | None:
    """Return a time limit in seconds, rounded up to a minute, or None if there is to be none."""
    if text.strip().lower() in _NO_LIMIT:
        return None
    days, has_days, clock = text.strip().rpartition("-")
    parts = clock.split(":")
    if (has_days and not is_number(days, 6)) or len(parts) > 3 or not all(is_number(n, 9) for n in parts):
        raise ValueError("give minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    units = (3600, 60, 1) if has_days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60 or None


def format_time(seconds: float | None, padded: bool = False) -> str:
    """Write `5:00`, `1:05:00` or `2-01:05:00`. Padded, the first two are `00:05:00` and `01:05:00`."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days or padded:
        return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"


def parse_memory(text: str) -> int:
    """Return a size in MiB, which is also the unit of a bare number."""
    if not (found := number_and_unit(text.strip(), 15)):
        raise ValueError("give a whole number with K, M, G or T, such as 1500M or 16G")
    kib = found[0] << 10 * _UNITS.index(found[1] or "M")
    if kib >= 1 << 45:
        raise ValueError("no host has that much")
    return -(-kib // 1024)


def format_memory(mib: int) -> str:
    """Write a size in the largest unit that divides it."""
    at = 1
    while mib and mib % 1024 == 0 and at < len(_UNITS) - 1:
        mib, at = mib // 1024, at + 1
    return f"{mib}{_UNITS[at]}" if mib else "0"
