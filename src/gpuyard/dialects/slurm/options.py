"""The options of a job, from a script's header, the environment and a command line, in rising precedence."""

from __future__ import annotations

import os
import time

from gpuyard.common import lazy_re as re
from gpuyard.common.errors import RefusedError
from gpuyard.common.json_types import Json
from gpuyard.common.pasted import QUOTES, lookalike_hint
from gpuyard.common.text import printable
from gpuyard.dialects.slurm.constraints import parse_constraint
from gpuyard.dialects.slurm.dependencies import parse_dependencies
from gpuyard.dialects.slurm.directives import directives, split_words, unread_lines
from gpuyard.dialects.slurm.getopt import Option, Pairs, UsageError, parse
from gpuyard.dialects.slurm.gres import parse_gpus, parse_resources
from gpuyard.dialects.slurm.moments import parse_moment
from gpuyard.dialects.slurm.option_table import (
    JOB_OPTIONS,
    REFUSED,
    SBATCH_OPTIONS,
    VARIABLES,
    WITHOUT_EFFECT,
)
from gpuyard.dialects.slurm.values import parse_count, parse_memory, parse_nodes, parse_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

_COUNTS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", "mincpus")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
# One of a group replaces the others that came from a weaker source, and can't be given beside them.
_EXCLUSIVE_GROUPS = (_MEMORY, ("cpus-per-task", "cpus-per-gpu"))
_NOTICES = {
    "BEGIN": ["start"],
    "END": ["end"],
    "FAIL": ["fail"],
    "REQUEUE": ["requeue"],
    "INVALID_DEPEND": ["fail"],
    "TIME_LIMIT": ["limit"],
    "ALL": ["start", "end", "fail", "requeue"],
    "NONE": [],
    "STAGE_OUT": [],
}
_NOTICES_NOT_SENT = ("ARRAY_TASKS", "TIME_LIMIT_50", "TIME_LIMIT_80", "TIME_LIMIT_90")


class Options:
    """`values` has each option that was given, by its long name. A flag is True."""

    def __init__(self, table: Iterable[Option] = SBATCH_OPTIONS) -> None:
        self._table = {option.long: option for option in table}
        self.values: Json = {}
        self.warnings: list[str] = []

    def read(self, words: Sequence[str]) -> list[str]:
        """Read a command line, and return the words that follow its options."""
        pairs, rest = parse(words, self._table.values())
        self._take(self._parsed(pairs))
        return rest

    def read_variables(self, environment: Mapping[str, str], prefix: str) -> None:
        for suffix, name in VARIABLES.items():
            if (option := self._table.get(name)) and (text := environment.get(prefix + suffix)):
                if option.value == "none" and text.lower() in ("0", "no"):
                    continue
                try:
                    self._take(self._parsed([(name, text if option.value == "required" else None)]))
                except UsageError as error:
                    raise UsageError(f"{prefix}{suffix}: {error}", error.status) from error

    def read_script(self, script: str) -> None:
        values: Json = {}
        for number, line in directives(script):
            try:
                pairs, rest = parse(split_words(line), self._table.values())
                _check_directive(line, pairs, rest)
                values |= self._parsed(pairs)
            except UsageError as error:
                raise UsageError(f"line {number}: {error}", error.status) from error
        self._take(values)
        self.warnings += unread_lines(script)

    def _parsed(self, pairs: Pairs) -> Json:
        values: Json = {}
        for name, text in pairs:
            if name in ("requeue", "no-requeue"):
                values["requeue"] = name == "requeue"
            elif self._table[name] not in _OURS:
                values[name] = True if text is None else text
            elif name in REFUSED:
                raise UsageError(f"--{name} is not supported: {REFUSED[name]}", 1)
            else:
                values[name] = True if text is None else self._value(name, text)
                if name in WITHOUT_EFFECT:
                    self.warnings.append(f"--{name} has no effect: {WITHOUT_EFFECT[name]}")
        return values

    def _value(self, name: str, text: str) -> object:
        try:
            if name == "mail-type":
                return self._notices(text)
            return _READERS.get(name, str)(text)
        except (ValueError, RefusedError) as error:
            remedy = lookalike_hint(text) or error
            if "$" in text:
                remedy = f"{remedy} (variables are not expanded in a script's header)"
            status = 1 if name in (*_COUNTS, "array", "dependency", "gres", "constraint", "licenses") else 255
            raise UsageError(f"Invalid --{name} specification '{text[:100]}': {remedy}", status) from error

    def _notices(self, text: str) -> list[str]:
        kinds = [kind.strip() for kind in text.upper().split(",") if kind.strip()]
        if unknown := {*kinds} - {*_NOTICES, *_NOTICES_NOT_SENT}:
            complaint = f"{min(unknown)[:40]} is not one of {', '.join(_NOTICES)}"
            # Slurm passes over a word that it does not know, if it knows another.
            if unknown == {*kinds}:
                raise ValueError(complaint)
            self.warnings.append(f"--mail-type: {complaint}")
        self.warnings += [f"--mail-type={kind} has no effect" for kind in kinds if kind in _NOTICES_NOT_SENT]
        return [] if "NONE" in kinds else sorted({each for kind in kinds for each in _NOTICES.get(kind, ())})

    def _take(self, values: Json) -> None:
        for group in _EXCLUSIVE_GROUPS:
            if len(given := [f"--{name}" for name in group if name in values]) > 1:
                raise UsageError(f"{' and '.join(given)} are mutually exclusive; keep one", 1)
            if given:
                self.values = {name: value for name, value in self.values.items() if name not in group}
        self.values |= values


