"""`Leadership`: of the servers that share a PostgreSQL database, the one whose session holds its lock leads.

The leader writes only through that session, so whoever has lost the lock can write nothing.
"""

import hashlib
import logging
import threading
import time
from typing import NamedTuple

from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.postgresql import LOCK_CLASS, PostgreSQL
from gpuyard.common.errors import StorageError

log = logging.getLogger(__name__)

TRUST_S = 3.0
"""A leader acts for this long after it last saw its session alive, and a new one waits that long."""
SILENT_S = 10.0
"""A standby ends the session of a leader that has sent nothing for this long."""
_HEARTBEAT_S, _ENDING_S = 1.0, 0.05
# A database can hold several sites, each in a schema of its own.
_SITE = "'gpuyard_schema'::regclass::oid"
_HOLDER = (
    "FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND granted"
    f" AND datname = current_database() AND classid = {LOCK_CLASS} AND objid = {_SITE} AND objsubid = 2"
)
# Only the database's clock counts. A leader that waits for the database is not silent.
_IS_SILENT = (
    "wait_event_type = 'Client'"
    f" AND greatest(state_change, query_start) < clock_timestamp() - interval '{SILENT_S} seconds'"
)


class LastLeader(NamedTuple):
    home: str | None
    is_connected: bool
    has_running_tasks: bool


def _now() -> float:
    """Unlike the monotonic clock, this one goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Leadership:
    def __init__(self, database: Database) -> None:
        assert isinstance(database.engine, PostgreSQL)
        self.engine, self._database, self._execute = database.engine, database, database.execute
        self._confirmed_at, self._is_over = 0.0, threading.Event()
        self.term = 0
        """Greater than that of every earlier leader."""
        pid, site, activities = self._execute(
            f"SELECT pg_backend_pid(), {_SITE}, current_setting('track_activities')"
        )[0]
        self.key = hashlib.sha256(f"{self.engine.url} {site}".encode()).hexdigest()[:16]
        """The same for all servers of this database, and different for a copy of it."""
        if pid != self.engine.backend_pid:
            raise StorageError(
                f"{self.engine.url} is a connection pooler, which can't hold a server's lock; "
                "give PostgreSQL's own address"
            )
        if activities != "on":
            raise StorageError(
                f"{self.engine.url} has track_activities off, so a dead server can't be noticed; turn it on"
            )

    def last_leader(self) -> LastLeader:
        home, is_connected, has_running_tasks = self._execute(
            f"SELECT home, EXISTS (SELECT {_HOLDER}), EXISTS (SELECT FROM attempt WHERE ended_at IS NULL)"
            " FROM server"
        )[0]
        return LastLeader(home, is_connected, has_running_tasks)

    def try_to_lock(self, by_force: bool = False) -> bool:
        """Take the lock if it is free. If its holder is silent, free it for a later try."""
        while not self._execute(f"SELECT pg_try_advisory_lock({LOCK_CLASS}, {_SITE}::int4)")[0][0]:
            has_ended = self._execute(
                f"SELECT pg_terminate_backend(pid) {_HOLDER} AND {by_force or _IS_SILENT}"
            )
            if not by_force:
                if has_ended:
                    log.warning(
                        "the server in %s is silent, so its session is ended", self.last_leader().home
                    )
                return False
            time.sleep(_ENDING_S)
        return True

    def begin_term(self, home: str) -> None:
        self.engine.check_version()
        with self._database.transaction():
            # With the clock, terms also grow after a restore into an empty database.
            seconds = int(self._execute("SELECT extract(epoch FROM now())")[0][0])
            self.term = max(seconds, self._database.counter("term") + 1)
            self._database.raise_counter("term", self.term)
            self._execute("UPDATE server SET home = ?", home)

    def hold(self) -> None:
        """Show signs of life from a thread, so that a long step does not look like a frozen server."""

        def beat() -> None:
            while not self._is_over.wait(_HEARTBEAT_S):
                self._ping()

        self._ping()
        threading.Thread(target=beat, daemon=True).start()

    def confirm(self) -> None:
        """Ask the database, unless this server is known to lead. If it does not, `on_lost` is called."""
        if _now() - self._confirmed_at > TRUST_S:
            self._ping()

    def _ping(self) -> None:
        asked_at = _now()
        if self.engine.ping():
            self._confirmed_at = max(self._confirmed_at, asked_at)

    def close(self) -> None:
        self._is_over.set()
