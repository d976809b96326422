"""What the store needs of a database engine, and the schema that both engines share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

VERSION = 4
FIRST_RELEASED_VERSION = 3


class Row(Protocol):
    """Its values can be taken by position or by name."""

    def keys(self) -> list[str]: ...

    def __getitem__(self, key: Any, /) -> Any: ...

    def __iter__(self) -> Iterator[Any]: ...


class Engine(Protocol):
    """Statements have `?` or `?1` for values, and `= ANY(?)` for a list. Every failure is a StorageError."""

    def execute(self, statement: str, *values: object) -> Sequence[Row]: ...

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        """For use inside a transaction."""

    def transaction(self) -> AbstractContextManager[None]:
        """Everything inside is on disk when the block ends, or nothing is."""

    def snapshot(self) -> AbstractContextManager[None]:
        """Every read inside sees the database as it was at the first."""

    def read_table(self, table: str) -> Iterator[Sequence[Any]]:
        """All rows, without holding them in memory. For use inside a transaction or a snapshot."""

    def fill_table(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        """For use inside a transaction."""

    def empty_tables(self, tables: Sequence[str]) -> None:
        """For use inside a transaction. A table comes before those that it refers to."""

    def truncate_log(self) -> bool:
        """Rid the write-ahead log of what was erased. False if a reader, such as a backup, is in the way."""

    def close(self) -> None: ...


def statements_in(file_name: str) -> list[str]:
    text = re.sub(r"--.*", "", Path(__file__).with_name(file_name).read_text())
    return [each.strip() for each in text.split(";") if each.strip()]


def site_tables() -> list[str]:
    """The tables that a backup holds. Each comes after those that it refers to."""
    names = re.findall(r"CREATE TABLE (\w+)", " ".join(statements_in("schema.sql")))
    return [name for name in names if name not in ("file_copy", "file_part")]
