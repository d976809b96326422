"""Backups of a server that runs in a cluster, through its pod."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from gpuyard.deploy.objects import Objects, wait_for


def back_up(objects: Objects, path: Path | None) -> None:
    """Copy the job database to a private file, or to standard output."""
    if not path:
        objects.run_in_server("backup", "-", output=sys.stdout.buffer)
        return
    with TemporaryDirectory(dir=path.parent) as folder:
        (copy := Path(folder, "jobs.db")).touch(0o600)
        with copy.open("wb") as file:
            objects.run_in_server("backup", "-", output=file)
            file.flush()
            os.fsync(file.fileno())
        copy.replace(path)


def restore(objects: Objects, source: IO[bytes], keep_tokens: bool, say: Callable[[str], None]) -> None:
    options = ["--keep-tokens"] if keep_tokens else []
    _, messages = objects.run_in_server("restore", *options, "-", source=source)
    # A server on PostgreSQL has restored it by itself. Otherwise the first message asks for the restart.
    needs_restart = not objects.uses_postgresql()
    for message in (*messages[1:], "restarting the server on the backup") if needs_restart else messages:
        say(message)
    if needs_restart:
        objects.restart_server()
    wait_for(objects.server_obstacle, say)
