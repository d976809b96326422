"""The name that a job gets from its command. Every user sees it, so it holds nothing but the program's."""

from __future__ import annotations

import os

from gpuyard.common import lazy_re as re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_NAME_LENGTH = 200
ADDRESS = r"[\w@][\w.+=@-]*"
"""Whom a notice may go to."""
_UNKNOWN_PROGRAM = "command"
_PATH_MARKS = str.maketrans("", "", "/._-")
_ASSIGNMENT = r"""\w+\+?=(?:'[^']*'|"(?:\\.|[^"\\])*+"|\\.|\$\{\w+\}|[^\s;&|'"\\`(){}])*+[\s;&|]+"""
_PROGRAM = r"""["']?(?!\w+\+?=|\w+://|-)([^\s;&|<>()`'"]+)"""


def program_name(command: Sequence[str], use_shell: bool = False) -> str:
    """Return the program's base name, without the variables before it and the arguments after it."""
    path = command[0] if command else ""
    if path.translate(_PATH_MARKS).isalnum() and not path.startswith("-"):
        found = path
    else:
        found = _find_program(command, use_shell)
    return os.path.basename(found.rstrip("/")) or _UNKNOWN_PROGRAM


def _find_program(command: Sequence[str], use_shell: bool) -> str:
    if use_shell:
        found = re.match(rf"[\s({{]*+(?:{_ASSIGNMENT})*+{_PROGRAM}", " ".join(command))
    else:
        # A whole command line is often given as one word by mistake.
        found = re.match(_PROGRAM, command[0])
    return found[1] if found else ""
