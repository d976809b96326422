"""A thread pool whose work stops at Ctrl-C, and still cleans up after itself.

Python raises KeyboardInterrupt in the main thread only. Work in the pool waits through the functions
here, which raise it in the worker's thread too.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

POLL_S = 0.1


class _Worker(threading.local):
    interrupted: threading.Event | None = None


_worker = _Worker()


def in_parallel(work: Callable[[T], R], items: Iterable[T], at_once: int) -> list[R]:
    """Call `work` for each item, and return the results in the order of the items."""
    interrupted = threading.Event()

    def run(item: T) -> R:
        _worker.interrupted = interrupted
        check_interrupt()
        return work(item)

    with ThreadPoolExecutor(at_once) as pool:
        try:
            return list(pool.map(run, items))
        finally:
            interrupted.set()


def check_interrupt() -> None:
    """Raise KeyboardInterrupt if this thread's pool has been interrupted."""
    if _worker.interrupted and _worker.interrupted.is_set():
        raise KeyboardInterrupt


def ignore_interrupts() -> None:
    """Let the rest of this thread's current item run to its end. Clean-up calls this first."""
    _worker.interrupted = None


def wait_interruptibly(wait: Callable[..., bool]) -> None:
    """Wait with a method that takes `timeout`, such as an event's `wait` or a semaphore's `acquire`."""
    while not wait(timeout=POLL_S):
        check_interrupt()
