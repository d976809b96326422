"""How a server on PostgreSQL waits for its turn to lead, and stops acting the moment that it has lost it."""

import asyncio
import logging
import os
import selectors
import signal
import sys
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from gpuyard.batch.storage.backups import restore_rows
from gpuyard.batch.storage.database import address_of, record_address
from gpuyard.batch.storage.file_copies import home_name
from gpuyard.batch.storage.jobs import Store
from gpuyard.batch.storage.leadership import TRUST_S, Leadership
from gpuyard.batch.storage.postgresql import UnreachableError
from gpuyard.common.errors import RefusedError
from gpuyard.jobs.folders import stored_attempts
from gpuyard.jobs.home import Home
from gpuyard.runners.kubernetes.lease import Term
from gpuyard.server.http_servers import HttpServers, Listeners
from gpuyard.server.runner_choice import RunnerOptions

log = logging.getLogger(__name__)

_POLL_S, _RESTORE_POLL_S = 0.25, 1


class _FencedSelector(selectors.DefaultSelector):
    """No event is handled without the lock. A server that thaws would otherwise act on old facts."""

    def __init__(self, leadership: Leadership) -> None:
        super().__init__()
        self._confirm = leadership.confirm

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(timeout)
        self._confirm()
        return events


class Leader(NamedTuple):
    store: Store
    leadership: Leadership

    @property
    def term(self) -> Term:
        return Term(self.leadership.term, self.leadership.key)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(_FencedSelector(self.leadership))

    async def await_restore(self, home: Home) -> None:
        """A restore can't wait for the next start, since that may be a standby's, in another home."""
        while not home.restored.exists():
            await asyncio.sleep(_RESTORE_POLL_S)
        log.info("starting anew, to restore a backup")
        os.execv(sys.executable, sys.orig_argv)

    def will_stop(self) -> None:
        self.leadership.engine.on_lost = _end

    def close(self) -> None:
        self.leadership.close()
        self.store.close()


def _end(why: str) -> NoReturn:
    """As after `kill -9`. Whatever else it did, such as removing pods, is the next leader's business."""
    log.error("stopped: this server has lost its session with the database: %s", why)
    os._exit(1)


def _start_anew(why: str) -> NoReturn:
    """The same, but it comes back as a standby."""
    log.error("this server has lost its session with the database, and starts anew: %s", why)
    os.execv(sys.executable, sys.orig_argv)


class Standby:
    def __init__(self, home: Home, url: str, options: RunnerOptions) -> None:
        self._home, self._url, self._options = home, url, options
        self._name, self._status = home_name(home.path), ""
        self._candidate: Leader | None = None
        # A database that has worked before is waited for. With a new one, a failure is more likely a mistake.
        self._may_wait = address_of(home.database) == url and not options.is_on_demand

    def lead(self, listeners: Listeners) -> Leader | None:
        """Wait until this server leads. None if it was told to stop first."""
        if self._home.database.exists() and not address_of(self._home.database):
            raise RefusedError(
                f"this server's jobs are in {self._home.database}; run `gpuyard move-database {self._url}`"
            )
        if not (self._try() or asyncio.run(self._stand_by(listeners))) or not (leader := self._candidate):
            return None
        store, leadership = leader
        leadership.engine.on_lost = _end if self._options.is_on_demand else _start_anew
        leadership.hold()
        last_home = leadership.last_leader().home
        if last_home not in (None, self._name):
            log.info("taking over from the server in %s", last_home)
            time.sleep(TRUST_S)
        if self._home.restored.exists():
            restore_rows(self._home, store.database)
        if self._has_cluster(store):
            store.files.start(self._home.path)
            if last_home != self._name:
                store.files.drop_outdated()
        leadership.begin_term(self._name)
        return leader

    def _has_cluster(self, store: Store) -> bool:
        return bool(store.server()[1] if self._options.is_on_demand else self._options.cluster)

    def _try(self) -> bool:
        try:
            return self._try_to_lock(self._candidate or self._connect())
        except UnreachableError as error:
            if not self._may_wait:
                raise
            if self._candidate:
                self._candidate.close()
            self._candidate = None
            self._report(f"this server waits for its database: {error}")
            return False

    def _connect(self) -> Leader:
        store = Store(self._url)
        self._candidate = Leader(store, Leadership(store.database))
        self._may_wait = not self._options.is_on_demand
        return self._candidate

    def _try_to_lock(self, candidate: Leader) -> bool:
        last = candidate.leadership.last_leader()
        is_other = last.home not in (None, self._name)
        has_cluster = self._has_cluster(candidate.store)
        if is_other and last.is_connected and (self._options.is_on_demand or not has_cluster):
            raise RefusedError(
                f"the server in {last.home} uses {self._url}; use that one through GPUYARD_SERVER, since "
                "only `gpuyard serve` on a cluster can be its standby"
            )
        if is_other and last.has_running_tasks and not has_cluster and not self._home.restored.exists():
            raise RefusedError(
                f"the server in {last.home} has running jobs in {self._url}; start that one, or if its "
                "machine is gone, run `gpuyard backup FILE` and `gpuyard restore FILE` here"
            )
        is_empty = not (last.home or candidate.store.last_job_id() or self._home.restored.exists())
        if is_empty and any(stored_attempts(self._home)):
            raise RefusedError(
                f"{self._url} is empty, and this home has had jobs; restore a backup, or use an empty home"
            )
        if address_of(self._home.database) != self._url:
            record_address(self._home.database, self._url)
        # An earlier server of this very home has ended, whatever the database thinks of its session.
        by_force = self._home.restored.exists() or (last.home == self._name and not has_cluster)
        if candidate.leadership.try_to_lock(by_force):
            return True
        self._report(f"this server is a standby, and the one in {last.home or 'another home'} leads")
        return False

    def _report(self, status: str) -> None:
        if status != self._status:
            log.info("%s", status)
        self._status = status

    async def _stand_by(self, listeners: Listeners) -> bool:
        loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop.set)
        loop.add_signal_handler(signal.SIGHUP, log.info, "a standby reads its settings when it takes over")
        servers = HttpServers(self._answer, {listener.dup(): tls for listener, tls in listeners.items()})
        serving = asyncio.create_task(servers.serve())
        try:
            while not self._stop.is_set():
                if await asyncio.to_thread(self._try):
                    return not self._stop.is_set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), _POLL_S)
            return False
        finally:
            servers.stop()
            await serving

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_owner = scope["state"]["peer_uid"] in (0, os.geteuid())
        if scope["path"] == "/livez":
            answer = JSONResponse({})
        elif is_owner and (scope["method"], scope["path"]) == ("POST", "/v1/server/stop"):
            self._stop.set()
            answer = JSONResponse({}, 202)
        else:
            # Nobody has been authenticated, so only the socket is told of hosts and databases.
            why = self._status if is_owner else "this server is a standby, or waits for its database"
            answer = JSONResponse({"error": why, "standby": True}, 503)
        await answer(scope, receive, send)
