"""Points in time, as --begin and sacct's --starttime take them. They are local, and kept as Unix seconds."""

import time

from gpuyard.common import lazy_re as re

_FORMS = "give HH:MM[:SS], YYYY-MM-DD[THH:MM[:SS]], tomorrow, or a time such as now+90minutes"
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_CLOCK = (
    r"(?<![0-9/.-])(?P<hour>[0-9]{1,2})"
    r"(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))?|(?=\s*[ap]m))\s*(?P<half>[ap]m)?"
)
_DATES = (
    r"(?P<year>[0-9]{4})-(?P<month>[0-9]{1,2})-(?P<day>[0-9]{1,2})",
    r"(?P<month>[0-9]{1,2})[/.](?P<day>[0-9]{1,2})(?:[/.](?P<year>[0-9]{2}))?",
    r"(?P<month>[0-9]{2})(?P<day>[0-9]{2})(?P<year>[0-9]{2})?",
)


def parse_moment(text: str, now: float, is_past: bool = False) -> float:
    """A time of day without a date is the next one, or with `is_past` today's."""
    text = text.strip().lower()
    if found := re.fullmatch(r"now(?:\s*([+-])\s*([0-9]{1,9})\s*([a-z]*))?", text):
        if not (sizes := [size for unit, size in _UNITS.items() if unit.startswith(found[3] or "s")]):
            raise ValueError(_FORMS)
        return now + int(f"{found[1] or '+'}{found[2] or 0}") * sizes[0]
    for name, hour in _NAMED_HOURS.items():
        text = text.replace(name, f" {hour}:00")
    # A dash may join a date and a time.
    text = re.sub(r"-(?=[0-9]{1,2}:)", " ", text)
    clock = re.search(_CLOCK, text)
    date_text = re.sub(r"(?<=[0-9])t$", "", text.replace(clock[0], "", 1).strip() if clock else text)
    if not (clock or date_text):
        raise ValueError(_FORMS)
    year, month, day = _date(date_text, now)
    time_of_day = _time_of_day(clock) if clock else (0, 0, 0)
    moment = time.mktime((year, month, day, *time_of_day, 0, 0, -1))
    if not (date_text or is_past) and moment < now:
        return time.mktime((year, month, day + 1, *time_of_day, 0, 0, -1))
    return moment


def _date(text: str, now: float) -> tuple[int, int, int]:
    today = time.localtime(now)
    if text in ("", "today", "tomorrow"):
        return today.tm_year, today.tm_mon, today.tm_mday + (text == "tomorrow")
    if not (found := next(filter(None, (re.fullmatch(form, text) for form in _DATES)), None)):
        raise ValueError(_FORMS)
    year = int(found["year"] or today.tm_year)
    date = (year + 2000 if year < 100 else year, int(found["month"]), int(found["day"]))
    if not 1970 <= date[0] < 3000 or time.localtime(time.mktime((*date, 12, 0, 0, 0, 0, -1)))[:3] != date:
        raise ValueError("there is no such day")
    return date


def _time_of_day(clock: "re.Match[str]") -> tuple[int, int, int]:
    hour, minute, second = (int(clock[part] or 0) for part in ("hour", "minute", "second"))
    if hour > (12 if clock["half"] else 23) or minute > 59 or second > 59:
        raise ValueError("there is no such time of day")
    return hour % 12 + 12 * (clock["half"] == "pm") if clock["half"] else hour, minute, second


def format_moment(moment: float | None, unknown: str = "Unknown") -> str:
    return unknown if moment is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(moment))
