"""Starting the server, running its periodic work, and stopping it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from gpuyard.batch.config.server import Config, load_config
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.storage.backups import restore_file, restore_rows
from gpuyard.batch.storage.database import address_of
from gpuyard.batch.storage.jobs import Store
from gpuyard.batch.streams import JobStreams
from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import counted
from gpuyard.jobs.home import Home
from gpuyard.scheduler.policy import DAY_S, HOUR_S
from gpuyard.server.app import create_app
from gpuyard.server.app_state import AppState
from gpuyard.server.auth import AuthMiddleware
from gpuyard.server.listeners import claim_home, listen_on_tcp, tls_context
from gpuyard.server.protocol import Connection
from gpuyard.server.runner_choice import OpenQueue, RunnerOptions, open_queue
from gpuyard.server.user_resolver import UserResolver

log = logging.getLogger(__name__)

Listeners = dict[socket.socket, ssl.SSLContext | None]
_LAST_NOTICES_S = 3


@dataclass(frozen=True)
class Options:
    home: Home
    runner: RunnerOptions
    listen: tuple[str, int] | None
    tls: tuple[Path, Path | None] | None
    """A certificate and its key."""


def serve(options: Options, on_ready: Callable[[], None]) -> None:
    os.umask(0o077)
    # Every running job and every waiting client takes a file descriptor.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    tls = tls_context(*options.tls) if options.tls else None
    with ExitStack() as stack:
        # The socket listens before the slow scan, so that clients wait for this server and start no other.
        listeners: Listeners = {stack.enter_context(claim_home(options.home)): None}
        if options.listen:
            listeners[stack.enter_context(listen_on_tcp(*options.listen, has_tls=bool(tls)))] = tls
        config = load_config(options.home.config)
        if options.home.restored.exists() and not address_of(options.home.database):
            restore_file(options.home)
        store = stack.enter_context(closing(Store(options.home.database)))
        if options.home.restored.exists():
            restore_rows(options.home, store.database)
        asyncio.run(_run(options, config, store, listeners, on_ready))


class _Server(uvicorn.Server):
    def __init__(self, app: AuthMiddleware, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handlers would leave long polls waiting, and end the process by the signal.
        yield


async def _run(
    options: Options, config: Config, store: Store, listeners: Listeners, on_ready: Callable[[], None]
) -> None:
    async with open_queue(options.home, store, config, options.runner) as queue:
        await _serve(options, queue, listeners, on_ready)
    log.info("stopped")


async def _serve(
    options: Options, queue: OpenQueue, listeners: Listeners, on_ready: Callable[[], None]
) -> None:
    home, loop, dispatcher = options.home, asyncio.get_running_loop(), queue.dispatcher

    def stop() -> None:
        for server in servers:
            server.should_exit = True
        dispatcher.feed.close()

    state = AppState(dispatcher, home, options.runner.snapshot, stop)
    app = AuthMiddleware(create_app(state), state, UserResolver(dispatcher, queue.reviewer))
    servers = {_Server(app, tls): listener for listener, tls in listeners.items()}
    start_background(_discard_old_output(home, dispatcher))
    start_background(_refresh_nodes(dispatcher))
    if options.runner.is_on_demand:
        start_background(_stop_when_idle(dispatcher, app, stop))
    watchers = (
        asyncio.gather(*(each() for each in queue.watchers)) if queue.watchers else loop.create_future()
    )
    watchers.add_done_callback(lambda _: stop())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop)
    loop.add_signal_handler(signal.SIGHUP, lambda: start_background(_reload(state)))

    # What exists by now stays, so no collection needs to look at it.
    gc.freeze()
    on_ready()
    hosts = state.nodes.hosts()
    usable = counted(sum(not card.problem for node in hosts for card in node.shape.cards.values()), "GPU")
    slots = counted(sum(node.shape.slots for node in hosts), "CPU slot")
    nodes = f" on {counted(len(hosts), 'node')}" if dispatcher.runner.capabilities.spans_nodes else ""
    log.info("serving %s and %s%s in %s", usable, slots, nodes, home.path)
    for listener in list(listeners)[1:]:
        log.info("listening on %s port %d", *listener.getsockname()[:2])
    await asyncio.gather(*(server.serve([listener]) for server, listener in servers.items()))
    await dispatcher.notifier.close(_LAST_NOTICES_S)
    watchers.cancel()
    with suppress(asyncio.CancelledError):
        await watchers


async def _reload(state: AppState) -> None:
    try:
        await state.reload()
    except GpuyardError as error:
        log.error("%s", error)


async def _refresh_nodes(dispatcher: Dispatcher) -> None:
    while True:
        await asyncio.sleep(dispatcher.config.rescan_s)
        # A refresh that fails is logged, and the next one still comes.
        await asyncio.wait([start_background(dispatcher.runner.node_source.refresh(dispatcher.config))])


async def _discard_old_output(home: Home, dispatcher: Dispatcher) -> None:
    while True:
        if days := dispatcher.config.keep_output_days:
            await JobStreams(dispatcher, home).delete_output(None, [], days * DAY_S)
        await asyncio.sleep(HOUR_S)


async def _stop_when_idle(dispatcher: Dispatcher, app: AuthMiddleware, stop: Callable[[], None]) -> None:
    while not dispatcher.is_idle or time.monotonic() - app.last_request < dispatcher.config.idle_exit_s:
        await asyncio.sleep(dispatcher.config.idle_exit_s)
    stop()
