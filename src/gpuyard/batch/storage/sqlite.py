"""The SQLite engine: one file in the server's home."""

import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuyard.batch.storage.engine import FIRST_RELEASED_VERSION, VERSION, Row, statements_in
from gpuyard.batch.storage.migration import migrate_from_3
from gpuyard.common.errors import StorageError

_BUSY_TIMEOUT_MS = 5000

sqlite3.register_adapter(list, json.dumps)


def _translated(statement: str, lists_as: str = "IN (SELECT value FROM json_each(?))") -> str:
    return statement.replace("= ANY(?)", lists_as)


def _bound(statement: str, values: tuple[object, ...]) -> tuple[str, tuple[object, ...]]:
    """Most lists are one value or a run of ids, and to compare is far quicker than to unpack JSON."""
    lists = [(at, each) for at, each in enumerate(values) if isinstance(each, list)]
    if len(lists) == 1:
        at, wanted = lists[0]
        before, after = values[:at], values[at + 1 :]
        if len(wanted) == 1:
            return _translated(statement, "= ?"), (*before, wanted[0], *after)
        if _is_run(wanted):
            return _translated(statement, "BETWEEN ? AND ?"), (*before, wanted[0], wanted[-1], *after)
    return _translated(statement), values


def _is_run(ids: list[Any]) -> bool:
    return bool(ids) and isinstance(ids[0], int) and ids == list(range(ids[0], ids[0] + len(ids)))


def _unusable(error: sqlite3.Error) -> StorageError:
    return StorageError(f"the job database can't be used: {error}; check the server's disk")


class SQLite:
    def __init__(self, path: Path) -> None:
        try:
            self._connection = sqlite3.connect(path, isolation_level=None)
            self._connection.row_factory = sqlite3.Row
            self._prepare(path)
        except (sqlite3.Error, StorageError) as error:
            if not isinstance(cause := error.__cause__ or error, sqlite3.Error):
                raise
            raise StorageError(
                f"{path} can't be opened: {cause}; if it is damaged, restore it or move it away"
            ) from error

    def _prepare(self, path: Path) -> None:
        connection = self._connection
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise StorageError(
                f"{path} has schema {version}, and this gpuyard knows {VERSION}; upgrade gpuyard"
            )
        if 0 < version < FIRST_RELEASED_VERSION:
            raise StorageError(f"{path} has schema {version}, which no release has used; move it away")
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        # What is erased, such as an ended job's environment, must not linger in free pages.
        connection.execute("PRAGMA secure_delete = ON")
        if version < VERSION:
            with self.transaction():
                if version:
                    migrate_from_3(self, connection, path.parent)
                else:
                    for statement in statements_in("schema.sql"):
                        connection.execute(statement)
                    connection.execute("INSERT INTO server (id) VALUES (?)", [secrets.token_hex(8)])
                connection.execute(f"PRAGMA user_version = {VERSION}")
            if version:
                # This only gives space back, so a disk that is too full for it stops nothing.
                with suppress(sqlite3.Error):
                    connection.execute("VACUUM")
        connection.execute("PRAGMA foreign_keys = ON")

    def execute(self, statement: str, *values: object) -> Sequence[Row]:
        try:
            if "ANY(" in statement:
                statement, values = _bound(statement, values)
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise _unusable(error) from error

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(_translated(statement), rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise StorageError(
                f"the job database can't be written: {error}; check the server's disk"
            ) from error

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self._connection:
            self.execute("BEGIN")
            yield

    def read_table(self, table: str) -> Iterator[Sequence[Any]]:
        try:
            yield from map(tuple, self._connection.execute(f"SELECT * FROM {table}"))
        except sqlite3.Error as error:
            raise _unusable(error) from error

    def fill_table(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        marks = ", ".join("?" for _ in self.execute(f"PRAGMA table_info({table})"))
        self.execute_many(f"INSERT INTO {table} VALUES ({marks})", rows)

    def empty_tables(self, tables: Sequence[str]) -> None:
        for table in tables:
            self.execute(f"DELETE FROM {table}")

    def truncate_log(self) -> bool:
        try:
            self._connection.execute("PRAGMA busy_timeout = 0")
            return not self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        except sqlite3.Error:
            return False
        finally:
            with suppress(sqlite3.Error):
                self._connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")

    def close(self) -> None:
        self._connection.close()
