"""Moves a site's job database from SQLite to PostgreSQL."""

import asyncio
from contextlib import closing
from pathlib import Path

from gpuyard.batch.storage.database import Database, address_of, record_address
from gpuyard.batch.storage.engine import site_tables
from gpuyard.batch.storage.file_copies import FileCopies, home_name
from gpuyard.batch.storage.leadership import Leadership
from gpuyard.common.errors import NotFoundError, RefusedError, StorageError
from gpuyard.jobs import folders
from gpuyard.jobs.home import Home
from gpuyard.jobs.spool import Spool

_SERVER = "SELECT id FROM server"
_USED = ("job", "usage", "token", "account", "node_state")


def moved_file(home: Home) -> Path:
    return Path(f"{home.database}.before-move")


def move_to_postgresql(home: Home, url: str, copy_limit_mib: int) -> int | None:
    """Return the number of jobs, or None if they were moved before. The caller must hold the home's lock.

    The move takes effect in one step, when the address is recorded. Until then it can be repeated.
    """
    if (present := address_of(home.database)) and present != url:
        raise RefusedError(
            f"this server already uses {present}; to change to another database, use `gpuyard backup`, "
            "`gpuyard restore` and `gpuyard serve --database`"
        )
    count = None if present else _copy(home, url, copy_limit_mib)
    if home.database.exists() and not (present and moved_file(home).exists()):
        home.database.replace(moved_file(home))
    return count


def _copy(home: Home, url: str, copy_limit_mib: int) -> int:
    if not home.database.exists():
        raise NotFoundError(
            f"there is no {home.database} to move; for a new site, run `gpuyard serve --database {url}`"
        )
    with closing(Database(home.database)) as source, closing(Database(url)) as target:
        leadership = Leadership(target)
        if leadership.last_leader().is_connected or not leadership.try_to_lock():
            raise RefusedError(f"a server uses {url}; stop it, or give an empty database")
        # A server that has led leaves its home there, and a move that was cut short does not.
        is_cut_short = target.execute(_SERVER)[0][0] == source.execute(_SERVER)[0][0]
        is_cut_short &= not leadership.last_leader().home
        if not is_cut_short and any(target.execute(f"SELECT 1 FROM {table} LIMIT 1") for table in _USED):
            raise RefusedError(f"{url} holds a site's jobs or tokens already; give an empty database")
        with target.transaction():
            target.replace_with(source)
            target.execute("UPDATE server SET home = NULL")
            for table in site_tables():
                if _count(source, table) != _count(target, table):
                    raise StorageError(f"{url} lacks rows of the table {table}; nothing is moved")
        if source.execute("SELECT engine FROM server")[0][0] != "{}":
            asyncio.run(_copy_files(home, target, copy_limit_mib))
        record_address(home.database, url)
        target.execute("UPDATE server SET home = ?", home_name(home.path))
        return _count(target, "job")


def _count(database: Database, table: str) -> int:
    return int(database.execute(f"SELECT count(*) FROM {table}")[0][0])


async def _copy_files(home: Home, target: Database, limit_mib: int) -> None:
    (copies := FileCopies(target)).start(home.path)
    for path in (*home.folders.glob("*/*.tar"), *home.path.glob("steps/*")):
        await copies.save(path)
    for attempt in folders.stored_attempts(home):
        spool = Spool(home.spool, attempt.job, attempt.number, attempt.task)
        owners = target.execute("SELECT owner FROM job WHERE id = ?", attempt.job)
        await copies.save(spool.path, limit_mib, owners[0][0] if owners else None)
