"""The system calls that Python lacks."""

from __future__ import annotations

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

libc = ctypes.CDLL(None, use_errno=True)
# Looked up here, so that no child of a fork has to.
prctl, set_handler, set_mask = libc.prctl, libc.signal, libc.sigprocmask


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def write_file(path: str, text: str, flags: int = 0) -> None:
    """A file object would cost more than the write."""
    file, data = os.open(path, os.O_WRONLY | flags, 0o700), os.fsencode(text)
    try:
        while data := data[os.write(file, data) :]:
            pass
    finally:
        os.close(file)
