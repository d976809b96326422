"""The server's life: start, keep house, stop."""

import asyncio
import logging
import os
import resource
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import uvicorn

from gpuyard.batch.config import Config, load_config
from gpuyard.batch.database import open_database
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.hardware.source import scan
from gpuyard.model.home import Home
from gpuyard.model.text import counted
from gpuyard.scheduler.machine import Machine
from gpuyard.server.api import Service, create_app
from gpuyard.server.gate import Gate, PeerProtocol
from gpuyard.server.listeners import claim_home, listen_on_loopback
from gpuyard.server.tokens import Tokens

log = logging.getLogger(__name__)

_DAY_S = 86400


@dataclass(frozen=True)
class Options:
    home: Home
    snapshot: str | None
    slots: int | None
    listen: tuple[str, int] | None
    exit_when_idle: bool


def serve(options: Options, on_ready: Callable[[], None]) -> None:
    os.umask(0o077)
    # Every running job and every waiting client takes a file descriptor.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        # The socket listens before the slow scan, so that clients wait for this server and start no other.
        listeners = [stack.enter_context(claim_home(options.home))]
        if options.listen:
            listeners.append(stack.enter_context(listen_on_loopback(*options.listen)))
        config = load_config(options.home.config)
        database = stack.enter_context(closing(open_database(options.home.database)))
        asyncio.run(_run(options, config, database, listeners, on_ready))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handlers would leave long polls waiting, and end the process by the signal.
        yield


async def _run(
    options: Options,
    config: Config,
    database: sqlite3.Connection,
    listeners: list[socket.socket],
    on_ready: Callable[[], None],
) -> None:
    slots = options.slots or config.slots or len(os.sched_getaffinity(0))

    def look() -> Machine:
        inventory = scan(options.snapshot).inventory
        return Machine(inventory.gpus, inventory.links, slots)

    def stop() -> None:
        service.is_stopping = server.should_exit = True
        dispatcher.wake_watchers()

    rescan = None if options.snapshot else lambda: asyncio.to_thread(look)
    dispatcher = Dispatcher(database, options.home.spool, config, look(), rescan)
    service = Service(dispatcher, Tokens(database), options.home.spool, options.snapshot, stop)
    gate = Gate(create_app(service), service.tokens)
    server = _Server(
        uvicorn.Config(
            gate,
            http=PeerProtocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=5,
        )
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    chores = [asyncio.create_task(_discard_old_output(dispatcher, config.keep_output_days))]
    if options.exit_when_idle:
        chores.append(asyncio.create_task(_stop_when_idle(dispatcher, gate, config.idle_exit_s, stop)))

    on_ready()
    usable = sum(not gpu.problem for gpu in dispatcher.machine.gpus)
    log.info("serving %s and %s in %s", counted(usable, "GPU"), counted(slots, "CPU slot"), options.home.path)
    for listener in listeners[1:]:
        log.info("listening on %s port %d", *listener.getsockname()[:2])
    await server.serve(listeners)
    log.info("stopped")


async def _discard_old_output(dispatcher: Dispatcher, days: float) -> None:
    while True:
        await asyncio.to_thread(dispatcher.runner.discard_output, days * _DAY_S)
        await asyncio.sleep(_DAY_S)


async def _stop_when_idle(
    dispatcher: Dispatcher, gate: Gate, idle_s: float, stop: Callable[[], None]
) -> None:
    while not dispatcher.is_idle or time.monotonic() - gate.last_request < idle_s:
        await asyncio.sleep(idle_s)
    stop()
