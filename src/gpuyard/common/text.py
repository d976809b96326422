"""Wording shared by messages."""

from __future__ import annotations

from gpuyard.common import lazy_re as re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# People leave a password's `@` and `/` unescaped, so all up to the last `@` goes.
_URL_USER = r"://\S{0,2000}@"
_URL_QUERY = r"(://[^\s?]{0,2000})\?[^\s'\"]+"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def tally(states: Iterable[str]) -> str:
    """Count each state, as in `2 changed, 1 failed`."""
    states = list(states)
    return ", ".join(f"{states.count(state)} {state}" for state in dict.fromkeys(states))


def is_number(text: str, most_digits: int) -> bool:
    """Whether it is a whole number in ASCII digits. `str.isdigit` takes some that `int` refuses."""
    return text.isascii() and text.isdigit() and len(text) <= most_digits


def printable(text: str) -> str:
    """Make text safe for a terminal: control characters and undecodable bytes appear as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(words: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    """Return the choice that `word` is most likely a misspelling of."""
    from difflib import get_close_matches  # qsub and qstat import this module, and must start quickly.

    by_folded = {choice.casefold(): choice for choice in choices}
    found = get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[found[0]] if found else None


def redacted(text: str) -> str:
    """Hide the user, password and query of each URL in the text, since any can be a credential."""
    if "://" not in text:
        return text
    return re.sub(_URL_QUERY, r"\1?***", re.sub(_URL_USER, "://***@", text))
