"""Changing the saved logins. Every command reads them, and only a few need what this imports."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpuyard.client.saved_logins import logins_file, read_logins
from gpuyard.common.files import replace_file, updating
from gpuyard.common.json_types import Json


@contextmanager
def changing_logins() -> Iterator[Json]:
    """Yield the file's content under a lock, and write it back."""
    path = Path(logins_file())
    with updating(path):
        saved = read_logins()
        yield saved
        if not saved["logins"]:
            path.unlink(missing_ok=True)
            return
        umask = os.umask(0o077)
        try:
            replace_file(path, json.dumps(saved, indent=2).encode() + b"\n")
        finally:
            os.umask(umask)


def forget_login(url: str) -> None:
    with changing_logins() as saved:
        saved["logins"].pop(url, None)
        if saved["current"] == url:
            saved["current"] = None
