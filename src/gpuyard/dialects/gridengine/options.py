"""qsub's options, from its command line, a script's `#$` lines or a `.sge_request` file."""

from __future__ import annotations

import time

from gpuyard.common import lazy_re as re
from gpuyard.common.errors import GpuyardError, RefusedError
from gpuyard.common.pasted import QUOTES, lookalike_hint
from gpuyard.common.text import is_number
from gpuyard.dialects.gridengine.directives import split_words
from gpuyard.jobs.resource_lists import split_resources
from gpuyard.jobs.scripts import MAX_SCRIPT_BYTES, clean_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Any

BAD_OPTION, BAD_VALUE = 2, 7
OPEN_END = 9_999_999
"""The largest count of `-pe name n-`."""

_FLAGS = ("-cwd", "-V", "-h", "-notify", "-terse", "-verify", "-help", "-inherit", "-noshell", "-nostdin")
_TEXTS = ("-N", "-wd", "-S", "-o", "-e", "-i", "-P", "-A", "-C", "-M")
_BOOLEANS = ("-j", "-b", "-r", "-R", "-sync", "-now", "-shell", "-pty", "-requeue_at_limit")
_DEPENDENCIES = ("-hold_jid", "-hold_jid_ad", "-hold_jid_ok", "-hold_jid_ad_ok", "-hold_jid_fail")
_LISTS = ("-q", *_DEPENDENCIES, "-xdv", "-u")
_OTHERS = ("-l", "-v", "-ac", "-sc", "-dc", "-t", "-tc", "-p", "-w", "-m", "-a", "-@")
_CHECKPOINTS = ("-signal", "-grace", "-retries")
_TRANSLATED = ("-umask", "-jc", "-display")
# Hints to Grid Engine's scheduler and reports, which leave what a job gets as it is. Each takes one word.
_WITHOUT_EFFECT = ("-js", "-dl", "-ot", "-c", "-binding", "-mbind", "-rou", "-rdi", "-si")
# To ignore one of these would change what a job gets. Each has its number of words, and the remedy.
_UNSUPPORTED = {
    "-masterl": (1, "ask with -l, which counts for each host"),
    "-masterq": (1, "name the queue with -q, which holds for all of the job's hosts"),
    "-ar": (1, "remove it, since your jobs can use the nodes that are reserved for you without it"),
    "-ckpt": (1, "jobs are not checkpointed, so remove it, and let the job save itself with -signal"),
    "-jsv": (1, "no verifier would run, so remove it"),
    "-xd": (1, "remove it, and give mounts with -xdv and variables with -v"),
    "-par": (1, "choose a parallel environment with that allocation; `qconf -spl` lists them"),
    "-tcon": (1, "ask for a parallel job with -pe, whose slots start together"),
    "-adds": (3, "only l_hard can be changed so; give the option itself"),
    "-mods": (3, "only l_hard can be changed so; give the option itself"),
    "-clears": (2, "use -clear, and give the options that are to stay"),
    "-clearp": (1, "use -clear, and give the options that are to stay"),
}
_ARITY = {
    **dict.fromkeys((*_FLAGS, "-hard", "-soft", "-clear", "-verbose"), 0),
    **dict.fromkeys((*_TEXTS, *_BOOLEANS, *_LISTS, *_OTHERS, *_TRANSLATED, *_WITHOUT_EFFECT), 1),
    **dict.fromkeys(_CHECKPOINTS, 1),
    **{option: count for option, (count, _) in _UNSUPPORTED.items()},
    "-pe": 2,
}


class UsageError(GpuyardError):
    """A command was used wrongly. `status` is the exit status that Grid Engine gives for it."""

    def __init__(self, message: str, status: int = BAD_VALUE) -> None:
        super().__init__(message)
        self.status = status


def is_miswritten_option(word: str) -> bool:
    """Say whether a word is an option with another character for its dash, as after a paste."""
    found = None if word.isascii() else re.fullmatch(r"[^\x00-\x7f]+-?(.+)", word)
    return bool(found and f"-{found[1]}" in _ARITY)


