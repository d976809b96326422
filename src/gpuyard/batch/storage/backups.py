"""Copying the job database while it is in use, and putting a copy back.

A backup is a SQLite file whichever engine it came from: the job database, and a table `backup_file`.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuyard.batch.storage.database import Database, address_of
from gpuyard.batch.storage.jobs import Store
from gpuyard.common.errors import NotFoundError, StorageError
from gpuyard.jobs.home import Home

log = logging.getLogger(__name__)

ID_GAP = 100_000
_SERVER = "SELECT id FROM server"
_ACCESS = ("token", "account")
_NODE_SETTINGS = ("node_state", "reservation")


class Staged(NamedTuple):
    held_jobs: int
    config: bytes | None
    """The config.toml that the backup holds."""


class _PresentRecords(NamedTuple):
    """What a restore takes from the database that it replaces, and not from the backup."""

    server: str
    counters: dict[str, int]
    tables: dict[str, list[Sequence[Any]]]

    @classmethod
    def read(cls, database: Database) -> "_PresentRecords":
        with database.engine.snapshot():
            return cls(
                database.execute(_SERVER)[0][0],
                {name: database.counter(name) for name in ("job", "token", "node_state", "term")},
                {name: [*database.engine.read_table(name)] for name in (*_ACCESS, *_NODE_SETTINGS)},
            )


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _copy_rows(source: Database, target: Path) -> None:
    with closing(Database(target)) as copy, copy.transaction():
        copy.replace_with(source)


def back_up(home: Home, target: Path) -> None:
    """Copy the database as it is at one moment, while the server goes on writing."""
    if url := address_of(home.database):
        with closing(Database(url)) as database:
            _copy_rows(database, target)
    elif not home.database.exists():
        raise NotFoundError(
            f"there is no {home.database}; run this on the server's machine, as the server's user"
        )
    try:
        with closing(sqlite3.connect(target)) as copy, copy:
            if not url:
                with closing(_read_only(home.database)) as original:
                    original.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
            copy.execute("CREATE TABLE backup_file (name TEXT PRIMARY KEY, data BLOB NOT NULL)")
            with suppress(FileNotFoundError):
                copy.execute("INSERT INTO backup_file VALUES ('config.toml', ?)", [home.config.read_bytes()])
    except sqlite3.Error as error:
        raise StorageError(f"{home.database} can't be copied: {error}; check the disk") from error


def stage(home: Home, copy: Path, keep_tokens: bool) -> Staged:
    """Move a backup to where the next server will find it, and hold its jobs."""
    try:
        with closing(_read_only(copy)) as database:
            is_whole = database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
            database.execute("SELECT 1 FROM job, attempt LIMIT 0")
    except sqlite3.Error:
        is_whole = False
    if not is_whole:
        raise StorageError("that is not a whole backup; give a file that `gpuyard backup` wrote")
    with closing(Store(copy)) as store, store.transaction():
        execute, files = store.database.execute, {}
        # They may have run since the backup was made.
        jobs = store.load_active()
        for job in jobs:
            job.held = job.spec.all_tasks
        store.save_jobs(jobs)
        if not keep_tokens:
            # They may have been revoked since. Those that the present database has are put back later.
            store.database.engine.empty_tables(_ACCESS)
        if execute("SELECT 1 FROM sqlite_master WHERE name = 'backup_file'"):
            files = {row["name"]: row["data"] for row in execute("SELECT * FROM backup_file")}
            execute("DROP TABLE backup_file")
    refused_backup(home).unlink(missing_ok=True)
    copy.replace(home.restored)
    return Staged(len(jobs), files.get("config.toml"))


def restore_file(home: Home) -> None:
    """Put a staged backup in the place of the SQLite file. The caller must hold the home's lock."""
    present = None
    if home.database.exists():
        with suppress(StorageError), closing(Database(home.database)) as database:
            present = _PresentRecords.read(database)
    _merge(home, present)
    aside = _aside(home)
    for suffix in ("-shm", "-wal", ""):
        with suppress(FileNotFoundError):
            os.replace(f"{home.database}{suffix}", f"{aside}{suffix}")
    home.restored.replace(home.database)
    log.info("the job database is restored; any earlier one is %s", aside)


def restore_rows(home: Home, database: Database) -> None:
    """Put a staged backup's rows in the place of PostgreSQL's. The caller must be the leader."""
    try:
        _merge(home, _PresentRecords.read(database))
        _copy_rows(database, aside := _aside(home))
        with closing(Database(home.restored)) as restored, database.transaction():
            database.replace_with(restored)
    except (StorageError, OSError):
        # Or this server would take the lead from the others for ever, only to fail again.
        home.restored.replace(refused_backup(home))
        raise
    home.restored.unlink()
    log.info("the job database is restored; the earlier one is %s", aside)


def refused_backup(home: Home) -> Path:
    return Path(f"{home.restored}.failed")


def _aside(home: Home) -> Path:
    return Path(f"{home.database}.before-{time.strftime('%Y%m%dT%H%M%S')}")


def _merge(home: Home, present: _PresentRecords | None) -> None:
    with closing(Database(home.restored)) as restored, restored.transaction():
        for name, value in present.counters.items() if present else ():
            restored.raise_counter(name, value)
        # An id that was used after the backup would show its new owner another's output.
        folders = (each.name.partition(".")[0] for each in home.spool.glob("*.*.*"))
        last = max([restored.counter("job"), *map(int, filter(str.isdecimal, folders))])
        is_same_server = present and present.server == restored.execute(_SERVER)[0][0]
        # Otherwise nothing tells which ids were given after the backup.
        restored.raise_counter("job", last if is_same_server else (last // ID_GAP + 2) * ID_GAP)
        if is_same_server:
            restored.engine.empty_tables(_NODE_SETTINGS)
        for table, rows in present.tables.items() if present else ():
            for row in rows if is_same_server or table in _ACCESS else ():
                restored.execute(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)
