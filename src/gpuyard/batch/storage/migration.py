"""Takes a job database from version 3 to version 4."""

import json
import sqlite3
from pathlib import Path

from gpuyard.batch.storage.encoding import encode_grants, encode_request
from gpuyard.batch.storage.engine import Engine, statements_in
from gpuyard.batch.storage.launches import Launches
from gpuyard.scheduler.nodes import Grant

_OLD_TABLES = ("attempt", "task", "launch", "job", "usage", "disabled", "token", "server")


def _named_grants(text: str) -> str:
    return encode_grants(
        tuple(
            Grant(node, slots, memory_mib, tuple(cards), share, tuple(map(tuple, counted)))
            for node, slots, memory_mib, cards, share, counted in json.loads(text)
        )
    )


def migrate_from_3(engine: Engine, connection: sqlite3.Connection, home: Path) -> None:
    """For use inside a transaction, with foreign keys off. Tables that version 3 lacks start empty."""
    # Version 3 kept a file for each pod that had been given a task.
    connection.create_function("has_pod_mark", 1, lambda pod: (home / "spool/pods" / pod).exists())
    connection.create_function("short_request", 1, lambda text: encode_request(json.loads(text)))
    connection.create_function("named_grants", 1, _named_grants)
    for statement in (
        "DROP INDEX active_job",
        *(f"ALTER TABLE {table} RENAME TO old_{table}" for table in _OLD_TABLES),
        *statements_in("schema.sql"),
        *statements_in("migrate_from_3.sql"),
    ):
        connection.execute(statement)
    active = connection.execute(
        "SELECT job, launch FROM old_launch JOIN job ON id = job WHERE ended_at IS NULL"
    )
    launches = Launches(engine)
    while rows := active.fetchmany(1000):
        launches.add((job, json.loads(text)) for job, text in rows)
    for table in _OLD_TABLES:
        connection.execute(f"DROP TABLE old_{table}")
