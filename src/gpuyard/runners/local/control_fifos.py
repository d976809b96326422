"""The server's ends of the attempts' control FIFOs. One polls as failed once its shepherd has closed it."""

import asyncio
import os
import select
from collections.abc import Callable
from contextlib import suppress

from gpuyard.jobs.types import AttemptId


class ControlFifos:
    """The event loop watches them as one file, since it is slow to add and remove one for each task."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._files: dict[AttemptId, int] = {}
        self._watched: dict[int, tuple[AttemptId, Callable[[], None]]] = {}

    def __enter__(self) -> None:
        asyncio.get_running_loop().add_reader(self._epoll, self._report_closed)

    def __exit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._epoll)
        for file in list(self._watched):
            self._close(file)

    def watch(self, attempt: AttemptId, file: int, on_close: Callable[[], None]) -> None:
        self._epoll.register(file, select.EPOLLERR)
        self._files[attempt], self._watched[file] = file, (attempt, on_close)

    def write(self, attempt: AttemptId, data: bytes) -> None:
        if attempt in self._files:
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._files[attempt], data)

    def _report_closed(self) -> None:
        for file, _ in self._epoll.poll(0):
            self._close(file)()

    def _close(self, file: int) -> Callable[[], None]:
        attempt, on_close = self._watched.pop(file)
        self._files.pop(attempt, None)
        self._epoll.unregister(file)
        os.close(file)
        return on_close
