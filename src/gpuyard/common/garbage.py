"""How seldom gpuyard's programs free their garbage."""

import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_rarely() -> None:
    """Imports, long listings and large requests make many objects and few cycles, so searches find little.

    There is none at the exit, where it would take a tenth of a short command's time.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def exit_at_once(status: int) -> "NoReturn":
    """End a command that has closed all but its output. Freeing its modules would add a tenth to its time."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or 1
    os._exit(status)
