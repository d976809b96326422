"""The `#$` lines of a script."""

from __future__ import annotations

from gpuyard.common import lazy_re as re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# A quoted part, a comment, or plain text. A quote that is never closed is plain text.
_PIECE = r""""([^"]*)"|'([^']*)'|(#.*)|(\s+)|(.[^\s"'#]*)"""


def split_words(line: str) -> list[str]:
    """Split a line as Grid Engine does: quotes group, nothing is expanded, and any `#` starts a comment."""
    if '"' not in line and "'" not in line and "\n" not in line:
        return line.partition("#")[0].split()
    words: list[str] = []
    is_open = False
    for double, single, comment, space, plain in re.findall(_PIECE, line):
        if comment or space:
            is_open = False
        elif is_open:
            words[-1] += double + single + plain
        else:
            words.append(double + single + plain)
            is_open = True
    return words


def directives(script: str, prefix: str = "#$") -> Iterator[tuple[int, list[str]]]:
    """Yield each directive line's number and its words."""
    for number, line in enumerate(script.split("\n") if prefix else (), 1):
        if line.startswith(prefix):
            yield number, split_words(line.removeprefix(prefix))