def _check_directive(line: str, pairs: Pairs, rest: list[str]) -> None:
    if rest and rest[0].lower() in ("hetjob", "packjob"):
        raise UsageError("heterogeneous jobs are not supported; submit each part as a job of its own", 1)
    hint = lookalike_hint(line.partition(" #")[0])
    if rest:
        remedy = hint or "put a value that has spaces in quotes, and # before a comment"
        raise UsageError(f"Invalid directive found in batch script: {rest[0][:100]}; {remedy}")
    for name, text in pairs:
        if name in ("wrap", "help", "usage", "version"):
            raise UsageError(f"--{name} can't be used in a script; give it on the command line")
        if text and name != "comment" and (text[0] in QUOTES or not text.isprintable()) and hint:
            raise UsageError(f"Invalid --{name} specification '{text[:100]}': {hint}")


def _parse_signal(text: str) -> Json:
    # The module `signal` is slow to import.
    from gpuyard.jobs.signals import signal_name

    if not (found := re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text.strip().upper())):
        raise ValueError("give [B:]SIGNAL[@SECONDS], such as B:USR1@120")
    target = "shell" if "B" in (found[1] or "") else "steps"
    return {"signal": signal_name(found[2]), "before_s": int(found[3] or 60), "target": target}


def _parse_array(text: str) -> tuple[str, int | None]:
    from gpuyard.jobs.task_ranges import parse_array  # Most jobs are no arrays.

    ranges = re.findall(r"([0-9]{1,18})-([0-9]{1,18})", text)
    if any(int(first) > int(last) for first, last in ranges) or re.search(r"(?:^|,)[0-9]+:", text):
        raise ValueError("give numbers and rising ranges, such as 0,6,16-32, 0-15:4 or 0-199%4")
    tasks, limit = parse_array(text.replace("[", "").replace("]", ""))
    return str(tasks), limit or None


def _as_label(text: str) -> str:
    """Every user's terminal shows it. It is read as UTF-8, whatever the locale is."""
    return printable(os.fsencode(text).decode(errors="backslashreplace"))


def _parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", text.strip()):
        raise ValueError("give a whole number")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if not (found := [choice for choice in choices if text and choice.startswith(text.lower())]):
            raise ValueError(f"give {' or '.join(choices)}")
        return found[0]

    return choose


def _checked_by(reader: Callable[[str], object]) -> Callable[[str], str]:
    """Keep the text, which is shown and passed on as it was written."""

    def check(text: str) -> str:
        if text:
            reader(text)
        return text

    return check


_OURS = frozenset((*JOB_OPTIONS, *SBATCH_OPTIONS))
_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(_COUNTS, parse_count),
    **dict.fromkeys((*_MEMORY, "tmp"), parse_memory),
    **dict.fromkeys(("time", "time-min"), parse_time),
    **dict.fromkeys(("nice", "priority"), _parse_integer),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _checked_by(parse_gpus)),
    **dict.fromkeys(("gres", "licenses", "tres-per-task"), _checked_by(parse_resources)),
    **dict.fromkeys(("constraint", "batch"), _checked_by(parse_constraint)),
    "dependency": _checked_by(parse_dependencies),
    **dict.fromkeys(("job-name", "comment"), _as_label),
    "nodes": parse_nodes,
    "array": _parse_array,
    "signal": _parse_signal,
    "begin": lambda text: parse_moment(text, time.time()),
    "open-mode": _one_of("append", "truncate"),
    "kill-on-invalid-dep": _one_of("yes", "no"),
    "exclusive": _one_of("user", "mcs", "topo", "exclusive"),
    "no-kill": lambda text: text.lower() not in ("off", "no"),
}
