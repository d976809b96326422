"""What all Slurm commands share: help, the version, printing, and turning errors into exit statuses."""

from __future__ import annotations

import os
import sys
import time

from gpuyard import __version__
from gpuyard.client.http import ServerGoneError
from gpuyard.common.errors import GpuyardError
from gpuyard.common.garbage import collect_rarely
from gpuyard.common.text import printable
from gpuyard.dialects.slurm.getopt import Option, UsageError, parse, table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

SLURM_VERSION = "22.05.8"
"""The release whose transcripts the commands are tested against. Some programs ask before they use them."""
_COMMON = table("help usage version,V verbose,v")


class HelpAsked(Exception):  # noqa: N818
    """--help, --usage or --version was given."""


def warn(name: str, *warnings: str) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"{name}: warning: {printable(warning)}", file=sys.stderr, flush=True)


def print_error(name: str, text: object) -> None:
    print(f"{name}: error: {printable(str(text))}", file=sys.stderr, flush=True)


def check_help(given: Iterable[str]) -> None:
    """End the command with its usage or its version, if one of these options asks for that."""
    for name in given:
        if name in ("help", "usage", "version"):
            raise HelpAsked(name)


def read_options(
    words: Sequence[str], options: Iterable[Option], last_wins: Sequence[str] = ()
) -> tuple[dict[str, str], list[str]]:
    """Read the options of a command that lists or changes jobs. Lists that are repeated add up."""
    try:
        pairs, others = parse(words, (*_COMMON, *options), permute=True)
    except UsageError as error:
        raise UsageError(str(error), 1) from error
    given: dict[str, str] = {}
    for name, value in pairs:
        given[name] = ",".join(filter(None, (None if name in last_wins else given.get(name), value)))
    check_help(given)
    return given, others


def repeated(show: Callable[[], None], seconds: str | None) -> int:
    """Show a listing once, or with --iterate until the command is interrupted."""
    if seconds is not None and not (seconds.isdecimal() and 0 < int(seconds[:10]) < 10**6):
        raise UsageError("--iterate takes a number of seconds", 1)
    show()
    while seconds:
        print(flush=True)
        time.sleep(int(seconds))
        show()
    return 0


def run(name: str, command: Callable[[list[str]], int], usage: str) -> int:
    """Run a command on this process's arguments, and return the exit status."""
    collect_rarely()
    try:
        if sys.stdout:
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        status = command(sys.argv[1:])
        print(end="", flush=True)
    except HelpAsked as asked:
        print(
            f"slurm {SLURM_VERSION}" if str(asked) == "version" else f"gpuyard {__version__}\n{usage.strip()}"
        )
        return 0
    except UsageError as error:
        print_error(name, error)
        return error.status
    except ServerGoneError as error:
        # Clients tell a server that is away from a job that is gone by these words.
        print_error(name, f"Unable to contact slurm controller: {error}")
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except (GpuyardError, OSError) as error:
        print_error(name, error)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
