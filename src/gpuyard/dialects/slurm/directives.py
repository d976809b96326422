"""The `#SBATCH` lines of a script."""

from __future__ import annotations

from io import StringIO
from itertools import takewhile

from gpuyard.common import lazy_re as re
from gpuyard.dialects.slurm.getopt import UsageError
from gpuyard.jobs.scripts import without_data

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

PREFIX = "#SBATCH"
_MAX_LINES, _MAX_CHARACTERS = 1000, 128 << 10
_PIECE = r""""([^"]*)"|'([^']*)'|\\(.?)|(#.*)|([ \t\r]+)|(["'])|([^ \t\r"'\\#]+)"""


def header_of(script: str) -> str:
    """Slurm reads the comments and blank lines before the first command, and no further."""
    return "".join(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), StringIO(script, newline="\n")))


def has_directives(script: str) -> bool:
    """Whether any line looks like an option for sbatch, even one that sbatch would not read."""
    pattern = rf"(?m)^{PREFIX}[^\S\n]*+[-\u2010-\u2015]"
    return bool(re.search(pattern, script) and re.search(pattern, without_data(script)))


def directives(script: str) -> Iterator[tuple[int, str]]:
    """Yield the number of each line that counts, and what follows its prefix."""
    numbered = enumerate(header_of(script).split("\n"), 1)
    lines = [(number, line.removeprefix(PREFIX)) for number, line in numbered if line.startswith(PREFIX)]
    if len(lines) > _MAX_LINES or sum(len(line) for _, line in lines) > _MAX_CHARACTERS:
        limit = f"{_MAX_LINES} lines and {_MAX_CHARACTERS >> 10} KiB"
        raise UsageError(f"the {PREFIX} lines are over the limit of {limit}; use ranges in long lists", 1)
    yield from lines


def split_words(line: str) -> list[str]:
    """Quotes group, a backslash escapes, nothing is expanded, and any other `#` starts a comment."""
    if not {*line} & {*"\"'\\\n"}:
        plain = line.partition("#")[0].replace("\t", " ").replace("\r", " ")
        return [word for word in plain.split(" ") if word]
    words: list[str] = []
    is_open = False
    for double, single, escaped, comment, space, unmatched, plain in re.findall(_PIECE, line):
        if unmatched:
            raise UsageError(f"the quote {unmatched} is never closed", 1)
        if comment or space:
            is_open = False
        elif is_open:
            words[-1] += double + single + escaped + plain
        else:
            words.append(double + single + escaped + plain)
            is_open = True
    return words


def unread_lines(script: str) -> list[str]:
    """Warn of the first line of each sort that looks like an option, and is not read."""
    header, warnings = header_of(script), list[str]()
    # Most scripts have the prefix only where it counts, and then `re` need not be imported.
    if script.count(PREFIX) == f"\n{header}".count(f"\n{PREFIX}"):
        return warnings
    if found := re.search(rf"(?m)^[^\S\n]+{PREFIX}\s+-", header):
        number = header.count("\n", 0, found.start()) + 1
        warnings.append(f"line {number} has no effect, as in Slurm: {PREFIX} counts only in the first column")
    rest = script[len(header) :]
    if PREFIX in rest and (found := re.search(rf"(?m)^{PREFIX}\s+-", rest := without_data(rest))):
        first = header.count("\n") + 1
        number = first + rest.count("\n", 0, found.start())
        warnings.append(
            f"line {number} has no effect, as in Slurm: {PREFIX} counts only above the first command, "
            f"which is in line {first}"
        )
    return warnings