class Options:
    """Collects qsub's options in `values`, by option. A later value replaces an earlier, and lists merge."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.warnings: list[str] = []
        self._is_soft = False

    def read(self, words: Sequence[str], arity: dict[str, int] | None = None) -> list[str]:
        """Read the leading options, and return the remaining words."""
        counts, at = _ARITY | (arity or {}), 0
        while at < len(words) and words[at].startswith("-") and words[at] != "-":
            option, at = words[at], at + 1
            if option == "--":
                break
            if option not in counts:
                raise _not_an_option(option)
            count = counts[option]
            if option == "-binding" and words[at : at + 1] in (["set"], ["env"], ["pe"]):
                count += 1
            if len(values := words[at : at + count]) < count:
                raise UsageError(f"ERROR! {option} option must have argument", BAD_OPTION)
            if option in ("-adds", "-mods") and values[0] == "l_hard":
                self.values["-mods"] = True
                option, values = "-l", ["=".join(values[1:])]
            try:
                self._set(option, *values)
            except UsageError as error:
                mark = lookalike_hint("".join(values))
                raise UsageError(f"{error}; {mark}" if mark else str(error), error.status) from error
            at += count
        if at < len(words) and is_miswritten_option(words[at]):
            raise _not_an_option(words[at])
        return list(words[at:])

    def read_line(self, words: Sequence[str]) -> None:
        """Read a `#$` line, which may hold nothing but options."""
        joined: list[str] = []
        for word in words:
            # Curly quotes would become part of a name or a path, and do not group words.
            if not word.isascii() and re.search(f"(^|=)[{QUOTES}]", word):
                raise _not_an_option(word)
            # People put a space after the commas of a list.
            continues = joined and joined[-1].endswith(",") and not word.startswith("-")
            joined.append(joined.pop() + word if continues else word)
        if rest := self.read(joined):
            raise _not_an_option(
                rest[0], "a list such as a=1,b=2 has no spaces, and other values need quotes"
            )

    def refuse(self, options: Iterable[str], where: str) -> None:
        """Refuse these options, unless they are absent or set to `n`."""
        for option in options:
            if self.values.get(option, False) is not False:
                raise UsageError(f"{option} can't be used {where}; leave it out", BAD_OPTION)

    def end_source(self) -> None:
        self._is_soft = False

    def _set(self, option: str, *words: str) -> None:
        values, word = self.values, words[0] if words else ""
        if option in ("-hard", "-soft"):
            self._is_soft = option == "-soft"
        elif option == "-clear":
            values.clear()
            self.warnings.clear()
        elif option == "-verbose" or (option == "-tcon" and word.lower() in ("n", "no")):
            return
        elif option in _UNSUPPORTED:
            raise UsageError(f"{option} is not supported; {_UNSUPPORTED[option][1]}", BAD_OPTION)
        elif option in _WITHOUT_EFFECT:
            self.warnings.append(f"{' '.join((option, *words))} has no effect")
        elif self._is_soft and option == "-q":
            self.warnings.append(f"-soft -q {word} is a preference, which has no effect on placement")
        elif option == "-jc":
            # A job class brings resources, so the site has to say which, with an alias of that name.
            values["-l"] = {word: "TRUE"} | values.get("-l", {})
        elif option == "-display":
            self._set("-v", f"DISPLAY={word}")
        elif option == "-@":
            self.read_file(word)
        elif option in ("-l", "-v", "-ac", "-sc"):
            pairs = split_resources(word) if option == "-l" else _variables(word)
            key = "-ac" if option == "-sc" else "-soft" if option == "-l" and self._is_soft else option
            kept = {} if option == "-sc" else values.get(key, {})
            values[key] = {name: value for name, value in kept.items() if name not in pairs} | pairs
            if option == "-sc":
                values["-sc"] = True
        elif option == "-dc":
            values["-dc"] = word.split(",")
        elif option in _LISTS:
            names = word.split(",") if option == "-xdv" else word.replace(",", " ").split()
            values[option] = [*dict.fromkeys([*values.get(option, ()), *filter(None, names)])]
        elif option == "-m":
            if set(word) - set("abesn,"):
                raise UsageError(f'invalid option argument "-m {word}"')
            values["-m"] = "" if "n" in word else "".join(sorted({*values.get("-m", ""), *word} - {","}))
        else:
            if option in ("-cwd", "-wd"):
                values.pop("-wd" if option == "-cwd" else "-cwd", None)
            values[option] = _value(option, *words) if words else True

    def read_file(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                text = clean_script(file.read(MAX_SCRIPT_BYTES + 1), GpuyardError)
            for words in map(split_words, text.split("\n")):
                if "-@" in words:
                    raise GpuyardError("a file of options can't name another")
                self.read_line(words)
        except (OSError, ValueError, GpuyardError) as error:
            raise UsageError(f"{path}: {getattr(error, 'strerror', error)}", BAD_OPTION) from error
        self.end_source()


def _not_an_option(word: str, remedy: str | None = None) -> UsageError:
    if is_miswritten_option(word):
        remedy = "its dash is not the keyboard's -; retype it"
    complaint = f'invalid option argument "{word}"'
    return UsageError("; ".join(filter(None, (complaint, lookalike_hint(word) or remedy))), BAD_OPTION)


def _variables(text: str) -> dict[str, str | None]:
    """Read a list of variables such as `A=1,B`. Quotes protect commas, and stay in the value."""
    items = re.findall(r"""\s*([^=,]+)(?:(=)((?:"[^"]*"|'[^']*'|[^,])*))?""", text)
    return {name: value if equals else None for name, equals, value in items}


def _value(option: str, word: str, count: str = "") -> object:
    """Read an option's value. What few jobs need is imported here, so that qsub starts quickly."""
    wrong = UsageError(f'invalid option argument "{option} {word}"')
    if option in _BOOLEANS:
        if word.lower() not in ("y", "yes", "n", "no"):
            raise wrong
        return word.lower().startswith("y")
    if option == "-N" and "/" in word:
        raise UsageError("argument to -N option must not contain / ", BAD_OPTION)
    if option == "-w" and word not in ("e", "w", "n", "v", "p"):
        raise wrong
    if option in ("-p", "-tc", "-retries"):
        if not re.fullmatch(r"[-+]?[0-9]{1,7}", word) or (option == "-p" and not -1023 <= int(word) <= 1024):
            raise wrong
        return int(word)
    if option == "-umask":
        if not re.fullmatch(r"0?[0-7]{1,3}", word):
            raise UsageError(f"{wrong}; write it in octal, such as 077")
        return int(word, 8)
    if option == "-t":
        from gpuyard.jobs.task_ranges import format_range, parse_range

        try:
            return format_range(parse_range(word))
        except RefusedError as error:
            raise UsageError(str(error)) from error
    if option == "-signal":
        from gpuyard.common.units import parse_duration
        from gpuyard.jobs.signals import parse_warning

        try:
            return parse_warning(word, parse_duration)
        except RefusedError as error:
            raise UsageError(str(error)) from error
    if option == "-grace":
        from gpuyard.common.units import parse_duration

        if (seconds := parse_duration(word)) is None:
            raise UsageError(f"{wrong}; write it as seconds or H:M:S")
        return seconds
    if option == "-pe":
        return word, *slot_range(count)
    return date_time(word) if option == "-a" else word


def slot_range(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    if not text.strip("-0") or not all(is_number(each, 7) for each in (first, last) if each):
        raise UsageError(
            f'Numerical value invalid!\nThe initial portion of string "{text}" contains no decimal number'
        )
    least = max(1, int(first or 1))
    most = int(last or OPEN_END) if dash else least
    return max(1, min(least, most)), max(least, most)


def date_time(text: str) -> float:
    """Read a local time written as `[[CC]YY]MMDDhhmm[.SS]`, and return it in Unix seconds."""
    digits, _, seconds = text.partition(".")
    full = time.strftime("%Y")[: max(0, 12 - len(digits))] + digits
    try:
        if len(digits) not in (8, 10, 12):
            raise ValueError
        return time.mktime(time.strptime(f"{full}.{seconds or 0}", "%Y%m%d%H%M.%S"))
    except (ValueError, OverflowError):
        raise UsageError(f'invalid date "{text}"; write it as [[CC]YY]MMDDhhmm[.SS]') from None
