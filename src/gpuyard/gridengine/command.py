"""What all Grid Engine commands share: reading flags, printing, and turning errors into exit statuses."""

from __future__ import annotations

import os
import sys

from gpuyard import __version__
from gpuyard.client.http import ServerGoneError
from gpuyard.common.errors import GpuyardError
from gpuyard.common.garbage import collect_rarely
from gpuyard.common.text import printable
from gpuyard.dialects.gridengine.options import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

OPTIONAL = -1


def print_error(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        print_error(f"warning: {printable(warning)}")


def warn_ignored(options: Iterable[str], where: str = "") -> None:
    warn(*(f"{option} has no effect {where}".rstrip() for option in options))


def unreachable(error: ServerGoneError) -> str:
    # Clients tell a server that is away from a job that is gone by the word qmaster.
    return f"unable to send message to qmaster: {error}"


def run(command: Callable[[list[str]], int], usage: str) -> int:
    """Run a command on this process's arguments, and return the exit status."""
    collect_rarely()
    words = sys.argv[1:]
    if words[:1] in (["-help"], ["--help"]):
        print(f"gpuyard {__version__}\n{usage.strip()}")
        return 0
    try:
        if sys.stdout:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        status = command(words)
        print(end="", flush=True)
    except UsageError as error:
        print_error(str(error))
        return error.status
    except ServerGoneError as error:
        print_error(f"error: {unreachable(error)}")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (GpuyardError, OSError) as error:
        print_error(str(error) if str(error).startswith("denied") else f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def read_flags(words: list[str], arity: Mapping[str, int]) -> tuple[dict[str, str], list[str]]:
    """Split the words into flags and others. A flag takes 0, 1 or OPTIONAL values, and repeats add up."""
    flags: dict[str, str] = {}
    others, left = [], words[::-1]
    while left:
        word = left.pop()
        if not word.startswith("-"):
            others.append(word)
            continue
        if word not in arity:
            raise UsageError(f'invalid option argument "{word}"', 1)
        if arity[word] == 1 and not left:
            raise UsageError(f"ERROR! {word} option must have argument", 1)
        has_value = arity[word] == 1 or (arity[word] == OPTIONAL and left and not left[-1].startswith("-"))
        flags[word] = ",".join(filter(None, (flags.get(word), left.pop() if has_value else "")))
    return flags, others


def split_list(*texts: str) -> list[str]:
    return [word for text in texts for word in text.replace(",", " ").split()]


def key_values(pairs: Mapping[str, object], width: int) -> str:
    return "\n".join(
        f"{key:{width - 1}} {printable(str(value))}" for key, value in pairs.items() if value is not None
    )
