"""Starting the server, running its periodic work, and stopping it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.batch.config.server import load_config
from gpuyard.batch.dispatcher import Dispatcher
from gpuyard.batch.housekeeping import keep_house
from gpuyard.batch.storage.backups import restore_file
from gpuyard.batch.storage.database import address_of
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.background import start_background
from gpuyard.common.errors import GpuyardError
from gpuyard.common.text import counted
from gpuyard.jobs.home import Home
from gpuyard.server.app import create_app
from gpuyard.server.app_state import AppState
from gpuyard.server.auth import AuthMiddleware
from gpuyard.server.backup_schedule import BackupSchedule
from gpuyard.server.http_servers import HttpServers, Listeners
from gpuyard.server.listeners import claim_home, listen_on_tcp, tls_context
from gpuyard.server.request_ids import RequestIdMiddleware
from gpuyard.server.runner_choice import OpenQueue, RunnerOptions, open_queue
from gpuyard.server.user_resolver import UserResolver

if TYPE_CHECKING:
    from gpuyard.server.standby import Leader

log = logging.getLogger(__name__)

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LAST_NOTICES_S = 3


@dataclass(frozen=True)
class Options:
    home: Home
    runner: RunnerOptions
    listen: tuple[str, int] | None
    tls: tuple[Path, Path | None] | None
    """A certificate and its key."""
    database: str | None = None
    """PostgreSQL's address. Without one, the server uses what its home has used."""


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
        _link_config(options.home)
        # A mistake must show now, and not when a standby is needed.
        load_config(options.home.config)
        store, leader = _open_store(options, listeners)
        if store:
            stack.callback((leader or store).close)
            with asyncio.Runner(loop_factory=leader.new_loop if leader else None) as runner:
                runner.run(_run(options, store, leader, listeners, on_ready))
    log.info("stopped")


def _link_config(home: Home) -> None:
    """In a pod the settings are elsewhere, and `gpuyard backup` looks for them in the home."""
    if not home.is_system and not os.path.lexists(link := home.path / "config.toml") and link != home.config:
        link.symlink_to(home.config)


def _open_store(options: Options, listeners: Listeners) -> tuple[Store | None, "Leader | None"]:
    """There is no store if the server was stopped as a standby."""
    home = options.home
    if url := options.database or address_of(home.database):
        from gpuyard.server.standby import Standby

        leader = Standby(home, url, options.runner).lead(listeners)
        return leader.store if leader else None, leader
    if home.restored.exists():
        restore_file(home)
    return Store(home.database), None


async def _run(
    options: Options,
    store: Store,
    leader: "Leader | None",
    listeners: Listeners,
    on_ready: Callable[[], None],
) -> None:
    config, term = load_config(options.home.config), leader.term if leader else None
    async with open_queue(options.home, store, config, options.runner, term) as queue:
        await _serve(options, queue, leader, listeners, on_ready)


async def _serve(
    options: Options,
    queue: OpenQueue,
    leader: "Leader | None",
    listeners: Listeners,
    on_ready: Callable[[], None],
) -> None:
    home, loop, dispatcher = options.home, asyncio.get_running_loop(), queue.dispatcher

    def stop() -> None:
        if leader:
            leader.will_stop()
        servers.stop()
        dispatcher.feed.close()

    state = AppState(dispatcher, home, options.runner.snapshot, stop)
    app = AuthMiddleware(create_app(state), state, UserResolver(dispatcher, queue.reviewer))
    servers = HttpServers(RequestIdMiddleware(app) if leader else app, listeners)
    if leader:
        start_background(leader.await_restore(home))
    start_background(keep_house(dispatcher, home))
    start_background(BackupSchedule(home, lambda: dispatcher.config).follow())
    start_background(_refresh_nodes(dispatcher))
    start_background(state.repairs.run())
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
    # With the default, a command on thousands of jobs sets off hundreds of collections.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    on_ready()
    hosts = state.nodes.hosts()
    usable = counted(sum(not card.problem for node in hosts for card in node.shape.cards.values()), "GPU")
    slots = counted(sum(node.shape.slots for node in hosts), "CPU slot")
    nodes = f" on {counted(len(hosts), 'node')}" if dispatcher.runner.capabilities.spans_nodes else ""
    log.info("serving %s and %s%s in %s", usable, slots, nodes, home.path)
    for listener in list(listeners)[1:]:
        log.info("listening on %s port %d", *listener.getsockname()[:2])
    await servers.serve()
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


async def _stop_when_idle(dispatcher: Dispatcher, app: AuthMiddleware, stop: Callable[[], None]) -> None:
    while not dispatcher.is_idle or time.monotonic() - app.last_request < dispatcher.config.idle_exit_s:
        await asyncio.sleep(dispatcher.config.idle_exit_s)
    stop()
