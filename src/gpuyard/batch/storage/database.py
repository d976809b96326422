"""`Database`: a home's job database on whichever engine holds it, and the counters that give out ids."""

import json
from pathlib import Path

from gpuyard.batch.storage.engine import Engine, site_tables
from gpuyard.batch.storage.sqlite import SQLite
from gpuyard.common.files import reading_record, replace_file

_ADDRESS_VERSION = 1


def _address_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.postgresql")


def address_of(path: Path) -> str | None:
    """The PostgreSQL database that stands in for this file, if one does."""
    if not (file := _address_file(path)).exists():
        return None
    with reading_record(
        file, _ADDRESS_VERSION, "delete it, and run `gpuyard serve --database URL`"
    ) as record:
        return str(record["url"])


def record_address(path: Path, url: str) -> None:
    """From now on, whatever opens this file gets that database, so that nothing starts an empty queue."""
    replace_file(_address_file(path), json.dumps({"version": _ADDRESS_VERSION, "url": url}).encode())


def _open_engine(place: Path | str) -> Engine:
    if isinstance(place, Path) and not address_of(place):
        return SQLite(place)
    # The driver is slow to import, and most servers never need it.
    from gpuyard.batch.storage.postgresql import PostgreSQL

    return PostgreSQL(place if isinstance(place, str) else address_of(place) or "")


class Database:
    def __init__(self, place: Path | str) -> None:
        """`place` is a file, or PostgreSQL's address."""
        self.engine = engine = _open_engine(place)
        self.execute, self.execute_many = engine.execute, engine.execute_many
        self.transaction, self.close = engine.transaction, engine.close

    def counter(self, name: str) -> int:
        return next(
            (int(row[0]) for row in self.execute("SELECT value FROM counter WHERE name = ?", name)), 0
        )

    def raise_counter(self, name: str, value: int) -> None:
        """A counter never goes down."""
        self.execute(
            "INSERT INTO counter VALUES (?, ?) ON CONFLICT (name)"
            " DO UPDATE SET value = excluded.value WHERE counter.value < excluded.value",
            *(name, value),
        )

    def next_id(self, name: str) -> int:
        self.raise_counter(name, value := self.counter(name) + 1)
        return value

    def replace_with(self, source: "Database") -> None:
        """Take every row of another database, as it is at one moment. For use inside a transaction."""
        self.engine.empty_tables(site_tables()[::-1])
        with source.engine.snapshot():
            for table in site_tables():
                self.engine.fill_table(table, source.engine.read_table(table))
