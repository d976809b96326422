"""The PostgreSQL engine: one session, through which a server does all of its reading and writing."""

import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import psycopg
from psycopg.adapt import Buffer, Loader
from psycopg.conninfo import conninfo_to_dict

from gpuyard.batch.storage.engine import VERSION, Row, statements_in
from gpuyard.common.database_urls import PASSWORD_FILE_VARIABLE
from gpuyard.common.errors import StorageError
from gpuyard.common.files import read_text

LOCK_CLASS = 0x67707579
"""The first half of the key of gpuyard's advisory locks: "gpuy"."""
# A database whose host has died must be noticed in seconds. The address may set others.
_DEFAULTS = {
    "application_name": "gpuyard",
    "connect_timeout": 10,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "target_session_attrs": "read-write",
    "client_encoding": "UTF8",
}
_TYPES = {"INTEGER": "BIGINT", "REAL": "DOUBLE PRECISION", "TEXT": 'TEXT COLLATE "C"', "BLOB": "BYTEA"}
_ROWS_AT_A_TIME = 2000
_FOR_NUL = "\ufffd"


class UnreachableError(StorageError):
    """No session could be opened, or it has ended. That may pass."""


class _SumLoader(Loader):
    """The sum of whole numbers is a decimal in PostgreSQL, and a whole number in SQLite."""

    def load(self, data: Buffer) -> float:
        return float(text) if b"." in (text := bytes(data)) else int(text)


@lru_cache(maxsize=256)
def _row_class(names: tuple[str, ...]) -> Callable[[Sequence[Any]], Row]:
    positions = {name: names.index(name) for name in names}

    class NamedRow(tuple[Any, ...]):
        __slots__ = ()

        def keys(self) -> list[str]:
            return list(names)

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(positions[key] if isinstance(key, str) else key)

    return NamedRow


def _named_rows(cursor: psycopg.Cursor[Any]) -> Callable[[Sequence[Any]], Row]:
    return _row_class(tuple(column.name for column in cursor.description or ()))


@lru_cache(maxsize=1024)
def _translated(statement: str) -> str:
    """Number the values, and drop the hints that are meant for SQLite's planner."""
    numbers = itertools.count(1)
    statement = re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", statement)
    return re.sub(r" INDEXED BY \w+| CROSS(?= JOIN)", "", statement)


def _definition(statement: str) -> str:
    statement = re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda name: _TYPES[name[0]], statement)
    return statement.removesuffix("WITHOUT ROWID")


def _adapted(value: object) -> object:
    """SQLite stores a boolean as a number. Text in PostgreSQL can't hold NUL."""
    if isinstance(value, str):
        return value.replace("\0", _FOR_NUL)
    if isinstance(value, list):
        return [_adapted(each) for each in value]
    return int(value) if isinstance(value, bool) else value


def _first_line(error: psycopg.Error) -> str:
    return " ".join(str(error).partition("\n")[0].split())


class PostgreSQL:
    def __init__(self, url: str) -> None:
        self.url, self._has_failed = url, False
        self.on_lost: Callable[[str], None] = lambda why: None
        """Called when the session has ended, before anyone is told of the error."""
        try:
            settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error as error:
            raise StorageError(f"{url} can't be used: {_first_line(error)}; correct the address") from error
        if (file := os.environ.get(PASSWORD_FILE_VARIABLE)) and os.path.exists(file):
            settings["password"] = read_text(Path(file)).rstrip("\r\n")
        try:
            self._connection = psycopg.connect(
                autocommit=True, row_factory=_named_rows, cursor_factory=psycopg.RawCursor, **settings
            )
        except psycopg.Error as error:
            raise UnreachableError(
                f"{url} can't be reached: {_first_line(error)}; check the address, and the password in "
                f"{os.environ.get(PASSWORD_FILE_VARIABLE) or 'PGPASSWORD or ~/.pgpass'}"
            ) from error
        self.backend_pid = self._connection.info.backend_pid
        self._connection.adapters.register_loader("numeric", _SumLoader)
        try:
            self._prepare()
        except StorageError:
            self.close()
            raise

    def _prepare(self) -> None:
        if (encoding := self.execute("SHOW server_encoding")[0][0]) != "UTF8":
            raise StorageError(f"{self.url} has the encoding {encoding}; create a database with UTF8")
        # A job is acknowledged only once it is on disk. A stricter setting stays.
        if self.execute("SHOW synchronous_commit")[0][0] == "off":
            self.execute("SET synchronous_commit = on")
        # A plan that was made while a table was small must not be kept, and compiling one never pays.
        self.execute("SET plan_cache_mode = force_custom_plan")
        self.execute("SET jit = off")
        with self.transaction():
            # Two servers may start together on a new database.
            self.execute("SELECT pg_advisory_xact_lock(?, 0)", LOCK_CLASS)
            if not self.execute("SELECT to_regclass('gpuyard_schema')")[0][0]:
                for statement in statements_in("schema.sql"):
                    self.execute(_definition(statement))
                self.execute("INSERT INTO server (id) VALUES (?)", secrets.token_hex(8))
                self.execute(f"CREATE TABLE gpuyard_schema AS SELECT {VERSION} AS version")
        self.check_version()

    def check_version(self) -> None:
        if (version := self.execute("SELECT version FROM gpuyard_schema")[0][0]) != VERSION:
            raise StorageError(
                f"{self.url} has schema {version}, and this gpuyard knows {VERSION}; upgrade gpuyard"
            )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            self._has_failed, why = True, _first_line(error)
            if self._connection.broken:
                self.on_lost(why)
            kind = UnreachableError if self._connection.broken else StorageError
            raise kind(f"the job database can't be used: {why}; check {self.url}") from error

    def ping(self) -> bool:
        """Whether the session is alive. Any thread may ask, also in the middle of a transaction."""
        try:
            self._connection.execute(";", prepare=False)
        except psycopg.Error as error:
            if self._connection.broken:
                self.on_lost(_first_line(error))
        return not self._connection.closed

    def execute(self, statement: str, *values: object) -> Sequence[Row]:
        with self._reporting():
            cursor = self._connection.execute(_translated(statement), [*map(_adapted, values)])
            return [] if cursor.rownumber is None else cursor.fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        if adapted := [[*map(_adapted, row)] for row in rows]:
            with self._reporting():
                self._connection.cursor().executemany(_translated(statement), adapted)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._reporting(), self._connection.transaction():
            self._has_failed = False
            yield
            # After a failed statement, a commit would roll back and still report success.
            if self._has_failed:
                raise StorageError(f"the job database can't be written; see the log of {self.url}")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.transaction():
            self.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield

    def read_table(self, table: str) -> Iterator[Sequence[Any]]:
        with self._reporting(), self._connection.cursor(table, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.itersize = _ROWS_AT_A_TIME
            yield from cursor.execute(f"SELECT * FROM {table}")

    def fill_table(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        # In parts, since a leader whose one statement takes long to arrive would look frozen.
        remaining = iter(rows)
        while part := list(itertools.islice(remaining, _ROWS_AT_A_TIME)):
            with self._reporting(), self._connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in part:
                    copy.write_row(
                        [each.replace("\0", _FOR_NUL) if type(each) is str else each for each in row]
                    )
        self.execute(f"ANALYZE {table}")

    def empty_tables(self, tables: Sequence[str]) -> None:
        self.execute(f"TRUNCATE {', '.join(tables)}")

    def truncate_log(self) -> bool:
        """PostgreSQL recycles its log by itself, and no client can hasten that."""
        return True

    def close(self) -> None:
        self._connection.close()
