"""Times, sizes and truth values as Grid Engine writes them."""

import re

from gpuyard.common.errors import RefusedError

MIB = 1 << 20
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15}"
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _not_a(kind: str, name: str, example: str) -> RefusedError:
    return RefusedError(f'attribute "{name}" is not a {kind} value; write it as {example}')


def parse_time(text: str, name: str) -> int | None:
    """Read a duration and return its seconds, or None for INFINITY."""
    if text.lower() == "infinity":
        return None
    if re.fullmatch(_NUMBER, text):
        return round(float(text))
    if found := re.fullmatch(r"([0-9]{0,9}):([0-9]{0,9}):([0-9]{0,9})", text):
        hours, minutes, seconds = (int(part or 0) for part in found.groups())
        return hours * 3600 + minutes * 60 + seconds
    raise _not_a("time", name, "seconds or h:m:s, such as 1:30:00")


def parse_memory(text: str, name: str) -> int:
    """Read a size in bytes, or 0 for INFINITY. Capitals are powers of 1024, and small letters of 1000."""
    if text.lower() == "infinity":
        return 0
    if not (found := re.fullmatch(f"({_NUMBER})([KMGTkmgt]?)", text)):
        raise _not_a("memory", name, "a number and one letter, such as 4G")
    number, unit = found.groups()
    base: int = (1024 if unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1) if unit else 1
    return min(round(float(number) * base), 1 << 60)


def parse_truth(text: str, name: str) -> bool:
    if text.lower() not in _TRUTH:
        raise _not_a("boolean", name, "true or false")
    return _TRUTH[text.lower()]


def parse_amount(text: str, name: str) -> float:
    if text.lower() in ("true", "false"):
        return float(_TRUTH[text.lower()])
    if not re.fullmatch(_NUMBER, text):
        raise _not_a("integer", name, "a number, such as 2")
    return float(text)


def to_mib(size: int) -> int:
    return -(-size // MIB)


def format_size(count: float, decimals: int = 1) -> str:
    """Write a number of bytes in the largest unit that it fills, as in `1.5G`."""
    power = min(4, max(0, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:.{decimals}f}{('', 'K', 'M', 'G', 'T')[power]}"


def parse_duration(text: str) -> int | None:
    """Read `90s`, `1h30m`, `2d`, H:M:S or a number of seconds. None if it is none of those."""
    parts = re.findall(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text)
    if parts and "".join(map("".join, parts)) == text:
        return round(sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts))
    try:
        return 0 if text == "0" else parse_time(text, "time") or None
    except RefusedError:
        return None


def format_duration(seconds: float) -> str:
    """Write a duration as h:mm:ss."""
    whole = max(0, int(seconds))
    return f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}"


def format_energy(wh: float | None) -> str | None:
    if wh is None:
        return None
    return f"{wh / 1000:,.1f} kWh" if wh >= 1000 else f"{wh:.{0 if wh >= 10 else 2}f} Wh"
