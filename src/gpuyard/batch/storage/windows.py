"""Advance reservations. One that has ended keeps its row, so that no id is used twice."""

import json

from gpuyard.batch.storage.database import Database
from gpuyard.scheduler.windows import Window


class Windows:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def current(self, now: float) -> list[Window]:
        def names(text: str) -> frozenset[str]:
            return frozenset(json.loads(text))

        return [
            Window(
                *(row["id"], names(row["nodes"]), row["starts_at"], row["ends_at"]),
                *(names(row["users"]), names(row["projects"]), row["reason"], row["manager"]),
            )
            for row in self._execute("SELECT * FROM reservation WHERE ends_at > ? ORDER BY id", now)
        ]

    def last_id(self) -> int:
        return self._execute("SELECT max(id) FROM reservation")[0][0] or 0

    def save(self, window: Window) -> None:
        nodes, users, projects = (
            json.dumps(sorted(each)) for each in (window.nodes, window.users, window.projects)
        )
        self._execute(
            "INSERT INTO reservation VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET ends_at = excluded.ends_at",
            *(window.id, nodes, window.start, window.end, users, projects, window.reason, window.manager),
        )
