"""Reading a command line by the rules of getopt_long, which all of Slurm's commands follow."""

from __future__ import annotations

from gpuyard.common.errors import GpuyardError
from gpuyard.common.pasted import lookalike_hint
from gpuyard.common.text import listed, nearest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

Pairs = list[tuple[str, str | None]]


class UsageError(GpuyardError):
    """A command was used wrongly. `status` is the exit status that Slurm gives for it."""

    def __init__(self, message: str, status: int = 255) -> None:
        super().__init__(message)
        self.status = status


class Option:
    def __init__(self, long: str, short: str = "", value: str = "none", aliases: Sequence[str] = ()) -> None:
        self.long, self.short, self.aliases = long, short, aliases
        self.value = value
        """`none`, `required` or `optional`. An optional value must be attached, as in `--nice=5` or `-K1`."""


def table(text: str) -> tuple[Option, ...]:
    """Make options of words such as `all,a`, `user|users,u=` (needs a value) and `jobs,j?` (may have one)."""
    options = []
    for word in text.split():
        names, _, short = word.rstrip("=?").partition(",")
        long, *aliases = names.split("|")
        value = {"=": "required", "?": "optional"}.get(word[-1], "none")
        options.append(Option(long, short, value, aliases))
    return tuple(options)


def parse(words: Sequence[str], options: Iterable[Option], permute: bool = False) -> tuple[Pairs, list[str]]:
    """Return each option's long name and value, and the other words.

    The first other word ends the options, unless `permute` is set. Of two entries with one name or letter,
    the later one counts.
    """
    latest = {option.long: option for option in options}.values()
    by_name = {name: option for option in latest for name in (option.long, *option.aliases)}
    by_letter = {option.short: option for option in latest if option.short}
    pairs: Pairs = []
    others, left = list[str](), iter(words)
    for word in left:
        if word == "--":
            break
        if word.startswith("--"):
            pairs.append(_long_option(word, left, by_name))
        elif word.startswith("-") and word != "-":
            pairs += _short_options(word, left, by_letter)
        else:
            others.append(word)
            if not permute:
                break
    return pairs, [*others, *left]


def _long_option(word: str, left: Iterator[str], by_name: dict[str, Option]) -> tuple[str, str | None]:
    name, equals, value = word[2:].partition("=")
    option = by_name.get(name) or _abbreviated(name, by_name)
    if equals and option.value == "none":
        raise UsageError(f"option '--{option.long}' doesn't allow an argument")
    if equals or option.value != "required":
        return option.long, value if equals else None
    if (following := next(left, None)) is None:
        raise UsageError(f"option '--{option.long}' requires an argument")
    return option.long, following


def _abbreviated(name: str, by_name: dict[str, Option]) -> Option:
    found = {option for known, option in by_name.items() if known.startswith(name)}
    if len(found) == 1:
        return found.pop()
    if found and name:
        choices = listed(sorted(f"--{option.long}" for option in found), "or")
        raise UsageError(f"option '--{name}' is ambiguous; write {choices}")
    meant = nearest(name, by_name, cutoff=0.7)
    remedy = lookalike_hint(name) or (f"did you mean --{meant}?" if meant else "--help lists the options")
    raise UsageError(f"unrecognized option '--{name[:100]}'; {remedy}")


def _short_options(word: str, left: Iterator[str], by_letter: dict[str, Option]) -> Pairs:
    pairs: Pairs = []
    for at, letter in enumerate(word[1:], 2):
        if not (option := by_letter.get(letter)):
            raise UsageError(f"invalid option -- '{letter}'; {lookalike_hint(word) or '--help lists them'}")
        if option.value == "none":
            pairs.append((option.long, None))
            continue
        value = word[at:] or (next(left, None) if option.value == "required" else None)
        if value is None and option.value == "required":
            raise UsageError(f"option requires an argument -- '{letter}'")
        return [*pairs, (option.long, value)]
    return pairs
